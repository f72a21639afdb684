"""Turns float products of dequantised operands into integer ones, and moves quantisation into and out of them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bbrt.chain_functions import Function
from bbrt.compiler.ir.building import Primitive, made_by
from bbrt.compiler.ir.constants import constant, scalar_of
from bbrt.compiler.ir.elements import FLOAT32, INT8, INT32, UINT8, limits
from bbrt.compiler.ir.graph import Node, Value
from bbrt.compiler.optimize.patterns.weights import per_channel
from bbrt.compiler.optimize.rewriting import either_order, rule
from bbrt.compiler.optimize.stored_weights import quantized_of
from bbrt.compiler.primitives.convolution import convolved
from bbrt.compiler.primitives.elementwise import cast, mapped
from bbrt.compiler.primitives.integer_convolution import (
    byte_convolved,
    byte_depthwise,
    depthwise_sums,
    suits_byte_depthwise,
)
from bbrt.compiler.primitives.integers import byte_dense, byte_sums, byte_words, quantized_words, unsigned_zero
from bbrt.compiler.primitives.products import dense
from bbrt.compiler.primitives.quantization import dequantized, quantized, saturated, steps_of
from bbrt.compiler.primitives.views import reshape, reshaped, sliced, transposed
from bbrt.kernels.images.convolution import MAX_AXES

BYTE_PRODUCTS = (byte_dense, byte_convolved, byte_depthwise)
MAX_DEPTH = 2**31 // 255**2  # a deeper sum could overflow int32, where the float product would not


def _under_views(value: Value, *more: Primitive) -> tuple[Value, Callable[[Value], Value]]:
    """What `value` is a view of, by transposes, reshapes and `more`, and a function that takes the same view."""
    nodes: list[Node] = []
    while value.node and value.node.op in (transposed, reshaped, *more):
        nodes.append(value.node)
        value = value.node.inputs[0]

    def view(other: Value) -> Value:
        for node in reversed(nodes):
            other = node.op(other, **node.attributes)
        return other

    return value, view


def _scalar(value: Value) -> Value:
    return reshape(_under_views(value)[0], ())


def _per_tensor(value: Value, op: Primitive) -> tuple[Value, Value, Value] | None:
    """The tensor, scale and zero point from which `op` made `value`, if there is one scale for all of it."""
    source, view = _under_views(value, sliced)
    node = made_by(source, op)
    if not node or any(parameter.size != 1 for parameter in node.inputs[1:]):
        return None
    return view(node.inputs[0]), _scalar(node.inputs[1]), _scalar(node.inputs[2])


@rule(dense, convolved)
def integer_product(node: Node) -> Value | None:
    x, weights, bias = node.inputs
    windows, groups = node.attributes.get("windows", ()), node.attributes.get("groups", 1)
    if len(windows) > MAX_AXES or (groups > 1 and not suits_byte_depthwise(weights, windows, groups)):
        return None
    parts = _per_tensor(x, dequantized)
    if not parts or parts[0].element not in (INT8, UINT8) or not 0 < weights.size <= MAX_DEPTH * weights.shape[-1]:  # type: ignore[operator]
        return None
    stored = quantized_of(weights)
    if not stored or not all(map(stored.is_uniform, range(weights.rank - 1))):
        return None
    scales, zeros, offsets = stored.with_block(weights.rank - 1, 1).parameters.reshape(3, -1)
    if offsets.any() or not np.isin(zeros, range(-128, 256)).all():
        return None
    integers, scale, zero = parts
    operands = integers, zero, stored.unpacked().levels, zeros
    if groups > 1:
        sums = depthwise_sums(*operands, windows)
    elif node.op is convolved:
        sums = byte_sums(byte_convolved, *operands, windows=windows)
    else:
        sums = byte_sums(byte_dense, *operands)
    return cast(sums, FLOAT32) * (scale * constant(scales)) + bias


@rule(quantized)
def quantizing_again(node: Node) -> Value | None:
    """Quantisers put a pair of conversions around each operator, even one that only moves elements."""
    x, scale, zero = node.inputs
    parts = _per_tensor(x, dequantized)
    if not parts or parts[0].type != node.output.type or not 1e-30 < (scalar_of(scale) or 0) < 1e30:
        return None
    same = scalar_of(parts[1]) == scalar_of(scale) and scalar_of(parts[2]) == scalar_of(zero) is not None
    return parts[0] if same else None


@rule(dequantized, after_layouts=True)
def staying_in_floats(node: Node) -> Value | None:
    """Quantising and then dequantising only rounds and clips."""
    integers, scale, zero = node.inputs
    maker = made_by(integers, quantized)
    if not maker or (point := scalar_of(zero)) is None or scalar_of(maker.inputs[2]) != point:
        return None
    lowest, highest = limits(integers.element)
    return saturated(steps_of(*maker.inputs[:2]), lowest - point, highest - point) * scale + 0  # integers have no -0


@rule(byte_words, after_layouts=True)
def quantizing_into_words(node: Node) -> Value | None:
    parts = _per_tensor(node.inputs[0], quantized)
    return parts and quantized_words(parts[0], parts[1], unsigned_zero(parts[2], node.inputs[0].element))


def _as_scales(factor: Value) -> tuple[Value, Value] | None:
    """`factor` as a scalar times constants that vary only along the last axis."""
    if (scales := per_channel(factor)) is not None:
        return constant(1, FLOAT32), scales
    source = _under_views(factor)[0]
    for scalar, vector in either_order(source, Function.MULTIPLY) if factor.size == factor.shape[-1] else ():
        if scalar.size == 1 and vector.constant is not None and source.size in (1, *source.shape):
            return _scalar(scalar), reshape(vector, (vector.size,))
    return (_scalar(factor), constant(1, FLOAT32)) if factor.size == 1 else None


@rule(mapped, after_layouts=True)
def rescaling(node: Node) -> Value | None:
    """Folds in what follows a byte product's sums: an integer bias, a cast to float32 and a scale."""
    function = node.attributes["function"]
    for position, y in enumerate(node.inputs):
        maker = y.node
        if not maker or maker.op not in BYTE_PRODUCTS or y.uses > 1 or y.shape != node.output.shape:
            continue
        words, weights, bias, scales, starts, scale, zero = maker.inputs
        other = node.inputs[-1 - position]
        if function == Function.ADD and y.element == INT32 and (vector := per_channel(other)):
            starts += vector
        elif function == Function.MULTIPLY and y.element == FLOAT32 and (factors := _as_scales(other)):
            if (scalar_of(scale), scalar_of(scales), scalar_of(bias)) != (1, 1, 0):
                continue
            scale, scales = factors[0], scales * factors[1]
        elif function != Function.CAST or (y.element, node.output.element) != (INT32, FLOAT32):
            continue
        attributes = maker.attributes | {"element": node.output.element}
        return maker.op(words, weights, bias, scales, starts, scale, zero, **attributes)
    return None
