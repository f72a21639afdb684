"""com.microsoft's quantised forms of float operators: each dequantises, applies that operator, and quantises.

Between two of them the integers are never stored, as patterns/quantization.py joins each pair of conversions.
"""

from __future__ import annotations

from typing import Any

from bbrt.compiler.frontend.lower import apply_operator
from bbrt.compiler.frontend.ops.standard.quantization import DequantizeLinear, QuantizeLinear
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import INT64
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives import views
from bbrt.compiler.primitives.elementwise import sigmoid, where

microsoft = operator(domain="com.microsoft")


def _like(x: Value, y: Value, scale: Value, zero: Value | None) -> Value:
    """`y`, quantised to the type of `x`."""
    return QuantizeLinear(y, scale, zero, output_dtype=x.element)


def _unary(name: str, x: Value, *parameters: Any, channels_last: int = 0, **attributes: Any) -> Value:
    x_scale, x_zero, y_scale, y_zero = parameters
    real = DequantizeLinear(x, x_scale, x_zero)
    (y,) = apply_operator(name, views.channels_first(real) if channels_last else real, **attributes)
    return _like(x, views.channels_last(y) if channels_last else y, y_scale, y_zero)


@microsoft
def QLinearAdd(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    return _like(a, DequantizeLinear(a, a_scale, a_zero) + DequantizeLinear(b, b_scale, b_zero), scale, zero)


@microsoft
def QLinearMul(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    return _like(a, DequantizeLinear(a, a_scale, a_zero) * DequantizeLinear(b, b_scale, b_zero), scale, zero)


@microsoft
def QLinearWhere(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    y = where(condition, DequantizeLinear(a, a_scale, a_zero), DequantizeLinear(b, b_scale, b_zero))
    return _like(a, y, scale, zero)


@microsoft
def QLinearConcat(scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    require(len(triples) > 0 and len(triples) % 3 == 0, "expected a scale and a zero point after each tensor")
    parts = [DequantizeLinear(*triples[first : first + 3]) for first in range(0, len(triples), 3)]
    return _like(triples[0], apply_operator("Concat", *parts, axis=axis)[0], scale, zero)


@microsoft
def QLinearSigmoid(x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None) -> Value:
    return _like(x, sigmoid(DequantizeLinear(x, x_scale, x_zero)), scale, zero)


@microsoft
def QLinearLeakyRelu(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None, *, alpha: float = 0.01
) -> Value:
    return _unary("LeakyRelu", x, x_scale, x_zero, scale, zero, alpha=alpha)


@microsoft
def QLinearSoftmax(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value, *, axis: int = -1, **attributes: int
) -> Value:
    """Its attribute `opset` is that of the Softmax that it stands for."""
    return _unary("Softmax", x, x_scale, x_zero, scale, zero, axis=axis, **attributes)


@microsoft
def QLinearAveragePool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Value:
    return _unary("AveragePool", x, x_scale, x_zero, scale, zero, channels_last=channels_last, **attributes)


@microsoft
def QLinearGlobalAveragePool(
    x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, channels_last: int = 0
) -> Value:
    return _unary("GlobalAveragePool", x, x_scale, x_zero, scale, zero, channels_last=channels_last)


@microsoft
def QLinearReduceMean(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    axes: list[int],
    keepdims: int = 1,
) -> Value:
    (y,) = apply_operator("ReduceMean", DequantizeLinear(x, x_scale, x_zero), constant(axes, INT64), keepdims=keepdims)
    return _like(x, y, scale, zero)
