"""Products and convolutions of quantised operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bbrt.compiler.frontend.ops.standard.convolution import window_first, window_shape
from bbrt.compiler.frontend.ops.standard.quantization import DynamicQuantizeLinear, QuantizeLinear
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import FLOAT32, FLOATS, INT32
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives import views
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.integer_convolution import integer_convolve
from bbrt.compiler.primitives.integers import integer_matmul, per_row
from bbrt.compiler.primitives.products import matmul, swap_last_axes
from bbrt.compiler.primitives.quantization import per_column
from bbrt.compiler.primitives.windows import windows_of


@operator
def MatMulInteger(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return integer_matmul(a, a_zero, b, b_zero)


def _convolved_sums(
    x: Value,
    x_zero: Value | None,
    weights: Value,
    zeros: Value | None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    """Channels-last, for the input and the result."""
    windows = windows_of(x.shape[1:-1], window_shape(x, weights, kernel_shape), strides, dilations, pads, auto_pad)
    return integer_convolve(x, x_zero, window_first(weights), zeros, windows, group)


@operator
def ConvInteger(
    x: Value, weights: Value, x_zero: Value | None = None, zeros: Value | None = None, **attributes: Any
) -> Value:
    return views.channels_first(_convolved_sums(views.channels_last(x), x_zero, weights, zeros, **attributes))


def _requantized(sums: Value, scale: Value, y_scale: Value, y_zero: Value | None) -> Value:
    """Rescales by one factor, as integer hardware does."""
    y = cast(sums, FLOAT32) * (scale / per_row(cast(y_scale, FLOAT32)))
    return QuantizeLinear(y, constant(1, FLOAT32), y_zero, axis=-2)


def _joint_scale(a_scale: Value, b_scale: Value) -> Value:
    return per_row(cast(a_scale, FLOAT32)) * cast(b_scale, FLOAT32)


@operator
def QLinearMatMul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, y_scale: Value, y_zero: Value
) -> Value:
    if a.element in FLOATS or b.element in FLOATS:
        sums = matmul(cast(a, FLOAT32) - per_row(cast(a_zero, FLOAT32)), cast(b, FLOAT32) - cast(b_zero, FLOAT32))
    else:
        sums = integer_matmul(a, a_zero, b, b_zero)
    return _requantized(sums, _joint_scale(a_scale, b_scale), y_scale, y_zero)


@operator(domain="com.microsoft")
@operator
def QLinearConv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    scales: Value,
    zeros: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Value:
    sums = _convolved_sums(x if channels_last else views.channels_last(x), x_zero, weights, zeros, **attributes)
    same_size(x_scale.size * y_scale.size * y_zero.size, 1, "the count of the input's and output's scales and 1")
    filters = sums.shape[-1]
    sums = sums + per_column(bias, filters) if bias else sums
    y = _requantized(sums, _joint_scale(x_scale, per_column(scales, filters)), y_scale, y_zero)
    return y if channels_last else views.channels_first(y)


@operator(domain="com.microsoft")
def QGemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require(a.rank == b.rank == 2, "expected two matrices, found {0} and {1}", a, b)
    require(c is None or (c.element == INT32 and c.rank <= 2), "expected an int32 bias, found {0}", c)
    sums = integer_matmul(swap_last_axes(a) if transA else a, a_zero, swap_last_axes(b) if transB else b, b_zero)
    sums, scale = sums + c if c else sums, _joint_scale(a_scale * alpha, b_scale)
    return _requantized(sums, scale, y_scale, y_zero) if y_scale else cast(sums, FLOAT32) * scale


@operator(domain="com.microsoft")
def MatMulIntegerToFloat(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    # Here a vector of scales is per column for either operand.
    y = cast(integer_matmul(a, a_zero, b, b_zero), FLOAT32) * (cast(a_scale, FLOAT32) * cast(b_scale, FLOAT32))
    return cast(y + cast(bias, FLOAT32) if bias else y, a_scale.element)


@operator(domain="com.microsoft")
def DynamicQuantizeMatMul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    integers, a_scale, a_zero = DynamicQuantizeLinear(a)
    return MatMulIntegerToFloat(integers, b, a_scale, b_scale, a_zero, b_zero, bias)
