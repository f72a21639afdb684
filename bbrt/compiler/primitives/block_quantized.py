"""Products with weights of 2, 4 or 8 bits, which stay that small in memory."""

from __future__ import annotations

import numpy as np

from bbrt.compiler.ir.building import primitive
from bbrt.compiler.ir.constants import constant, contiguous
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.packing import PANEL, panels
from bbrt.compiler.primitives.products import finishing_kernel
from bbrt.compiler.primitives.views import concatenate, move_axis, reshape

WORD_BITS = 32


def _type(x: Value, lines: Value, bias: Value, **format: int) -> Type:
    return Type(FLOAT32, (*x.shape[:-1], lines.shape[-1]))


@primitive(_type)
def compressed_dense(x: Value, lines: Value, bias: Value, *, bits: int, header: int) -> Value:
    """Like `dense`, for [block, line, column] words as kernels/products/block_quantized.pyx describes them."""
    packed = panels(lines)
    packed = reshape(packed, (packed.shape[0], *lines.shape[:2], PANEL))
    return finishing_kernel("block_quantized.product", x, packed, bias, _type(x, lines, bias), [bits, header])


def times_blocks(x: Value, fields: np.ndarray, bits: int, scales: np.ndarray, zeros: np.ndarray, bias: Value) -> Value:
    """x @ ((fields - zeros) * scales).T + bias.

    `fields` is [column, block, byte]: unsigned integers of `bits`, lowest first, that fill whole words. `scales` and
    `zeros` are float32 [column, block].
    """
    middle = 2 ** (bits - 1)
    header = [scales] if np.all(zeros == middle) else [scales, (middle - zeros) * scales]
    parts = [*(line[..., None] for line in header), fields]
    lines = concatenate(*(constant(contiguous(part).view(np.uint32)) for part in parts), axis=2)
    return compressed_dense(x, move_axis(lines, 0, -1), bias, bits=bits, header=len(header))


def packed_fields(integers: np.ndarray, bits: int, block: int) -> np.ndarray:
    """uint8 [column, depth] as `times_blocks` takes it."""
    columns, depth = integers.shape
    groups = np.pad(integers, [(0, 0), (0, -depth % block)]).reshape(columns, -1, block * bits // 8, 8 // bits)
    return np.bitwise_or.reduce(groups << np.arange(0, 8, bits, dtype=np.uint8), -1)
