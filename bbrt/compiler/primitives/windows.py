"""The geometry of sliding windows, which convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require
from bbrt.compiler.ir.dims import Dim


class Window(NamedTuple):
    """One spatial axis."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: Dim = 0  # padding
    after: Dim = 0

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, length: Dim) -> Dim:
        """How many windows fit an axis of this length."""
        return (length + self.before + self.after - self.reach) // self.stride + 1

    def pooled_positions(self, length: Dim, ceil_mode: bool) -> Dim:
        """How many a pool has, whose last window may run past the padding."""
        slack = length + self.before + self.after - self.reach
        rounded_up = dims.ceiling_divide(slack, self.stride) + 1
        if ceil_mode:  # but the last window must start inside the input or the padding before it
            return dims.minimum(rounded_up, dims.ceiling_divide(length + self.before, self.stride))
        # ONNX Runtime rounds towards zero, which keeps a first window that is too long by less than a stride. It takes
        # no empty axis, so a window that fits one element keeps the formula that it shares with convolutions.
        if self.stride == 1 or dims.is_at_most(length - 1, slack):
            return self.positions(length)
        return dims.maximum(self.positions(length), dims.minimum(rounded_up, length, 1))


def _checked(counts: list[Dim], lengths: Sequence[Dim], windows: Sequence[Window]) -> list[Dim]:
    for length, window, count in zip(lengths, windows, counts):
        require(dims.at_most(0, count), "a window of {0} does not fit an axis of {1}", window.reach, length)
    return counts


def output_sizes(lengths: Sequence[Dim], windows: Sequence[Window]) -> list[Dim]:
    return _checked([window.positions(length) for length, window in zip(lengths, windows)], lengths, windows)


def pooled_sizes(lengths: Sequence[Dim], windows: Sequence[Window], ceil_mode: bool) -> list[Dim]:
    counts = [window.pooled_positions(length, ceil_mode) for length, window in zip(lengths, windows)]
    return _checked(counts, lengths, windows)


def windows_of(
    lengths: Sequence[Dim],
    kernel_shape: Sequence[Dim],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
) -> tuple[Window, ...]:
    """From ONNX's attributes, for an input with these spatial lengths."""
    rank = len(lengths)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    fits = len(kernel_shape) == len(strides) == len(dilations) == rank > 0 and len(pads) == 2 * rank
    require(fits, "kernel_shape, strides, dilations and pads must suit {0} spatial axes", rank)
    positive = all(
        isinstance(size, int) and 0 < size <= dims.MAX_AXIS for size in (*kernel_shape, *strides, *dilations)
    )
    require(positive, "kernel_shape, strides and dilations must be fixed and positive")
    require(min(pads) >= 0, "pads must not be negative, but are {0}", pads)
    require(auto_pad in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"), "auto_pad cannot be {0}", auto_pad)
    windows = []
    for length, *numbers in zip(lengths, kernel_shape, strides, dilations, pads[:rank], pads[rank:]):
        window = Window(*numbers)  # type: ignore[arg-type]
        if auto_pad == "VALID":
            window = window._replace(before=0, after=0)
        elif auto_pad.startswith("SAME"):
            needed = (dims.ceiling_divide(length, window.stride) - 1) * window.stride + window.reach - length
            total = dims.maximum(needed, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            window = window._replace(before=before, after=total - before)
        windows.append(window)
    return tuple(windows)
