"""DequantizePacked: the block formats of GGUF files, apart from those that need a codebook of vectors.

Each decoder takes fields of [block, byte], and gives the levels and scales that they hold.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bbrt.chain_functions import Function
from bbrt.compiler.frontend.ops.standard.casts import BitCast
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, UINT8, UINT16
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import apply, cast
from bbrt.compiler.primitives.indexing import gather
from bbrt.compiler.primitives.lazy_weights import dequantize_blocks
from bbrt.compiler.primitives.quantization import bit_fields
from bbrt.compiler.primitives.views import concatenate, reshape, split
from bbrt.program import ELEMENT_NAMES, dtype_of

NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FLOAT4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class Decoded(NamedTuple):
    """(levels - zero) * scales + offsets, all float32. Each scale and offset serves an equal run of levels."""

    levels: Value
    element: str  # the narrowest integer type that holds the levels
    scales: Value
    offsets: Value | None = None
    zero: int = 0


class Format(NamedTuple):
    elements: int
    fields: tuple[int, ...]  # the bytes in each, which the decoder takes as its arguments
    decode: Callable[..., Decoded]


def _word(field: Value) -> Value:
    parts = split(cast(field, INT32), 1, [1] * field.shape[1])  # type: ignore[operator]
    return sum((apply(Function.SHIFT_LEFT, part, 8 * place) for place, part in enumerate(parts[1:], 1)), parts[0])


def _half(field: Value) -> Value:
    return cast(BitCast(cast(_word(field), UINT16), to=FLOAT16), FLOAT32)


def _signed(field: Value) -> Value:
    return cast(cast(field, INT8), FLOAT32)


def _bits(field: Value, bits: int, group: int = 1) -> Value:
    return cast(bit_fields(field, bits, group), FLOAT32)


def _look_up(table: Sequence[float] | np.ndarray, indices: Value) -> Value:
    return gather(constant(table, FLOAT32), cast(indices, INT32), axis=0)


def _nonlinear(field: Value) -> Value:
    return _look_up(NONLINEAR_LEVELS, bit_fields(field, 4, 16))


def _five_bits(high: Value, low: Value) -> Value:
    return _bits(low, 4, 16) + 16 * _bits(high, 1)


def _q2_k(runs: Value, levels: Value, scale: Value, offset: Value) -> Decoded:
    scales, offsets = split(_bits(runs, 4, 16), 1, [16, 16])
    return Decoded(_bits(levels, 2, 32), "uint2", _half(scale) * scales, -(_half(offset) * offsets))


def _q3_k(high: Value, low: Value, low_runs: Value, high_runs: Value, scale: Value) -> Decoded:
    scales = _bits(low_runs, 4, 8) + 16 * _bits(high_runs, 2, 4) - 32
    return Decoded(_bits(low, 2, 32) + 4 * _bits(high, 1, 32) - 4, "int4", _half(scale) * scales)


def _with_six_bit_runs(scale: Value, offset: Value, runs: Value, levels: Value, element: str) -> Decoded:
    """Eight scales and eight offsets share twelve bytes: the last four of each borrow the first four's top bits."""
    first_scales, first_offsets, rest = split(runs, 1, [4, 4, 4])
    factors = []
    for first, low, factor in zip((first_scales, first_offsets), split(_bits(rest, 4, 4), 1, [4, 4]), (scale, offset)):
        top = cast(first / 64, FLOAT32)
        factors.append(_half(factor) * concatenate(cast(first, FLOAT32) - 64 * top, low + 16 * top, axis=1))
    return Decoded(levels, element, factors[0], -factors[1])


def _q6_k(low: Value, high: Value, runs: Value, scale: Value) -> Decoded:
    return Decoded(_bits(low, 4, 64) + 16 * _bits(high, 2, 32) - 32, "int8", _half(scale) * _signed(runs))


def _iq4_xs(scale: Value, high_runs: Value, low_runs: Value, levels: Value) -> Decoded:
    scales = _bits(low_runs, 4) + 16 * _bits(high_runs, 2) - 32
    return Decoded(_nonlinear(levels), "int8", _half(scale) * scales)


