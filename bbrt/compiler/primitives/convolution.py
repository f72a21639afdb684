"""Convolution. Inputs are [batch, spatial..., channels], and weights [window..., inputs of a group, outputs].

Some convolutions are rearranged into wider ones, whose weights then have *gaps*: zeros that stand for no product,
so that a NaN or an infinity does not pass through them. kernels/products/gapped_tile.pyx tells them by their sign.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import Lazy, evaluated, options, primitive
from bbrt.compiler.ir.checks import require, same_element, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.lazy_weights import halves_of
from bbrt.compiler.primitives.packing import PANEL, panels
from bbrt.compiler.primitives.products import bfloat_operands, dense, matmul, product_kernel, suits_bfloats
from bbrt.compiler.primitives.views import (
    broadcast_to,
    concatenate,
    full,
    padded_with_zeros,
    reshape,
    slice_axis,
    split,
    transpose,
)
from bbrt.compiler.primitives.windows import Window, output_sizes
from bbrt.kernels.images.convolution import MAX_AXES

SMALL_GROUP = 2 * PANEL  # outputs; wider groups gain more from Winograd, one by one
WINOGRAD_CHANNELS = 16  # with fewer, transforms cost what they save
WINOGRAD_VOLUME_CHANNELS = 8  # the planes of a window share the transform of the outputs
MAX_SUMMED_TAPS = 27  # each is a view and a step of a chain
MOVE_COST = 3  # transposing and adding one product takes as long as this many multiply-adds of a panel
WINOGRAD_LEAST_WEIGHT = 1e-33  # smaller ones lose digits as denormals when they are transformed


def _convolved_type(
    x: Value, weights: Value, bias: Value, *, windows: Sequence[Window], groups: int, has_gaps: bool = False
) -> Type:
    require(x.rank == weights.rank == len(windows) + 2, "the input {0} and weights {1} differ in rank", x, weights)
    channels = weights.shape[-1]
    require(groups > 0 and dims.equal(channels % groups, 0), "{0} filters do not make {1} groups", channels, groups)
    same_size(x.shape[-1], weights.shape[-2] * groups, "the channels of the input and of the weights")
    same_size(bias.size, channels, "the channels of the bias and of the weights")
    return Type(same_element(x, weights, bias), (x.shape[0], *output_sizes(x.shape[1:-1], windows), channels))


def taps_of(x: Value, windows: Sequence[Window]) -> list[Value]:
    """For each place in the window, in C order, the pixels that it meets."""
    counts = output_sizes(x.shape[1 : 1 + len(windows)], windows)
    for axis, window in enumerate(windows, 1):
        x = padded_with_zeros(x, axis, window.before, window.after)
    taps = []
    for place in itertools.product(*(range(window.size) for window in windows)):
        tap = x
        for axis, (index, window, count) in enumerate(zip(place, windows, counts), 1):
            tap = slice_axis(tap, axis, index * window.dilation, count, window.stride)
        taps.append(tap)
    return taps


def before_gaps(weights: Value) -> np.ndarray:
    """Constant weights with each zero as -0, which sets them apart from the gaps that will join them."""
    assert weights.constant is not None
    return np.where(weights.constant == 0, np.float32(-0.0), weights.constant)


def _needs_direct_sums(weights: np.ndarray) -> bool:
    """Whether weights count or select, or hide some inputs from some filters, as masked and causal ones do.

    The first give exact results. With the second, a filter can be spoilt alone, which Winograd's check could miss.
    """
    sample = weights[..., 0, :]
    if sample.all() and (sample % 1).any() and np.abs(sample).max() > WINOGRAD_LEAST_WEIGHT:
        return False  # as for most trained weights, with no need to read them all
    if (weights == np.rint(weights)).all() or np.abs(weights).max() <= WINOGRAD_LEAST_WEIGHT:
        return True
    used = (weights != 0).reshape(-1, *weights.shape[-2:])
    sees_tap, sees_channel = used.any(axis=1), used.any(axis=0)
    channels, filters = sees_channel.any(axis=1), sees_channel.any(axis=0)  # pruning may remove whole ones
    return not sees_tap[:, filters].all() or sees_channel[channels][:, filters].mean() <= 0.5


def _suits_winograd(weights: Value, windows: Sequence[Window]) -> bool:
    has_cubes = [(each.size, each.stride) for each in windows] == [(3, 1)] * 3
    wide = dims.is_at_most(
        WINOGRAD_VOLUME_CHANNELS if has_cubes else WINOGRAD_CHANNELS, dims.minimum(*weights.shape[-2:])
    )
    overlapping = any(each.size > 1 == each.stride for each in windows)
    return wide and overlapping and (weights.constant is None or not _needs_direct_sums(weights.constant))


def _has_few_outputs(weights: Value, windows: Sequence[Window]) -> bool:
    last = windows[-1]
    if weights.constant is None or last.dilation != 1 or last.size <= 2 * last.stride:
        return False
    outputs = weights.constant.shape[-1]
    if len(windows) == 3:  # a window has so many rows that finding half as many of them is a gain in itself
        return 0 < outputs <= PANEL // 2
    return 0 < outputs <= PANEL // 4 and weights.constant.size >= 4 * PANEL * outputs


def _suits_summed_taps(weights: Value, windows: Sequence[Window]) -> bool:
    """Whether they beat `_several_at_once`, with no more products to store than there are inputs."""
    if weights.constant is None or any(window.stride != 1 for window in windows):
        return False
    *sizes, inputs, outputs = weights.constant.shape
    taps, factor = math.prod(sizes), PANEL // outputs
    saved = math.prod(sizes[:-1]) * (sizes[-1] + factor - 1) / factor - math.ceil(taps * outputs / PANEL)
    is_small = taps <= MAX_SUMMED_TAPS and taps * outputs <= inputs
    return is_small and len(windows) > 1 and inputs * saved > MOVE_COST * taps * outputs


def _summed_taps(x: Value, weights: Value, bias: Value, windows: Sequence[Window]) -> Value:
    """One dense product gives each pixel's share in every window that holds it. Those are added up as planes."""
    count, (*sizes, inputs, outputs) = len(windows), weights.shape
    taps, batch = dims.product(sizes), x.shape[0]
    matrix = reshape(transpose(weights, (count, *range(count), count + 1)), (inputs, taps * outputs))
    shares = dense(x, matrix, full([taps * outputs], 0, FLOAT32))
    planes = reshape(transpose(shares, (0, count + 1, *range(1, count + 1))), (batch * taps * outputs, *x.shape[1:-1]))
    total = reshape(bias, (1, 1, outputs, *[1] * count))
    for tap, shifted in enumerate(taps_of(planes, windows)):
        total = total + slice_axis(reshape(shifted, (batch, taps, outputs, *shifted.shape[1:])), 1, tap, 1)
    return transpose(reshape(total, (batch, *total.shape[2:])), (0, *range(2, count + 2), 1))


