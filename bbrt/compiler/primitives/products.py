"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence

from bbrt.compiler.building import made_by, primitive
from bbrt.compiler.checks import broadcast_shapes, require, same_element, same_size
from bbrt.compiler.constants import constant
from bbrt.compiler.dims import Dim
from bbrt.compiler.elements import FLOAT32
from bbrt.compiler.ir import Type, Value
from bbrt.compiler.packing import padded_to_panels, panels
from bbrt.compiler.primitives.elementwise import cast, widened
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.views import full, move_axis, reshape, transposed, with_rank


def swap_last_axes(x: Value) -> Value:
    return move_axis(x, -1, -2)


def finishing_kernel(
    name: str, x: Value, weights: Value, bias: Value, result: Type, parameters: Sequence[Dim | float] = ()
) -> Value:
    """Calls a kernel that follows kernels/finish.pxd, as yet with no addend or clamp."""
    inputs = [x, weights, padded_to_panels(bias), constant(0, FLOAT32)]
    return kernel(name, inputs, result, [-math.inf, math.inf, *parameters], finishes=True)


def _dense_type(x: Value, weights: Value, bias: Value) -> Type:
    return Type(FLOAT32, (*x.shape[:-1], weights.shape[1]))


@primitive(_dense_type)
def dense(x: Value, weights: Value, bias: Value) -> Value:
    """x @ weights + bias in float32, for a constant matrix and a constant vector."""
    return finishing_kernel("dense.product", x, panels(weights), bias, _dense_type(x, weights, bias))


def _product_type(a: Value, b: Value) -> Type:
    return Type(a.element, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))


@primitive(_product_type)
def product(a: Value, b: Value) -> Value:
    """For operands of one rank, at least 2, and of a type that kernels compute in."""
    return kernel("matmul.product", [a, b], _product_type(a, b))


def _is_weights(value: Value) -> bool:
    return value.constant is not None and value.element == FLOAT32 and all(size == 1 for size in value.shape[:-2])


def _times_weights(x: Value, weights: Value) -> Value:
    matrix = reshape(weights, weights.shape[-2:])
    return dense(with_rank(x, weights.rank), matrix, full(matrix.shape[1:], 0, FLOAT32))


def matmul(a: Value, b: Value) -> Value:
    """With NumPy's meaning."""
    element = same_element(a, b)
    require(a.rank > 0 and b.rank > 0, "expected operands of rank 1 or more, found {0} and {1}", a, b)
    if b.rank == 1:
        y = matmul(a, reshape(b, (b.size, 1)))
        return reshape(y, y.shape[:-1])
    if a.rank == 1:
        y = matmul(reshape(a, (1, a.size)), b)
        return reshape(y, (*y.shape[:-2], y.shape[-1]))
    same_size(a.shape[-1], b.shape[-2], f"the inner sizes of {a} and {b}")
    a, b = widened(a), widened(b)
    if _is_weights(b):
        y = _times_weights(a, b)
    elif _is_weights(a) and (b.shape[-1] == 1 or made_by(b, transposed)):
        y = swap_last_axes(_times_weights(swap_last_axes(b), swap_last_axes(a)))
    else:
        y = product(with_rank(a, b.rank), with_rank(b, a.rank))
    return cast(y, element)
