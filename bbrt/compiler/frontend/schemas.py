"""What ONNX specifies of each operator. A table answers for the opsets that it covers, and `onnx` for any other."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, NamedTuple

from bbrt.compiler.frontend.messages import attribute_value
from bbrt.compiler.frontend.tables.schemas import OPSETS, SCHEMAS
from bbrt.compiler.ir.graph import Operation
from bbrt.errors import ModelError

if TYPE_CHECKING:
    from onnx.defs import OpSchema


class Schema(NamedTuple):
    type_variables: tuple[str, ...]  # of the inputs
    is_variadic: bool  # the last variable covers any further inputs
    min_outputs: int
    max_outputs: int
    attribute_types: dict[str, int]  # by AttributeProto's codes
    defaults: dict[str, object]
    has_body: bool


def summary_of(schema: OpSchema) -> Schema:
    inputs = [each for each in schema.inputs if each.is_homogeneous]
    attributes = sorted(schema.attributes.items())
    return Schema(
        type_variables=tuple(each.type_str for each in inputs),
        is_variadic=bool(inputs) and inputs[-1].option == schema.FormalParameterOption.Variadic,
        min_outputs=schema.min_output,
        max_outputs=schema.max_output,
        attribute_types={name: int(each.type) for name, each in attributes},  # type: ignore[call-overload]
        defaults={name: attribute_value(each.default_value) for name, each in attributes if each.default_value.type},
        has_body=schema.has_function or schema.has_context_dependent_function,  # type: ignore[attr-defined]
    )


def installed_schema(operation: Operation) -> OpSchema | None:
    try:
        import onnx.defs
    except ModuleNotFoundError as error:
        raise ModelError(f"{operation} in opset {operation.opset} needs the onnx package ({error})") from error
    try:
        return onnx.defs.get_schema(operation.name, min(operation.opset, 2**31 - 1), operation.domain)
    except onnx.defs.SchemaError:
        return None


def installed_opset() -> int:
    """The newest opset of the default domain that the installed `onnx` knows."""
    import onnx.defs

    return onnx.defs.onnx_opset_version()


def is_known_opset(opset: int) -> bool:
    return opset <= OPSETS[""] or opset <= installed_opset()


@functools.cache
def schema_of(operation: Operation) -> Schema | None:
    domain, name, opset, _ = operation
    if domain in OPSETS and opset <= OPSETS[domain]:
        versions = SCHEMAS[domain].get(name, {})
        since = max((version for version in versions if version <= opset), default=None)
        return None if since is None else Schema(*versions[since])
    # Outside its own domains, `onnx` knows only what a program that has imported it has registered.
    if domain in OPSETS or domain.startswith("ai.onnx.") or sys.modules.get("onnx"):
        schema = installed_schema(operation)
        return summary_of(schema) if schema else None
    return None


def has_function_body(operation: Operation) -> bool:
    schema = schema_of(operation)
    return schema is not None and schema.has_body
