"""Any ONNX operator as a function of traced values. `python -m bbrt.tracing.operators` prints bbrt/op.pyi."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from bbrt.compiler.ir.elements import element_of
from bbrt.compiler.ir.graph import Value
from bbrt.tracing.bundles import leaves
from bbrt.tracing.control import cond
from bbrt.tracing.errors import TraceError
from bbrt.tracing.jitting import also_outside_traces
from bbrt.tracing.recording import current, inner_scope, record, traced
from bbrt.tracing.values import Traced

Option, Kind = OpSchema.FormalParameterOption, OpSchema.AttrType
_CONVERSIONS: dict[Any, Callable[[Any], Any]] = {
    Kind.FLOAT: float,
    Kind.FLOATS: lambda items: [float(item) for item in items],
    Kind.INT: lambda item: int(item) if np.ndim(item) == 0 and _is_integer(item) else element_of(np.dtype(item)),
    Kind.INTS: lambda items: [item.__index__() for item in items],
    Kind.STRINGS: list,
    Kind.TENSOR: np.array,
}


def _is_integer(item: Any) -> bool:
    return isinstance(item, int | np.integer | np.bool_)


@functools.cache
def schemas() -> dict[str, list[OpSchema]]:
    """Each operator's versions, oldest first. Of two domains with one name, the standard one has it."""
    found: dict[str, list[OpSchema]] = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda each: (each.domain, each.since_version)):
        if found.setdefault(schema.name, [schema])[0].domain == schema.domain:
            found[schema.name].append(schema)
    return {name: versions for name, versions in sorted(found.items()) if not versions[-1].deprecated}


def _schema_for(name: str, inputs: Sequence[Any], attributes: Any) -> OpSchema:
    """The operator in the trace's opset, which is raised if only a later one has what is asked for."""
    trace, versions = current(), schemas()[name]
    opset = trace.opsets.get(versions[0].domain, 1)
    usable = [each for each in versions if each.since_version <= opset][-1:]
    for schema in [*usable, *(each for each in versions if each.since_version > opset)]:
        if not schema.deprecated and len(inputs) <= schema.max_input and attributes.keys() <= schema.attributes.keys():
            trace.need(schema.domain, schema.since_version)
            return schema
    inputs, names = [each.name for each in versions[-1].inputs], sorted(versions[-1].attributes)
    raise TraceError(f"{name} takes the inputs {inputs} and the attributes {names}; found {sorted(attributes)}")


def _operands(schema: OpSchema, inputs: Sequence[Any]) -> list[Traced | None]:
    """Python numbers take the type of the arrays that share their type variable."""
    formals = [schema.inputs[min(position, len(schema.inputs) - 1)] for position in range(len(inputs))]
    values = [None if each is None else traced(each) for each in inputs]
    loose = [
        isinstance(each, list | tuple) or (value is not None and value.weak) for each, value in zip(inputs, values)
    ]
    typed = {
        formal.type_str: value.dtype
        for formal, value, is_loose in zip(formals, values, loose)
        if value is not None and not is_loose and formal.is_homogeneous
    }
    for position, (formal, value) in enumerate(zip(formals, values)):
        if value is not None and loose[position]:
            wants_float = value.dtype.kind == "f" or "tensor(int64)" not in formal.types
            dtype: Any = typed.get(
                formal.type_str, np.float32 if wants_float and "tensor(float)" in formal.types else None
            )
            if value.dtype.kind == "f" and value.value.size == 0 and dtype is None:
                dtype = np.int64
            values[position] = traced(value if isinstance(inputs[position], Traced) else inputs[position], dtype)
    return values


def _output_count(schema: OpSchema, operands: Sequence[Any], attributes: Any) -> int:
    if schema.name == "Split":
        return attributes.get("num_outputs") or len(operands[-1])
    if schema.outputs[-1].option == Option.Variadic:
        raise TraceError(f"say how many results {schema.name} has, with outputs=")
    return max(1, sum(each.option == Option.Single for each in schema.outputs))


def _call(name: str, /, *given: Any, outputs: int | None = None, **keywords: Any) -> Any:
    inputs = list(given)
    for position, formal in enumerate(schemas()[name][-1].inputs):
        if formal.name in keywords and position >= len(given):
            inputs += [None] * (position - len(inputs)) + [keywords.pop(formal.name)]
    keywords = {key: item for key, item in keywords.items() if item is not None}
    schema = _schema_for(name, inputs, keywords)
    if name == "If":  # the compiler passes over an arm that cannot run, but both must be written
        return cond(*inputs, keywords.get("then_branch"), keywords.get("else_branch"))
    operands, attributes, bodies = _operands(schema, inputs), {}, {}

    def body(key: str, *values: Value) -> list[Value]:
        with inner_scope() as scope:
            scope.finish(leaves(keywords[key](*map(scope.parameter, values))))
        attributes[key] = scope
        return [output.value for output in scope.outputs]

    for key, item in keywords.items():
        kind: Any = schema.attributes[key].type
        if kind == Kind.GRAPH:
            bodies[key] = functools.partial(body, key)
            continue
        try:
            attributes[key] = _CONVERSIONS.get(kind, lambda same: same)(item)
        except (AttributeError, TypeError, ValueError):
            raise TraceError(f"the attribute {key} of {name} is of type {kind.name}; found {item!r}") from None
    count = outputs or _output_count(schema, operands, attributes)
    results = record(name, operands, attributes, count, domain=schema.domain, bodies=bodies)
    return results[0] if count == 1 else tuple(results)


def function_for(name: str) -> Callable[..., Any]:
    function = also_outside_traces(functools.partial(_call, name))
    function.__name__, function.__qualname__, function.__doc__ = name, name, schemas()[name][-1].doc
    return function


_HINTS = {"INT": "int", "FLOAT": "float", "STRING": "str", "GRAPH": "Callable[..., Any]"}
_HINTS |= {f"{kind}S": f"Sequence[{_HINTS[kind]}]" for kind in ("INT", "FLOAT", "STRING")}


def _stub(schema: Any) -> str:
    forms = {Option.Single: "{}: Any", Option.Optional: "{}: Any = None", Option.Variadic: "*{}: Any"}
    parameters: list[str] = []
    for each in schema.inputs:
        after_optional = each.option == Option.Single and any("=" in earlier for earlier in parameters)
        parameters.append(forms[Option.Optional if after_optional else each.option].format(each.name))
    parameters += [] if parameters and parameters[-1].startswith("*") else ["*"]
    for name, attribute in sorted(schema.attributes.items()):
        hint = "Any" if name in ("to", "dtype") else _HINTS.get(attribute.type.name, "Any")
        parameters.append(f"{name}: {hint}" + ("" if attribute.required else " = ..."))
    return f"def {schema.name}({', '.join(parameters)}, outputs: int = ...) -> Any: ..."


def stubs() -> str:
    head = "# Written by `python -m bbrt.tracing.operators`.\n# fmt: off\n# ruff: noqa\n"
    imports = "from collections.abc import Callable, Sequence\nfrom typing import Any\n\n"
    return head + imports + "\n".join(_stub(versions[-1]) for versions in schemas().values())


if __name__ == "__main__":
    print(stubs())
