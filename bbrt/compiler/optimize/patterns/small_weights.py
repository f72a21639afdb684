"""Gives products and lookups their weights in the small form that the model stores them in."""

from __future__ import annotations

import math

import numpy as np

from bbrt.chain_functions import Function
from bbrt.compiler.ir.building import remembered
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import FLOAT16, FLOAT32, INT8, INT64
from bbrt.compiler.ir.graph import Node, Value
from bbrt.compiler.optimize.rewriting import rule
from bbrt.compiler.optimize.stored_weights import Quantized, quantized_of
from bbrt.compiler.primitives.block_quantized import (
    WORD_BITS,
    Lines,
    block_quantized_dense,
    line_panels,
    lines_of,
    packed_fields,
)
from bbrt.compiler.primitives.elementwise import apply, cast
from bbrt.compiler.primitives.experts import block_quantized_expert_dense, expert_dense
from bbrt.compiler.primitives.indexing import arange, gathered
from bbrt.compiler.primitives.lazy_weights import MIN_SMALL_WEIGHTS, Packing, dequantize_blocks, halves_of
from bbrt.compiler.primitives.packing import float16_panels
from bbrt.compiler.primitives.products import dense
from bbrt.compiler.primitives.views import along, sliced

MIN_BLOCK = 8  # levels; in shorter blocks, the three float32 parameters cost about as much as widened weights


def _lines(weights: Quantized) -> Lines | None:
    """For a matrix whose blocks along the depth fill whole words."""
    (depth, columns), bits, block = weights.shape, weights.bits, weights.blocks[0]
    if weights.is_uniform(0) and weights.packed_axis != 0:
        block = depth + -depth % (WORD_BITS // bits)
    elif weights.is_uniform(0):
        block = len(weights.levels) * 8 // bits
    if block * bits % WORD_BITS:
        return None
    if weights.packed_axis == 0:
        fields = weights.levels.T.reshape(columns, -1, block * bits // 8)
    else:
        unsigned = weights.unpacked().levels.T.astype(np.int16) - weights.lowest
        fields = packed_fields(unsigned.astype(np.uint8), bits, block)
    scales, zeros, offsets = weights.with_block(1, 1).parameters.transpose(0, 2, 1)
    return lines_of(fields, bits, scales, zeros - weights.lowest, offsets)


def _as_product(value: Value) -> tuple[Value | None, Lines] | None:
    """What to multiply the rows by first, if anything, and the weights as the kernel reads them."""
    weights = quantized_of(value)
    if not weights or math.prod(weights.shape) < MIN_SMALL_WEIGHTS or not np.isfinite(weights.parameters).all():
        return None
    factors, (scales, zeros, offsets) = None, weights.parameters
    if weights.blocks[0] == 1 and weights.is_uniform(1) and np.all(zeros == zeros[0]) and not offsets.any():
        factors = constant(scales[:, 0])  # a scale for each step of the depth can as well scale the rows
        parameters = np.stack([np.ones_like(scales[:1]), zeros[:1], offsets[:1]])
        weights = weights._replace(parameters=parameters, blocks=weights.shape)
    lines = _lines(weights)
    return lines and (factors, lines)


@rule(dense, expert_dense)
def block_quantized_product(node: Node) -> Value | None:
    x, weights, bias = node.inputs
    if not weights.is_lazy or (stored := remembered(_as_product, weights)) is None:
        return None
    factors, lines = stored
    x = x * along(factors, -1, x.rank) if factors else x
    if node.op is expert_dense:
        packed = line_panels(lines.words)
        return block_quantized_expert_dense(x, packed, bias, bits=lines.bits, header=lines.header, **node.attributes)
    return block_quantized_dense(x, lines.words, bias, bits=lines.bits, header=lines.header)


@rule(dense, expert_dense)
def float16_product(node: Node) -> Value | None:
    """The kernel takes float16s in pairs along the depth."""
    x, weights, bias = node.inputs
    halves = halves_of(weights)
    if not halves or halves.element != FLOAT16 or halves.constant is None:
        return None
    if halves.constant.size < MIN_SMALL_WEIGHTS or halves.shape[0] % 2 != 0:
        return None
    if node.op is expert_dense:
        return block_quantized_expert_dense(x, float16_panels(halves), bias, bits=16, header=0, **node.attributes)
    return dense(x, halves, bias)


def _as_table(value: Value, axis: int) -> tuple[Quantized, Value, Packing | None] | None:
    """Narrow levels go several to a byte, as ONNX stores them, unless the lookup picks along that axis."""
    weights = quantized_of(value)
    if not weights or weights.parameters[0].size * MIN_BLOCK > math.prod(weights.shape):
        return None
    weights = weights.unpacked()
    if weights.bits == 8 or axis == len(weights.shape) - 1:
        return weights, constant(weights.levels, None if weights.bits == 8 else INT8), None
    rows = weights.levels.reshape(-1, weights.shape[-1]).astype(np.int8).view(np.uint8) & (2**weights.bits - 1)
    packed = packed_fields(rows, weights.bits, 8 // weights.bits).reshape(*weights.shape[:-1], -1)
    scales, zeros, offsets = weights.parameters
    parameters = np.stack([scales, zeros - weights.lowest, offsets])
    return weights._replace(parameters=parameters), constant(packed), Packing(weights.bits, weights.shape[-1])


def _quantized_lookup(weights: Quantized, table: Value, packing: Packing | None, indices: Value, axis: int) -> Value:
    levels, (scales, zeros, offsets) = gathered(table, indices, axis=axis), weights.parameters
    if packing and weights.lowest:  # flipping its top bit makes each field unsigned, as its zero point expects
        top_bits = sum(-weights.lowest << place for place in range(0, 8, weights.bits))
        levels = apply(Function.BITWISE_XOR, levels, top_bits)
    places = indices
    if weights.blocks[axis] > 1:
        places = apply(Function.FLOORED_REMAINDER, cast(indices, INT64), weights.shape[axis]) / weights.blocks[axis]

    def picked(parameter: np.ndarray) -> Value:
        if np.all(parameter == parameter.flat[0]):
            return constant(parameter.flat[0], FLOAT32)
        return gathered(constant(parameter), places, axis=axis)

    blocks = (*weights.blocks[:axis], *[1] * indices.rank, *weights.blocks[axis + 1 :])
    added = picked(offsets) if offsets.any() else None
    return dequantize_blocks(levels, picked(scales), picked(zeros), added, blocks=blocks, packing=packing)


@rule(gathered, sliced)
def looking_up_first(node: Node) -> Value | None:
    """A table stays small if only what is picked is widened. A slice gets here if a run decides its bounds."""
    table, axis = node.inputs[0], node.attributes["axis"]
    if halves := halves_of(table):
        return cast(node.op(halves, *node.inputs[1:], **node.attributes), FLOAT32)
    if not table.is_lazy or (stored := remembered(_as_table, table, axis)) is None:
        return None
    if node.op is sliced:
        indices = arange(node.attributes["start"], node.attributes["count"], node.attributes["step"])
    else:
        indices = node.inputs[1]
    return _quantized_lookup(*stored, indices, axis)
