"""Convolution. Inputs are [batch, spatial..., channels], and weights [window..., inputs of a group, outputs]."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import options, primitive
from bbrt.compiler.ir.checks import require, same_element, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.packing import PANEL, panels
from bbrt.compiler.primitives.products import bfloat_operands, dense, finishing_kernel, matmul, suits_bfloats
from bbrt.compiler.primitives.views import (
    broadcast_to,
    concatenate,
    padded_with_zeros,
    reshape,
    slice_axis,
    split,
    transpose,
)
from bbrt.compiler.primitives.windows import Window, output_sizes

KERNEL_AXES = 3
NARROW_GROUP = 2 * PANEL  # outputs; wider groups gain more from Winograd, one by one
WINOGRAD_CHANNELS = 16  # with fewer, transforms cost what they save


def _convolved_type(x: Value, weights: Value, bias: Value, *, windows: Sequence[Window], groups: int) -> Type:
    require(x.rank == weights.rank == len(windows) + 2, "the input {0} and weights {1} differ in rank", x, weights)
    channels = weights.shape[-1]
    require(groups > 0 and dims.equal(channels % groups, 0), "{0} filters do not make {1} groups", channels, groups)
    same_size(x.shape[-1], weights.shape[-2] * groups, "the channels of the input and of the weights")
    same_size(bias.size, channels, "the channels of the bias and of the weights")
    return Type(same_element(x, weights, bias), (x.shape[0], *output_sizes(x.shape[1:-1], windows), channels))


def window_parameters(windows: Sequence[Window]) -> list[Dim]:
    """As kernels/images/windows.pxd reads them."""
    return [number for window in windows for number in window[:4]]


def taps_of(x: Value, windows: Sequence[Window]) -> list[Value]:
    """For each place in the window, in C order, the pixels that it meets."""
    counts = output_sizes(x.shape[1:-1], windows)
    for axis, window in enumerate(windows, 1):
        x = padded_with_zeros(x, axis, window.before, window.after)
    taps = []
    for place in itertools.product(*(range(window.size) for window in windows)):
        tap = x
        for axis, (index, window, count) in enumerate(zip(place, windows, counts), 1):
            tap = slice_axis(tap, axis, index * window.dilation, count, window.stride)
        taps.append(tap)
    return taps


def _is_narrow(weights: Value, window: Window) -> bool:
    few_channels = weights.constant is not None and weights.constant.shape[-1] in range(1, PANEL // 4 + 1)
    deep = dims.is_at_most(4 * PANEL, dims.product(weights.shape[:-1]))
    return few_channels and deep and window.dilation == 1 and window.size > 2 * window.stride


def _several_at_once(x: Value, weights: Value, bias: Value, windows: Sequence[Window]) -> Value:
    """Few output channels leave most of a vector idle, so neighbouring outputs become channels of one wider window."""
    last, axis = windows[-1], len(windows) - 1
    factor: Any = PANEL // weights.shape[-1]
    count = last.positions(x.shape[-2])
    shifts = [(phase * last.stride, (factor - 1 - phase) * last.stride) for phase in range(factor)]
    shifted = concatenate(*(padded_with_zeros(weights, axis, *shift) for shift in shifts), axis=weights.rank - 1)
    extra = (factor - 1) * last.stride
    wider = last._replace(size=last.size + extra, stride=factor * last.stride, after=last.after + extra)
    y = convolved(x, shifted, concatenate(*[bias] * factor, axis=0), windows=(*windows[:-1], wider), groups=1)
    return slice_axis(reshape(y, (*y.shape[:-2], y.shape[-2] * factor, bias.size)), -2, 0, count)


def _in_one_instruction(x: Value, weights: Value, bias: Value, windows: Sequence[Window], groups: int) -> Value | None:
    """For narrow groups. Those that fill only part of a panel are joined, with zeros between them in the weights."""
    inputs, outputs = weights.shape[-2], weights.shape[-1] // groups
    if not options().optimize or weights.constant is None or not isinstance(outputs, int) or outputs > NARROW_GROUP:
        return None
    if outputs and outputs % PANEL == 0:
        result = _convolved_type(x, weights, bias, windows=windows, groups=groups)
        parameters = [*window_parameters(windows), groups]
        return finishing_kernel("convolution.grouped", x, panels(weights), bias, result, parameters)
    if not outputs or PANEL % outputs:
        return None
    together = min(PANEL // outputs, groups)
    joined = groups - groups % together
    if joined < groups:
        parts = [
            split(value, -1, [size * joined, size * (groups - joined)])
            for value, size in ((x, inputs), (weights, outputs), (bias, outputs))
        ]
        counts = joined, groups - joined
        halves = (convolved(*part, windows=tuple(windows), groups=count) for *part, count in zip(*parts, counts))
        return concatenate(*halves, axis=x.rank - 1)
    places = np.arange(groups * outputs) // outputs % together
    wider = np.concatenate([np.where(places == place, weights.constant, 0) for place in range(together)], -2)
    return convolved(x, constant(wider), bias, windows=tuple(windows), groups=groups // together)


@primitive(_convolved_type)
def convolved(x: Value, weights: Value, bias: Value, *, windows: tuple[Window, ...], groups: int) -> Value:
    result = _convolved_type(x, weights, bias, windows=windows, groups=groups)
    group_inputs, channels = weights.shape[-2:]
    on_kernels = x.element == FLOAT32 and len(windows) <= KERNEL_AXES
    if on_kernels and groups > 1 and group_inputs == 1:
        pixels = reshape(x, (*x.shape, 1))
        repeated = reshape(broadcast_to(pixels, (*x.shape, channels // groups)), (*x.shape[:-1], channels))
        return finishing_kernel(
            "depthwise.convolve", repeated, panels(weights), bias, result, window_parameters(windows)
        )
    if on_kernels and groups > 1 and (y := _in_one_instruction(x, weights, bias, windows, groups)):
        return y
    if groups > 1:
        parts = [split(value, -1, [value.shape[-1] // groups] * groups) for value in (x, weights, bias)]
        return concatenate(*(convolved(*part, windows=windows, groups=1) for part in zip(*parts)), axis=x.rank - 1)
    if not on_kernels:
        patches = concatenate(*taps_of(x, windows), axis=x.rank - 1)
        return matmul(patches, reshape(weights, (patches.shape[-1], channels))) + bias
    if suits_bfloats(x) and weights.constant is not None:
        operands = bfloat_operands(x, weights)
        return finishing_kernel("low_precision.convolve_bfloats", *operands, bias, result, window_parameters(windows))
    if options().optimize and _is_narrow(weights, windows[-1]):
        return _several_at_once(x, weights, bias, windows)
    wide = dims.is_at_most(WINOGRAD_CHANNELS, dims.minimum(group_inputs, channels))
    overlapping = any(each.size > 1 == each.stride for each in windows)
    name = "winograd.convolve" if wide and overlapping and options().optimize else "convolution.direct"
    return finishing_kernel(name, x, panels(weights), bias, result, window_parameters(windows))


def convolve(x: Value, weights: Value, bias: Value, windows: Sequence[Window], groups: int = 1) -> Value:
    """In float32 or float64. Padding may be negative."""
    _convolved_type(x, weights, bias, windows=windows, groups=groups)
    pointwise = groups == 1 and all((window.size, window.before, window.after) == (1, 0, 0) for window in windows)
    if pointwise and x.element == FLOAT32 and weights.constant is not None and bias.constant is not None:
        return dense(taps_of(x, windows)[0], reshape(weights, weights.shape[-2:]), bias)
    return convolved(x, weights, bias, windows=tuple(windows), groups=groups)


def _by_phase(weights: Value, axis: int, window: Window) -> Value:
    """Splits a window's axis into (taps, reversed; phases), filling with zeros what dilation leaves out."""
    before, after = weights.shape[:axis], weights.shape[axis + 1 :]
    if window.stride > 1:
        spread = padded_with_zeros(
            reshape(weights, (*before, window.size, 1, *after)), axis + 1, 0, window.dilation - 1
        )
        length = window.size * window.dilation
        weights = padded_with_zeros(
            reshape(spread, (*before, length, *after)), axis, 0, _taps(window) * window.stride - length
        )
    phased = reshape(weights, (*before, _taps(window), window.stride, *after))
    return concatenate(*split(phased, axis, [1] * _taps(window))[::-1], axis=axis)


