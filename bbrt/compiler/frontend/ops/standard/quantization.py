"""Quantising and dequantising."""

from __future__ import annotations

from bbrt.compiler.frontend.ops.standard.casts import Cast
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, INTEGERS, UINT8, bit_width
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.lazy_weights import dequantize_blocks
from bbrt.compiler.primitives.quantization import (
    dequantize,
    dynamic_range,
    per_block,
    quantize,
    require_zero_point,
    spread,
)


@operator(domain="com.microsoft")
@operator
def QuantizeLinear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    saturate: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Value:
    element = output_dtype or (zero.element if zero else UINT8)
    require(zero is None or zero.element == element, "output_dtype is not the type of the zero point, {0}", zero)
    require(element in FLOATS | INTEGERS and bit_width(element) <= 16, "cannot quantize to element type {0}", element)
    require(not precision or precision in FLOATS, "precision must be a float type, not {0}", precision)
    scale, zero = spread(scale, x, axis, block_size), zero and spread(zero, x, axis, block_size)
    precision = precision or scale.element
    if precision not in (FLOAT16, BFLOAT16, FLOAT64):
        precision = FLOAT32
    if element in INTEGERS and precision == FLOAT32:
        return quantize(x, scale, zero, element)
    ratio = cast(cast(x, precision) / cast(scale, precision), FLOAT32)
    if element in INTEGERS:
        return quantize(ratio, constant(1, FLOAT32), zero, element)
    if zero is not None and (zero.constant is None or zero.constant.any()):
        ratio += cast(zero, FLOAT32)
    return Cast(ratio, to=element, saturate=saturate)


@operator(domain="com.microsoft")
@operator
def DequantizeLinear(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    element = output_dtype or scale.element
    require(element in (FLOAT32, FLOAT16, BFLOAT16), "cannot dequantize to element type {0}", element)
    require_zero_point(x, zero)
    if x.element in INTEGERS and bit_width(x.element) <= 8:
        scale, zero = (per_block(each, x, axis, block_size) for each in (scale, zero or constant(0, x.element)))
        blocks = [max(block_size, 1) if index == axis % x.rank else 1 for index in range(x.rank)]
        y = dequantize_blocks(x, scale, zero, blocks=blocks)
    else:
        y = dequantize(x, spread(scale, x, axis, block_size), zero and spread(zero, x, axis, block_size))
    return cast(y, element)


@operator
def DynamicQuantizeLinear(x: Value) -> tuple[Value, Value, Value]:
    require(x.element == FLOAT32, "expected float32, found {0}", x)
    scale, zero = dynamic_range(x)
    return quantize(x, scale, zero, UINT8), scale, cast(zero, UINT8)