def _tq1_0(first: Value, second: Value, third: Value, scale: Value) -> Decoded:
    """A byte is a fraction of 256, whose digits in base 3 are the levels."""
    digits = [np.arange(256) * 3**place % 256 * 3 // 256 - 1 for place in range(5)]
    fields = [(first, digits), (second, digits), (third, digits[:4])]
    levels = concatenate(*(_look_up(digit, field) for field, used in fields for digit in used), axis=1)
    return Decoded(levels, "int2", _half(scale))


def _mxfp4(exponent: Value, levels: Value) -> Decoded:
    scales = _look_up(2.0 ** np.arange(-128, 128), exponent)
    return Decoded(_look_up(FLOAT4_DOUBLED, bit_fields(levels, 4, 16)), "int8", scales)


def _nvfp4(runs: Value, levels: Value) -> Decoded:
    """Scales are float8_e4m3fn without the sign. Code 127 is zero, and code 255 continues the progression."""
    magnitudes = np.arange(127, dtype=np.uint8).view(dtype_of(ELEMENT_NAMES.index("float8_e4m3fn"))).astype(float)
    halved = np.concatenate([magnitudes, [0], magnitudes, [480]]) / 2
    return Decoded(_look_up(FLOAT4_DOUBLED, bit_fields(levels, 4, 8)), "int8", _look_up(halved, runs))


# In the short decoders, d is a scale, m an offset, s the scales of runs, q the levels and h their high bits.
FORMATS = {
    "q4_0": Format(32, (2, 16), lambda d, q: Decoded(_bits(q, 4, 16), "uint4", _half(d), zero=8)),
    "q4_1": Format(32, (2, 2, 16), lambda d, m, q: Decoded(_bits(q, 4, 16), "uint4", _half(d), _half(m))),
    "q5_0": Format(32, (2, 4, 16), lambda d, h, q: Decoded(_five_bits(h, q) - 16, "int8", _half(d))),
    "q5_1": Format(32, (2, 2, 4, 16), lambda d, m, h, q: Decoded(_five_bits(h, q), "int8", _half(d), _half(m))),
    "q8_0": Format(32, (2, 32), lambda d, q: Decoded(_signed(q), "int8", _half(d))),
    "q8_1": Format(32, (2, 2, 32), lambda d, _, q: Decoded(_signed(q), "int8", _half(d))),
    "q2_k": Format(256, (16, 64, 2, 2), _q2_k),
    "q3_k": Format(256, (32, 64, 8, 4, 2), _q3_k),
    "q4_k": Format(256, (2, 2, 12, 128), lambda d, m, s, q: _with_six_bit_runs(d, m, s, _bits(q, 4, 32), "uint4")),
    "q5_k": Format(
        256,
        (2, 2, 12, 32, 128),
        lambda d, m, s, h, q: _with_six_bit_runs(d, m, s, _bits(q, 4, 32) + 16 * _bits(h, 1, 32), "int8"),
    ),
    "q6_k": Format(256, (128, 64, 16, 2), _q6_k),
    "q8_k": Format(256, (4, 256, 32), lambda d, q, _: Decoded(_signed(q), "int8", BitCast(_word(d), to=FLOAT32))),
    "iq4_nl": Format(32, (2, 16), lambda d, q: Decoded(_nonlinear(q), "int8", _half(d))),
    "iq4_xs": Format(256, (2, 2, 4, 128), _iq4_xs),
    "tq1_0": Format(256, (32, 16, 4, 2), _tq1_0),
    "tq2_0": Format(256, (64, 2), lambda q, d: Decoded(_bits(q, 2, 32), "uint2", _half(d), zero=1)),
    "mxfp4": Format(32, (1, 16), _mxfp4),
    "nvfp4": Format(64, (4, 32), _nvfp4),
    "q1_0": Format(128, (2, 16), lambda d, q: Decoded(2 * _bits(q, 1) - 1, "int2", _half(d))),
    "q2_0": Format(64, (2, 16), lambda d, q: Decoded(_bits(q, 2), "uint2", _half(d), zero=1)),
}


@operator
def DequantizePacked(x: Value, *, format: str, shape: Sequence[int], output_dtype: int = FLOAT32) -> Value:
    family, _, name = format.partition(":")
    known = ", ".join(f"gguf:{each}" for each in FORMATS)
    require(family == "gguf" and name in FORMATS, "the format {0} is not among those supported: {1}", format, known)
    elements, fields, decode = FORMATS[name]
    require(x.element == UINT8 and x.rank == 1, "expected a vector of uint8, found {0}", x)
    require(output_dtype in (FLOAT32, FLOAT16, BFLOAT16, FLOAT64), "output_dtype cannot be {0}", output_dtype)
    fits = len(shape) > 0 and min(shape) >= 0 and shape[-1] % elements == 0
    require(fits, "the shape {0} does not end in whole blocks of {1}", list(shape), elements)
    blocks = math.prod(shape) // elements
    same_size(x.size, blocks * sum(fields), "the counts of bytes found and needed")
    levels, element, scales, offsets, zero = decode(*split(reshape(x, (blocks, sum(fields))), 1, fields))
    run = elements // scales.shape[1]
    levels = cast(reshape(levels, (scales.size, run)), ELEMENT_NAMES.index(element))
    scales, offsets = reshape(scales, (scales.size, 1)), offsets and reshape(offsets, (offsets.size, 1))
    y = dequantize_blocks(levels, scales, constant(zero, FLOAT32), offsets, blocks=(1, 1))
    return cast(reshape(y, shape), output_dtype)