def _taps(window: Window) -> int:
    return window.size if window.stride == 1 else -(-window.reach // window.stride)


def convolve_transposed(x: Value, weights: Value, bias: Value, windows: Sequence[Window], groups: int = 1) -> Value:
    """Weights are [window..., outputs of a group, inputs]. Padding is cut from the result, or added if negative.

    Outputs that are a stride apart use the same taps, so this is a plain convolution with a set of channels per phase.
    """
    rank, (group_outputs, inputs) = len(windows), weights.shape[-2:]
    require(groups > 0 and dims.equal(inputs % groups, 0), "{0} channels do not make {1} groups", inputs, groups)
    same_size(bias.size, group_outputs * groups, "the channels of the bias and of the weights")
    for axis in reversed(range(rank)):
        weights = _by_phase(weights, axis, windows[axis])
    weights = reshape(weights, (*weights.shape[:-1], groups, inputs // groups))
    last = weights.rank - 1
    weights = transpose(weights, (*range(0, 2 * rank, 2), last, last - 1, *range(1, 2 * rank, 2), last - 2))
    phases = weights.shape[rank + 1 :]
    bias = reshape(broadcast_to(reshape(bias, (groups, *[1] * rank, group_outputs)), phases), [dims.product(phases)])

    plain, crops = [], []
    for length, window in zip(x.shape[1:-1], windows):
        size = (length - 1) * window.stride + window.reach - window.before - window.after
        require(dims.at_most(0, size), "the padding leaves an output size of {0}", size)
        first, start = window.before // window.stride, window.before % window.stride
        inner = Window(_taps(window), 1, window.dilation if window.stride == 1 else 1)
        count = dims.ceiling_divide(start + size, window.stride)
        plain.append(inner._replace(before=inner.reach - 1 - first, after=count + first - length))
        crops.append((start, size))
    y = convolve(x, reshape(weights, (*weights.shape[: rank + 1], bias.size)), bias, plain, groups)
    batch, *counts = y.shape[:-1]
    pairs = [axis for spatial in range(rank) for axis in (1 + spatial, rank + 2 + spatial)]
    y = transpose(reshape(y, (batch, *counts, *phases)), (0, *pairs, rank + 1, 2 * rank + 2))
    y = reshape(y, (batch, *(count * each.stride for count, each in zip(counts, windows)), groups * group_outputs))
    for axis, (start, size) in enumerate(crops, 1):
        y = slice_axis(y, axis, start, size)
    return y
