"""Products with weights of 2, 4 or 8 bits, which stay that small in memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bbrt.compiler.ir.building import primitive
from bbrt.compiler.ir.constants import constant, contiguous
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.packing import PANEL, panels
from bbrt.compiler.primitives.products import product_kernel
from bbrt.compiler.primitives.views import concatenate, move_axis, reshape

WORD_BITS = 32


def _type(x: Value, lines: Value, bias: Value, **format: int) -> Type:
    return Type(FLOAT32, (*x.shape[:-1], lines.shape[-1]))


def line_panels(lines: Value) -> Value:
    packed = panels(lines)
    return reshape(packed, (packed.shape[0], *lines.shape[:2], PANEL))


@primitive(_type)
def block_quantized_dense(x: Value, lines: Value, bias: Value, *, bits: int, header: int) -> Value:
    """Like `dense`, for [block, line, column] words as kernels/products/block_quantized.pyx describes them."""
    return product_kernel(
        "block_quantized.product", _type(x, lines, bias), x, line_panels(lines), bias, bits=bits, header=header
    )


class Lines(NamedTuple):
    """What `block_quantized_dense` takes for its weights."""

    words: Value
    bits: int
    header: int


def lines_of(fields: np.ndarray, bits: int, scales: np.ndarray, zeros: np.ndarray, offsets: np.ndarray) -> Lines:
    """For the weights ((fields - zeros) * scales + offsets).T.

    `fields` is [column, block, byte]: unsigned integers of `bits`, lowest first, that fill whole words. The others are
    float32 [column, block].
    """
    offsets = (2 ** (bits - 1) - zeros) * scales + offsets
    header = [scales, offsets] if offsets.any() else [scales]
    parts = [*(line[..., None] for line in header), fields]
    words = concatenate(*(constant(contiguous(part).view(np.uint32)) for part in parts), axis=2)
    return Lines(move_axis(words, 0, -1), bits, len(header))


def packed_fields(integers: np.ndarray, bits: int, block: int) -> np.ndarray:
    """uint8 [column, depth] as `lines_of` takes it."""
    columns, depth = integers.shape
    groups = np.pad(integers, [(0, 0), (0, -depth % block)]).reshape(columns, -1, block * bits // 8, 8 // bits)
    return np.bitwise_or.reduce(groups << np.arange(0, 8, bits, dtype=np.uint8), -1)
