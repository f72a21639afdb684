"""Weights that stay as small as the model stores them, until the patterns have had their turn.

Each is a lazy value (see `building.Lazy`). A rule whose kernel can read the small form takes that; for anything else
the weights are widened, once, when the model is compiled.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bbrt.compiler.ir.building import Lazy, evaluated, primitive
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.quantization import bit_fields, dequantize, repeated, zero_as_float
from bbrt.compiler.primitives.views import slice_axis, with_rank

MIN_SMALL_WEIGHTS = 1 << 14  # fewer stay in cache as float32, and need no decoding
NO_OFFSET = -0.0  # adding it changes nothing, where adding 0 would lose the sign of a zero


class Packing(NamedTuple):
    """The last axis of the levels is bytes that hold `length` unsigned fields of `bits`, lowest first."""

    bits: int
    length: Dim


def is_stored_matrix(value: Value) -> bool:
    """Whether it is a constant with the rank of weights, all of whose elements are really there."""
    return (
        value.constant is not None and value.rank >= 2 and value.constant.size > 1 and not _is_broadcast(value.constant)
    )


def _is_broadcast(array: np.ndarray) -> bool:
    return any(stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape))


@primitive(lambda x, *, element: Type(element, x.shape), lazy=Lazy.MAKES)
def converted_weights(x: Value, *, element: int) -> Value:
    """A cast between float types."""
    return cast(x, element)


def _decoded(
    levels: Value, scales: Value, zeros: Value, offsets: Value, *, blocks: Sequence[int], packing: Packing | None
) -> Value:
    if packing:
        levels = slice_axis(bit_fields(levels, packing.bits), -1, 0, packing.length)
    for axis, block in enumerate(blocks):
        scales, zeros, offsets = (repeated(each, levels, axis, block) for each in (scales, zeros, offsets))
    y = dequantize(levels, scales, zeros)
    return y if offsets is _no_offsets(y.rank) else y + offsets


def _no_offsets(rank: int) -> Value:
    return constant(np.full((1,) * rank, NO_OFFSET), FLOAT32)


def _weights_type(levels: Value, *parameters: Value, blocks: Sequence[int], packing: Packing | None) -> Type:
    shape: Sequence[Dim] = (*levels.shape[:-1], packing.length) if packing else levels.shape
    return Type(FLOAT32, shape)


@primitive(_weights_type, lazy=Lazy.MAKES)
def dequantized_weights(*operands: Value, blocks: tuple[int, ...], packing: Packing | None) -> Value:
    """`dequantize_blocks`, for constants."""
    return _decoded(*operands, blocks=blocks, packing=packing)


def dequantize_blocks(
    levels: Value,
    scales: Value,
    zeros: Value,
    offsets: Value | None = None,
    *,
    blocks: Sequence[int],
    packing: Packing | None = None,
) -> Value:
    """(levels - zeros) * scales + offsets in float32, for levels that are integers of up to 8 bits.

    On each axis, a scale, zero point or offset serves `blocks` levels, or all of them if it is the only one.
    """
    given = (scales, zero_as_float(zeros), offsets or _no_offsets(levels.rank))
    parameters = [with_rank(cast(evaluated(each), FLOAT32), levels.rank) for each in given]
    stays_small = is_stored_matrix(levels) and all(each.constant is not None for each in parameters)
    return (dequantized_weights if stays_small else _decoded)(
        levels, *parameters, blocks=tuple(blocks), packing=packing
    )


def halves_of(value: Value) -> Value | None:
    """The float16 or bfloat16 constant that `value` widens, if it is lazy and does."""
    node = value.node
    if not value.is_lazy or node is None or node.op is dequantized_weights:
        return None
    if node.op is converted_weights:
        return None if node.inputs[0].is_lazy else node.inputs[0]
    sources = [source for each in node.inputs if (source := halves_of(each))]
    alike = len(sources) == len(node.inputs) and len({source.element for source in sources}) == 1
    return node.op(*sources, **node.attributes) if alike else None
