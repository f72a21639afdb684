"""Reports at once every operator and attribute that is not supported."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import compress

from bbrt.compiler.frontend.registry import operator_of
from bbrt.compiler.frontend.schemas import has_function_body, is_known_opset, schema_of
from bbrt.compiler.ir.graph import Graph, Node, Operation, Value
from bbrt.errors import ModelError


def unsupported(node: Node) -> Iterator[str]:
    operator = operator_of(node.op)
    if node.op.domain == "com.microsoft.nchwc":
        yield "weights that ONNX Runtime ordered for one CPU (use the original model, or save at ORT_ENABLE_EXTENDED)"
    elif operator is None:
        if not has_function_body(node.op):
            yield f"operator {node.op}"
    elif node.op.domain == "" and node.op.opset == 0:
        yield "operators of a domain for which the model imports no opset"
    elif node.op.domain == "" and not is_known_opset(node.op.opset):
        yield f"opset {node.op.opset}, which is newer than the installed onnx package"
    elif not operator.takes_any_attributes:
        for name in node.attributes.keys() - operator.attributes:
            yield f"attribute {name!r} of {node.op}"


def check_arity(node: Node) -> None:
    operator, schema = operator_of(node.op), schema_of(node.op)
    if schema and not schema.min_outputs <= len(node.outputs) <= schema.max_outputs:
        raise ModelError(f"it cannot have {len(node.outputs)} outputs")
    if operator is None:
        return
    if len(node.inputs) > len(operator.inputs) and not operator.takes_any_inputs:
        raise ModelError(f"it has {len(node.inputs)} inputs, and takes at most {len(operator.inputs)}")
    if schema and operator.takes_any_inputs and None in node.inputs[max(len(operator.inputs), 1) :]:
        raise ModelError("none of its inputs may be left out")
    if missing := operator.required.difference(compress(operator.inputs, node.inputs), node.attributes):
        raise ModelError(f"it lacks {', '.join(map(repr, sorted(missing)))}")


def check_elements(operation: Operation, inputs: Sequence[Value | None]) -> None:
    """Inputs that share a type variable must have one element type."""
    schema = schema_of(operation)
    if schema is None or len(inputs) < 2:
        return
    variables = schema.type_variables
    if schema.is_variadic:
        variables += variables[-1:] * len(inputs)
    first: dict[str, Value] = {}
    for variable, value in zip(variables, inputs):
        if value is not None and first.setdefault(variable, value).element != value.element:
            raise ModelError(f"its inputs {first[variable]} and {value} must have one element type")


def validate(graph: Graph) -> None:
    found: dict[str, list[str]] = {}
    for each in graph.graphs():
        for node in each.nodes:
            for problem in unsupported(node):
                found.setdefault(problem, []).append(node.sources[0])
    if found:
        lines = [
            f"  {problem}, in {nodes[0]}" + (f" and {len(nodes) - 1} more" if nodes[1:] else "")
            for problem, nodes in sorted(found.items())
        ]
        raise ModelError("\n".join(["the model uses what is not supported:", *lines]))
