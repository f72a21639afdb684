"""Reports at once every operator and attribute that is not supported."""

from __future__ import annotations

import inspect
from collections.abc import Iterator

import onnx

from bbrt.compiler.frontend.registry import INJECTED, has_function_body, operator_of, schema_of
from bbrt.compiler.ir.graph import Graph, Node
from bbrt.errors import ModelError


def unsupported(node: Node) -> Iterator[str]:
    operator = operator_of(node.op)
    if operator is None:
        if not has_function_body(node.op):
            yield f"operator {node.op}"
    elif node.op.domain == "" and node.op.opset == 0:
        yield "operators of a domain for which the model imports no opset"
    elif node.op.domain == "" and node.op.opset > onnx.defs.onnx_opset_version():
        yield f"opset {node.op.opset}, which is newer than the installed onnx package"
    elif not operator.takes_any(inspect.Parameter.VAR_KEYWORD):
        for name in node.attributes.keys() - (operator.keywords - INJECTED):
            yield f"attribute {name!r} of {node.op}"


def check_arity(node: Node) -> None:
    operator, schema = operator_of(node.op), schema_of(node.op)
    if schema and not schema.min_output <= len(node.outputs) <= schema.max_output:
        raise ModelError(f"it cannot have {len(node.outputs)} outputs")
    if operator is None:
        return
    if len(node.inputs) > len(operator.inputs) and not operator.takes_any(inspect.Parameter.VAR_POSITIONAL):
        raise ModelError(f"it has {len(node.inputs)} inputs, and takes at most {len(operator.inputs)}")
    given = {name for name, value in zip(operator.inputs, node.inputs) if value is not None} | node.attributes.keys()
    if missing := operator.required - given:
        raise ModelError(f"it lacks {', '.join(map(repr, sorted(missing)))}")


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
