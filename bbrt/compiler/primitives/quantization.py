"""Linear quantisation: real = (integer - zero) * scale."""

from __future__ import annotations

import numpy as np

from bbrt.chain_functions import Function
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import evaluated, made_by, primitive
from bbrt.compiler.ir.checks import broadcast_shapes, checked_axis, require, require_broadcast, same_shape, same_size
from bbrt.compiler.ir.constants import constant, scalar_of
from bbrt.compiler.ir.elements import FLOAT32, INT8, INT32, INTEGERS, UINT8, limits
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import apply, cast, operands_of, round_to_even
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.views import along, broadcast_to, replaced, reshape, slice_axis, transposed, with_rank


def steps_of(x: Value, scale: Value) -> Value:
    return round_to_even(x if scalar_of(scale) == 1 else x / scale)


def saturated(steps: Value, lowest: float, highest: float) -> Value:
    """Integers have no NaN, so it becomes the lowest, as in ONNX Runtime."""
    return apply(Function.SATURATE, steps, lowest, highest)


def _type(*operands: Value, element: int = FLOAT32) -> Type:
    return Type(element, broadcast_shapes(*(operand.shape for operand in operands)))


@primitive(_type, follows_layout=True)
def quantized(x: Value, scale: Value, zero: Value, *, element: int) -> Value:
    """From float32 operands of one rank to integers."""
    if element in (UINT8, INT8) and scale.size == zero.size == 1:
        return kernel(
            "low_precision_rows.quantize_elements",
            Type(element, x.shape),
            x=x,
            scale=reshape(scale, ()),
            zero=reshape(zero, ()),
        )
    return cast(saturated(steps_of(x, scale) + zero, *limits(element)), element)


@primitive(_type, follows_layout=True)
def dequantized(x: Value, scale: Value, zero: Value) -> Value:
    """To float32, which is also the type of `scale` and `zero`."""
    x = cast(x, FLOAT32)
    return (x if scalar_of(zero) == 0 else x - zero) * scale


@primitive(lambda x: [Type(FLOAT32, ())] * 2)
def dynamic_range(x: Value) -> list[Value]:
    """The scale and zero point that fit float32 `x`, and 0, into uint8."""
    if node := made_by(x, transposed):
        x = node.inputs[0]
    return kernel("low_precision_rows.range", {"scale": Type(FLOAT32, ()), "zero": Type(FLOAT32, ())}, x=x)


def require_zero_point(x: Value, zero: Value | None) -> None:
    require(zero is None or zero.element == x.element, "the zero point {0} must have the type of {1}", zero, x)


def zero_as_float(zero: Value | None) -> Value:
    if zero is None:
        return constant(0, FLOAT32)
    source = (operands_of(zero, Function.CAST) or [zero])[0]
    node = made_by(source, dynamic_range)
    is_exact = node and source is node.outputs[1] and zero.element in INTEGERS and limits(zero.element)[1] >= 255
    return source if is_exact else cast(zero, FLOAT32)


def quantize(x: Value, scale: Value, zero: Value | None, element: int) -> Value:
    operands = cast(x, FLOAT32), cast(scale, FLOAT32), zero_as_float(zero)
    return quantized(*(with_rank(operand, x.rank) for operand in operands), element=element)


def dequantize(x: Value, scale: Value, zero: Value | None) -> Value:
    if x.element == INT32 and zero is not None:  # float32 could not hold the two exactly
        x, zero = x - zero, None
    return dequantized(x, with_rank(cast(scale, FLOAT32), x.rank), with_rank(zero_as_float(zero), x.rank))


def per_block(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point that is per tensor, per axis or per block, checked and in the rank of `x`."""
    require(block_size >= 0, "block_size cannot be {0}", block_size)
    if parameter.size == 1 and (not block_size or parameter.rank <= 1):
        return reshape(parameter, (1,) * x.rank)
    axis = checked_axis(0 if x.rank == 1 else axis, x.rank)
    if not block_size:
        require(parameter.rank == 1, "expected a scalar or a vector of scales and zero points, found {0}", parameter)
        require_broadcast(parameter.size, x.shape[axis])
        return along(parameter, axis, x.rank)
    blocks = dims.ceiling_divide(x.shape[axis], block_size)
    shape = same_shape(parameter.shape, replaced(x.shape, axis, blocks), "the shapes of the scales and the blocks")
    return reshape(parameter, shape)


def repeated(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """From one element for each block of an axis of `x`, to what broadcasts along that axis."""
    if block_size <= 1 or parameter.shape[axis] == 1:
        return parameter
    size, array = x.shape[axis], evaluated(parameter).constant
    if x.is_fixed and isinstance(size, int) and array is not None:
        return constant(array.take(np.arange(size) // block_size, axis))  # a large broadcast would not fold
    count = dims.minimum(block_size, dims.maximum(x.shape[axis], 1))
    before, after = parameter.shape[: axis + 1], parameter.shape[axis + 1 :]
    copies = broadcast_to(reshape(parameter, (*before, 1, *after)), (*before, count, *after))
    return slice_axis(reshape(copies, replaced(parameter.shape, axis, before[-1] * count)), axis, 0, x.shape[axis])


def spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """`per_block`, in a shape that broadcasts against `x`."""
    parameter = per_block(parameter, x, axis, block_size)
    return parameter if parameter.size == 1 else repeated(parameter, x, axis % x.rank, block_size)


def bit_fields(packed: Value, bits: int, group: int = 1) -> Value:
    """Splits the last axis's bytes into fields. Each `group` of bytes gives all its lowest fields first."""
    require(packed.element == UINT8, "expected fields packed in uint8, found {0}", packed)
    *outer, count = packed.shape
    positions = constant(np.arange(0, 8, bits)[:, None], UINT8)
    shifted = apply(Function.SHIFT_RIGHT, reshape(packed, (*outer, count // group, 1, group)), positions)
    return reshape(apply(Function.BITWISE_AND, shifted, 2**bits - 1), (*outer, count * (8 // bits)))


def per_column(parameter: Value, columns: dims.Dim) -> Value:
    """A scale or zero point of weights, as a scalar or a vector."""
    if parameter.size == 1:
        return reshape(parameter, ())
    return reshape(parameter, (same_size(parameter.size, columns, "the counts of scales or zero points and columns"),))
