"""Exact convolutions of 8-bit integers, in the layouts of convolution.py."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import primitive
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.constants import scalar_of
from bbrt.compiler.ir.elements import FLOAT32, INT64, UINT32
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.convolution import convolve, taps_of
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.integers import (
    Levels,
    byte_dense,
    byte_kernel,
    byte_sums,
    byte_words,
    plain_sums,
    require_bytes,
    sums_in_floats,
    unsigned_zero,
)
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.packing import PANEL
from bbrt.compiler.primitives.padding import pad
from bbrt.compiler.primitives.quantization import per_column, zero_as_float
from bbrt.compiler.primitives.views import broadcast_to, concatenate, full, reshape, split
from bbrt.compiler.primitives.windows import Window, output_sizes
from bbrt.kernels.images.byte_depthwise import MAX_REACH
from bbrt.kernels.images.convolution import MAX_AXES

EACH_BYTE = 0x01010101


def _type(words: Value, weights: Value, *others: Value, element: int, windows: Sequence[Window]) -> Type:
    return Type(element, (words.shape[0], *output_sizes(words.shape[1:-1], windows), weights.shape[-1]))


@primitive(_type)
def byte_convolved(*inputs: Value, element: int, windows: tuple[Window, ...]) -> Value:
    """Takes the inputs of `byte_dense`, and pads with the zero point."""
    return window_kernel(
        "low_precision.convolve_bytes", inputs, _type(*inputs, element=element, windows=windows), windows
    )


def window_kernel(name: str, inputs: Sequence[Value], result: Type, windows: Sequence[Window], **own: object) -> Value:
    words, *others, zero = inputs
    padding = scalar_of(zero)
    if padding is None:  # the kernel needs it before the run
        amounts = {axis: (window.before, window.after) for axis, window in enumerate(windows, 1)}
        words = pad(words, amounts, fill=cast(cast(zero, INT64) * EACH_BYTE, UINT32))
        windows = tuple(window._replace(before=0, after=0) for window in windows)
    word = int(padding or 0) * EACH_BYTE
    return byte_kernel(name, (words, *others, zero), result, windows=windows, padding=word, **own)


@primitive(_type)
def byte_depthwise(*inputs: Value, element: int, windows: tuple[Window, ...]) -> Value:
    """Like `byte_convolved`, for one filter on each channel. Its weights are int16, with no zero point."""
    return depthwise_kernel(inputs, _type(*inputs, element=element, windows=windows), windows, Levels())


def depthwise_kernel(inputs: Sequence[Value], result: Type, windows: Sequence[Window], levels: Levels) -> Value:
    words, weights, bias, scales, starts, scale, zero = inputs
    vectors = {"bias": bias, "starts": starts, "scales": scales * scale}
    vectors = {name: broadcast_to(vector, weights.shape[-1:]) for name, vector in vectors.items()}
    weights = cast(weights, FLOAT32)
    return kernel(
        "byte_depthwise.convolve",
        result,
        x=words,
        weights=weights,
        zero=zero,
        levels=levels,
        windows=windows,
        **vectors,
    )


def suits_byte_depthwise(weights: Value, windows: Sequence[Window], groups: int) -> bool:
    """Fewer channels than the widest vector stay in floats."""
    is_small = len(windows) == 2 and all(max(window.reach, window.stride) <= MAX_REACH for window in windows)
    return is_small and groups >= PANEL and weights.shape[-2:] == (1, groups)


def depthwise_sums(x: Value, zero: Value, weights: np.ndarray, zeros: np.ndarray, windows: Sequence[Window]) -> Value:
    centred = weights.astype(np.int16) - zeros.astype(np.int16)
    return plain_sums(byte_depthwise, byte_words(x), centred, unsigned_zero(zero, x.element), windows=tuple(windows))


def _in_floats(x: Value, weights: Value, windows: Sequence[Window], groups: int) -> Value:
    return convolve(x, weights, full(weights.shape[-1:], 0, x.element), windows, groups)


def _on_bytes(x: Value, x_zero: Value, weights: Any, zeros: Any, windows: Sequence[Window]) -> Value:
    if all((window.size, window.before, window.after) == (1, 0, 0) for window in windows):
        return byte_sums(byte_dense, taps_of(x, windows)[0], x_zero, weights.reshape(weights.shape[-2:]), zeros)
    return byte_sums(byte_convolved, x, x_zero, weights, zeros, windows=tuple(windows))


def integer_convolve(
    x: Value, x_zero: Value | None, weights: Value, zeros: Value | None, windows: Sequence[Window], groups: int
) -> Value:
    """The int32 sums of x - x_zero by weights - zeros, where `zeros` may be per filter."""
    require_bytes(x, x_zero)
    require_bytes(weights, zeros)
    *_, group_inputs, filters = weights.shape
    x_zero, zeros = zero_as_float(x_zero), per_column(zero_as_float(zeros), filters)
    same_size(x_zero.size, 1, "the count of the input's zero points and 1")
    require(groups > 0 and dims.equal(filters % groups, 0), "{0} filters do not make {1} groups", filters, groups)
    same_size(x.shape[-1], group_inputs * groups, "the channels of the input and of the weights")
    if weights.constant is not None and zeros.constant is not None and suits_byte_depthwise(weights, windows, groups):
        return depthwise_sums(x, x_zero, weights.constant, zeros.constant, windows)
    depthwise = groups > 1 and group_inputs == 1
    if depthwise or weights.constant is None or zeros.constant is None or weights.size == 0 or x.rank > MAX_AXES + 2:
        # Other float32 convolutions may run by Winograd's method, which is not exact.
        depth = dims.product(weights.shape[:-1]) if depthwise else None
        product = functools.partial(_in_floats, windows=windows, groups=groups)
        return sums_in_floats(product, x, reshape(x_zero, ()), weights, zeros, depth)
    wholes = x, weights, broadcast_to(zeros, [filters])
    parts = zip(*(split(whole, -1, [whole.shape[-1] // groups] * groups) for whole in wholes))
    sums = [_on_bytes(part, x_zero, some.constant, their.constant, windows) for part, some, their in parts]
    return concatenate(*sums, axis=x.rank - 1)
