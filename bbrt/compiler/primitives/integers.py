"""Exact products of 8-bit integers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import Primitive, made_by, primitive
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8, UINT32
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.epilogue_steps import Activation
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.packing import pack_words, padded_to_panels, panels
from bbrt.compiler.primitives.products import matmul
from bbrt.compiler.primitives.quantization import per_column, require_zero_point, zero_as_float
from bbrt.compiler.primitives.views import broadcast_to, full, reshape, sliced, with_rank
from bbrt.kernels.products.byte_tile import SMALL_WEIGHT

EXACT_FLOAT32_DEPTH = 2**24 // 255**2


class Levels(NamedTuple):
    """The range of a quantised tensor, less its zero point, and that point among unsigned bytes."""

    lowest: int = 0
    highest: int = 255
    zero: int = 0


def words_type(x: Value, *others: Value) -> Type:
    return Type(UINT32, (*x.shape[:-1], dims.ceiling_divide(x.shape[-1], 4)))


@primitive(words_type)
def byte_words(x: Value) -> Value:
    """The last axis as words of four unsigned bytes. Signed ones gain 128."""
    return kernel("low_precision_rows.bytes", words_type(x), x=x)


@primitive(words_type)
def quantized_words(x: Value, scale: Value, zero: Value) -> Value:
    """The same, straight from float32."""
    return kernel("low_precision_rows.quantize", words_type(x), x=x, scale=scale, zero=zero)


def unsigned_zero(zero: Value, element: int) -> Value:
    """A float32 zero point as a scalar, shifted as `byte_words` shifts its tensor."""
    zero = reshape(zero, ())
    return zero + 128 if element == INT8 else zero


def byte_kernel(name: str, inputs: tuple[Value, ...], result: Type, **own: object) -> Value:
    """Calls a kernel on the byte tile with a byte product's inputs, which `byte_dense` describes."""
    words, weights, bias, scales, starts, scale, zero = inputs
    assert weights.constant is not None
    sums = weights.constant.sum(tuple(range(weights.rank - 1)), np.int32)
    sums, scales, starts = (padded_to_panels(vector) for vector in (constant(-sums), scales, starts))
    starts += cast(broadcast_to(zero, sums.shape), INT32) * sums
    small = weights.constant.min() >= -SMALL_WEIGHT and weights.constant.max() <= SMALL_WEIGHT
    packed = panels(weights, pack_words)
    # The bias is added after the sum, so even a large one costs no precision.
    own |= {"bias": padded_to_panels(bias), "addend": constant(0, FLOAT32), "activation": Activation()}
    return kernel(name, result, x=words, weights=packed, starts=starts, scales=scales * scale, small=bool(small), **own)


def _dense_type(words: Value, weights: Value, *others: Value, element: int) -> Type:
    return Type(element, (*words.shape[:-1], weights.shape[-1]))


@primitive(_dense_type)
def byte_dense(*inputs: Value, element: int) -> Value:
    """((words - zero) @ weights + starts) * (scale * scales) + bias, or for int32 only the sum in the first brackets.

    The inputs are words, then the constants weights (int8), bias, scales and starts, then the scalars scale and zero.
    """
    return byte_kernel("low_precision.dense_bytes", inputs, _dense_type(*inputs, element=element))


def plain_sums(op: Primitive, words: Value, weights: np.ndarray, zero: Value, **attributes: Any) -> Value:
    """A byte product with no bias or scale."""
    columns = weights.shape[-1:]
    vectors = full(columns, 0, FLOAT32), full(columns, 1, FLOAT32), full(columns, 0, INT32)
    return op(words, constant(weights), *vectors, constant(1, FLOAT32), zero, element=INT32, **attributes)


def _as_words(x: Value) -> Value:
    """A strided convolution's pixels are picked from the words of the whole image, which others need too."""
    node = made_by(x, sliced)
    if node and node.attributes["step"] != 1 and node.attributes["axis"] != x.rank - 1:
        return sliced(_as_words(node.inputs[0]), **node.attributes)
    return byte_words(x)


def byte_sums(op: Primitive, x: Value, zero: Value, weights: np.ndarray, zeros: np.ndarray, **attributes: Any) -> Value:
    """The int32 product `op` of x - zero and weights - zeros, where `zeros` may vary along the last axis."""
    words, zero = _as_words(x), unsigned_zero(zero, x.element)
    if weights.dtype == np.int8 and not zeros.any():
        return plain_sums(op, words, weights, zero, **attributes)
    centred = weights.astype(np.int16) - zeros.astype(np.int16)
    if centred.min() >= -128 and centred.max() <= 127:
        return plain_sums(op, words, centred.astype(np.int8), zero, **attributes)
    # What is left of the zero points multiplies the sum of each row, which is its product with a column of ones.
    shift = 128 * (weights.dtype == np.uint8)
    totals = plain_sums(op, words, np.ones((*weights.shape[:-1], 1), np.int8), zero, **attributes)
    shifted = plain_sums(op, words, (weights.astype(np.int16) - shift).astype(np.int8), zero, **attributes)
    return shifted + totals * constant(shift - zeros, INT32)


def sums_in_floats(
    product: Callable[[Value, Value], Value], a: Value, a_zero: Value, b: Value, b_zero: Value, depth: dims.Dim | None
) -> Value:
    """For what the byte tile does not take. The float type is one that holds every partial sum exactly."""
    element = FLOAT32 if isinstance(depth, int) and depth <= EXACT_FLOAT32_DEPTH else FLOAT64
    y = product(cast(a, element) - cast(a_zero, element), cast(b, element) - cast(b_zero, element))
    return cast(y if element == FLOAT32 else cast(y, INT64), INT32)  # so that an overflow wraps


def require_bytes(x: Value, zero: Value | None) -> None:
    require(x.element in (INT8, UINT8), "expected 8-bit integers, found {0}", x)
    require_zero_point(x, zero)


def per_row(parameter: Value) -> Value:
    """A left operand's scale or zero point, ready to broadcast."""
    return reshape(parameter, () if parameter.size == 1 else (parameter.size, 1)) if parameter.rank < 2 else parameter


def integer_matmul(a: Value, a_zero: Value | None, b: Value, b_zero: Value | None) -> Value:
    """(a - a_zero) @ (b - b_zero) in int32. Zero points are per tensor, or per row of `a` and per column of `b`."""
    require_bytes(a, a_zero)
    require_bytes(b, b_zero)
    a_zero, b_zero = per_row(zero_as_float(a_zero)), zero_as_float(b_zero)
    require(a.rank > 0 and b.rank > 0, "expected operands of rank 1 or more, found {0} and {1}", a, b)
    is_matrix = (b.rank == 2 or min(a.rank, b.rank) > 1) and b.size == dims.product(b.shape[-2:]) != 0
    if is_matrix and b.constant is not None and b_zero.constant is not None and a_zero.size == 1:
        same_size(a.shape[-1], b.shape[-2], f"the inner sizes of {a} and {b}")
        weights, zeros = b.constant.reshape(b.constant.shape[-2:]), per_column(b_zero, b.shape[-1]).constant
        assert zeros is not None
        return byte_sums(byte_dense, with_rank(a, b.rank if b.rank > 2 else 1), a_zero, weights, zeros)
    return sums_in_floats(matmul, a, a_zero, b, b_zero, a.shape[-1])