def _several_at_once(x: Value, weights: Value, bias: Value, windows: Sequence[Window]) -> Value:
    """Few output channels leave most of a vector idle, so neighbouring outputs become channels of one wider window."""
    last, axis = windows[-1], len(windows) - 1
    factor: Any = PANEL // weights.shape[-1]
    count = last.positions(x.shape[-2])
    shifts = [(phase * last.stride, (factor - 1 - phase) * last.stride) for phase in range(factor)]
    shifted = concatenate(*(padded_with_zeros(weights, axis, *shift) for shift in shifts), axis=weights.rank - 1)
    extra = (factor - 1) * last.stride
    wider = last._replace(size=last.size + extra, stride=factor * last.stride, after=last.after + extra)
    biases = concatenate(*[bias] * factor, axis=0)
    y = convolved(x, shifted, biases, windows=(*windows[:-1], wider), groups=1, has_gaps=True)
    return slice_axis(reshape(y, (*y.shape[:-2], y.shape[-2] * factor, bias.size)), -2, 0, count)


def _in_one_instruction(
    x: Value, weights: Value, bias: Value, windows: Sequence[Window], groups: int, has_gaps: bool
) -> Value | None:
    """For small groups. Those that fill only part of a panel are joined, with gaps between them in the weights."""
    inputs, outputs = weights.shape[-2], weights.shape[-1] // groups
    if not options().optimize or weights.constant is None or not isinstance(outputs, int) or outputs > SMALL_GROUP:
        return None
    if outputs and outputs % PANEL == 0:
        result = _convolved_type(x, weights, bias, windows=windows, groups=groups)
        name = "convolution.grouped_with_gaps" if has_gaps else "convolution.grouped"
        return product_kernel(name, result, x, panels(weights), bias, windows=windows, groups=groups)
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
    own = before_gaps(weights)
    wider = np.concatenate([np.where(places == place, own, 0) for place in range(together)], -2)
    return convolved(x, constant(wider), bias, windows=tuple(windows), groups=groups // together, has_gaps=True)


@primitive(_convolved_type, lazy=Lazy.READS)
def convolved(
    x: Value, weights: Value, bias: Value, *, windows: tuple[Window, ...], groups: int, has_gaps: bool = False
) -> Value:
    """Weights with gaps must be float32 constants for the tile: one group, or groups of whole panels."""
    result = _convolved_type(x, weights, bias, windows=windows, groups=groups)
    group_inputs, channels = weights.shape[-2:]
    on_kernels = x.element == FLOAT32 and len(windows) <= MAX_AXES
    if on_kernels and groups > 1 and group_inputs == 1:
        pixels = reshape(x, (*x.shape, 1))
        repeated = reshape(broadcast_to(pixels, (*x.shape, channels // groups)), (*x.shape[:-1], channels))
        return product_kernel("depthwise.convolve", result, repeated, panels(weights), bias, windows=windows)
    if on_kernels and groups > 1 and (y := _in_one_instruction(x, weights, bias, windows, groups, has_gaps)):
        return y
    if groups > 1:
        parts = [split(value, -1, [value.shape[-1] // groups] * groups) for value in (x, weights, bias)]
        return concatenate(*(convolved(*part, windows=windows, groups=1) for part in zip(*parts)), axis=x.rank - 1)
    if not on_kernels:
        patches = concatenate(*taps_of(x, windows), axis=x.rank - 1)
        return matmul(patches, reshape(weights, (patches.shape[-1], channels))) + bias
    if suits_bfloats(x) and weights.constant is not None and not has_gaps:
        operands = bfloat_operands(x, weights)
        return product_kernel("low_precision.convolve_bfloats", result, *operands, bias, windows=windows)
    if options().optimize and not has_gaps and _suits_winograd(weights, windows):
        return product_kernel("winograd.convolve", result, x, panels(weights), bias, windows=windows)
    if options().optimize and _has_few_outputs(weights, windows):
        if not has_gaps and _suits_summed_taps(weights, windows):
            return _summed_taps(x, weights, bias, windows)
        return _several_at_once(x, weights if has_gaps else constant(before_gaps(weights)), bias, windows)
    name = "convolution.direct_with_gaps" if has_gaps else "convolution.direct"
    return product_kernel(name, result, x, panels(weights), bias, windows=windows)


def convolve(x: Value, weights: Value, bias: Value, windows: Sequence[Window], groups: int = 1) -> Value:
    """In float32 or float64. Padding may be negative."""
    _convolved_type(x, weights, bias, windows=windows, groups=groups)
    if halves_of(weights):  # each weight serves many pixels, so decoding it costs more than its smaller size saves
        weights = evaluated(weights)
    pointwise = groups == 1 and all((window.size, window.before, window.after) == (1, 0, 0) for window in windows)
    if pointwise and x.element == FLOAT32 and weights.is_fixed and bias.constant is not None:
        return dense(taps_of(x, windows)[0], reshape(weights, weights.shape[-2:]), bias)
    return convolved(x, weights, bias, windows=tuple(windows), groups=groups)
