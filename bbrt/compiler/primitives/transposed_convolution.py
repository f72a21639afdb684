"""Transposed convolution, in the layouts of convolution.py.

Outputs that are a stride apart are of one *phase*, and use the same taps. So this is a plain convolution with a set of
channels for each phase. Where phases have taps in different places, there is one for each run of phases that agree.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.convolution import before_gaps, convolve, convolved
from bbrt.compiler.primitives.packing import PANEL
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
from bbrt.kernels.images.convolution import MAX_AXES


class Run(NamedTuple):
    """Neighbouring phases of one axis, and the places in the plain convolution's window where they have taps."""

    phases: range
    taps: range


def _taps(window: Window) -> int:
    return window.size if window.stride == 1 else -(-window.reach // window.stride)


def _runs(window: Window) -> list[Run]:
    if window.stride == 1:
        return [Run(range(1), range(window.size))]
    places: list[list[int]] = [[] for _ in range(window.stride)]
    for offset in reversed(range(0, window.reach, window.dilation)):
        places[offset % window.stride].append(_taps(window) - 1 - offset // window.stride)
    runs = []
    for taps, group in itertools.groupby(range(window.stride), places.__getitem__):
        phases, step = list(group), taps[1] - taps[0] if len(taps) > 1 else 1
        runs.append(Run(range(phases[0], phases[-1] + 1), range(taps[0], taps[-1] + 1, step) if taps else range(0)))
    return runs


def _by_phase(weights: Value, axis: int, window: Window) -> Value:
    """Splits a window's axis into (taps, reversed; phases), with zeros where a phase has no tap."""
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


def _phase_weights(weights: Value, windows: Sequence[Window], groups: int) -> Value:
    """As [taps..., inputs of a group, groups, phases..., outputs of a group]."""
    rank = len(windows)
    for axis in reversed(range(rank)):
        weights = _by_phase(weights, axis, windows[axis])
    weights = reshape(weights, (*weights.shape[:-1], groups, weights.shape[-1] // groups))
    last = weights.rank - 1
    return transpose(weights, (*range(0, 2 * rank, 2), last, last - 1, *range(1, 2 * rank, 2), last - 2))


def _convolve_phases(x: Value, weights: Value, bias: Value, windows: Sequence[Window], has_gaps: bool = False) -> Value:
    """Gives [batch, (count, phases) for each axis..., groups, outputs of a group]."""
    rank, groups = len(windows), bias.shape[0]
    columns = weights.shape[rank + 1 :]
    bias = reshape(broadcast_to(bias, columns), [dims.product(columns)])
    weights = reshape(weights, (*weights.shape[: rank + 1], bias.size))
    assert isinstance(groups, int)
    if has_gaps:
        y = convolved(x, weights, bias, windows=tuple(windows), groups=groups, has_gaps=True)
    else:
        y = convolve(x, weights, bias, windows, groups)
    pairs = [axis for spatial in range(rank) for axis in (1 + spatial, rank + 2 + spatial)]
    return transpose(reshape(y, (*y.shape[:-1], *columns)), (0, *pairs, rank + 1, 2 * rank + 2))


def _convolve_runs(
    x: Value, weights: Value, bias: Value, windows: list[Window], runs: list[list[Run]], axis: int = 0
) -> Value:
    """The same result, with no product by a missing tap. Axes before `axis` are already cut down to one run."""
    rank = len(windows)
    if axis == rank:
        return _convolve_phases(x, weights, bias, windows)
    window, parts = windows[axis], []
    for phases, taps in runs[axis]:
        own = slice_axis(weights, rank + 2 + axis, phases.start, len(phases))
        if not taps:
            pairs = zip(output_sizes(x.shape[1:-1], windows), own.shape[rank + 2 : -1])
            channels = bias.shape[0], bias.shape[-1]
            parts.append(broadcast_to(reshape(bias, channels), (x.shape[0], *itertools.chain(*pairs), *channels)))
            continue
        before, after = window.before - taps[0], window.after - (window.size - 1 - taps[-1])
        cut = [*windows[:axis], Window(len(taps), 1, window.dilation * taps.step, before, after), *windows[axis + 1 :]]
        own = slice_axis(own, axis, taps.start, len(taps), taps.step)
        parts.append(_convolve_runs(x, own, bias, cut, runs, axis + 1))
    return concatenate(*parts, axis=2 * axis + 2)


def _suits_gaps(weights: Value, windows: Sequence[Window], groups: int) -> bool:
    """Whether all phases fill at most one panel, so that a convolution for each run would waste its vectors."""
    on_tile = weights.constant is not None and weights.element == FLOAT32 and len(windows) <= MAX_AXES
    columns = weights.shape[-2] * dims.product(window.stride for window in windows)
    return on_tile and groups == 1 and dims.is_at_most(columns, PANEL)


def convolve_transposed(x: Value, weights: Value, bias: Value, windows: Sequence[Window], groups: int = 1) -> Value:
    """Weights are [window..., outputs of a group, inputs]. Padding is cut from the result, or added if negative."""
    rank, (group_outputs, inputs) = len(windows), weights.shape[-2:]
    require(groups > 0 and dims.equal(inputs % groups, 0), "{0} channels do not make {1} groups", inputs, groups)
    same_size(bias.size, group_outputs * groups, "the channels of the bias and of the weights")
    plain, crops = [], []
    for length, window in zip(x.shape[1:-1], windows):
        size = (length - 1) * window.stride + window.reach - window.before - window.after
        require(dims.at_most(0, size), "the padding leaves an output size of {0}", size)
        first, start = window.before // window.stride, window.before % window.stride
        inner = Window(_taps(window), 1, window.dilation if window.stride == 1 else 1)
        count = dims.ceiling_divide(start + size, window.stride)
        plain.append(inner._replace(before=inner.reach - 1 - first, after=count + first - length))
        crops.append((start, size))

    bias, runs = reshape(bias, (groups, *[1] * rank, group_outputs)), [_runs(window) for window in windows]
    if any(len(each) > 1 for each in runs) and _suits_gaps(weights, windows, groups):
        phased = _phase_weights(constant(before_gaps(weights)), windows, groups)
        y = _convolve_phases(x, phased, bias, plain, has_gaps=True)
    else:
        y = _convolve_runs(x, _phase_weights(weights, windows, groups), bias, plain, runs)
    lengths = [count * window.stride for count, window in zip(y.shape[1::2], windows)]
    y = reshape(y, (y.shape[0], *lengths, groups * group_outputs))
    for axis, (start, size) in enumerate(crops, 1):
        y = slice_axis(y, axis, start, size)
    return y
