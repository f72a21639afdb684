"""Calls of kernels and of host functions: what every other primitive comes down to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bbrt._kernels import find
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import given_types, primitive
from bbrt.compiler.ir.constants import allocate, compact, constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import STRING, itemsize
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.epilogue_steps import EpilogueStep
from bbrt.errors import ModelError, RunError
from bbrt.kernels.arguments import arrange, arrange_outputs, input_layouts
from bbrt.program import dtype_of
from bbrt.runtime.direct import run_kernel

FOLDED_BYTES = 1 << 22  # a folded result may be this large, or FOLDED_GROWTH times its inputs; a larger one is run
FOLDED_GROWTH = 8


def _fold(inputs: Sequence[Value], name: str, types: Sequence[Type], parameters: Sequence[Dim]) -> list[Value] | None:
    arrays = [value.constant for value in inputs if value.constant is not None and value.element != STRING]
    if len(arrays) < len(inputs):
        return None
    sizes = [*parameters, *(dims.resolve(size) for type in types for size in type.shape)]
    if not all(isinstance(size, int) for size in sizes):
        return None
    shapes: list[Any] = [Value(type).shape for type in types]
    allowed = max(FOLDED_BYTES, FOLDED_GROWTH * sum(compact(array).nbytes for array in arrays))
    if sum(dims.product(shape) * itemsize(type.element) for type, shape in zip(types, shapes)) > allowed:  # type: ignore[operator]
        return None
    layouts = input_layouts(find(name).contract, len(inputs))
    operands = []
    for value, array, layout in zip(inputs, arrays, layouts):
        usable = array.flags.aligned and min(array.strides, default=0) >= 0 and layout == "strided"
        operands.append((value.element, array if usable else np.require(array, requirements=["C", "A"])))
    results = [(type.element, allocate(shape, dtype_of(type.element))) for type, shape in zip(types, shapes)]
    try:
        run_kernel(name, operands, results, list(parameters))
    except RunError:
        return None  # it is an error only if a run gets here
    return [constant(array) for _, array in results]


@primitive(given_types, final=True)
def kernel_call(
    *inputs: Value,
    name: str,
    types: Sequence[Type],
    parameters: Sequence[Dim],
    pure: bool,
    epilogue: tuple[EpilogueStep, ...],
) -> list[Value] | None:
    """Inputs and parameters are in an instruction's order, and already hold what the steps of `epilogue` need."""
    if not find(name).contract.accepts([value.element for value in inputs], [type.element for type in types]):
        raise ModelError(f"the types {list(inputs)} -> {list(types)} are not supported")
    return _fold(inputs, name, types, parameters) if pure else None


def kernel(name: str, result: Type | dict[str, Type], /, **arguments: Any) -> Any:
    """Calls the kernel `family.name` with the inputs and parameters that its contract names.

    `result` is the type of its output. Several are given as a dict by name, and come back as a list in the same order.
    Operands are copied only if the contract needs that.
    """
    contract = find(name).contract
    inputs, parameters = arrange(contract, arguments)
    types = (result,) if isinstance(result, Type) else tuple(arrange_outputs(contract, result))
    attributes = dict(name=name, types=types, parameters=tuple(parameters), pure=contract.pure, epilogue=())
    outputs = kernel_call(*inputs, **attributes)
    return outputs[0] if isinstance(result, Type) else [outputs[contract.outputs.index(each)] for each in result]


@primitive(given_types, final=True)
def host_call(*inputs: Value, name: str, types: Sequence[Type], keywords: dict[str, Any], pure: bool) -> None:
    """Never folded."""


def host(name: str, inputs: Sequence[Value], result: Type | list[Type], pure: bool = True, **keywords: Any) -> Any:
    """Calls `family.function` of bbrt.runtime.hosted, with keywords that are plain data."""
    types = (result,) if isinstance(result, Type) else tuple(result)
    outputs = host_call(*inputs, name=name, types=types, keywords=keywords, pure=pure)
    return outputs[0] if isinstance(result, Type) else outputs
