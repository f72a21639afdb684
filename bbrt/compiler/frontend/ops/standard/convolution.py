"""Conv and ConvTranspose."""

from __future__ import annotations

from collections.abc import Sequence

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import fixed_size, require, same_shape
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.convolution import convolve
from bbrt.compiler.primitives.elementwise import cast, widened
from bbrt.compiler.primitives.transposed_convolution import convolve_transposed
from bbrt.compiler.primitives.views import channels_first, channels_last, full, reshape, transpose
from bbrt.compiler.primitives.windows import windows_of


def window_first(weights: Value) -> Value:
    """From ONNX's order of a filter's axes to the one that `convolve` takes."""
    return transpose(weights, (*range(2, weights.rank), 1, 0))


def window_shape(x: Value, weights: Value, kernel_shape: Sequence[int] | None) -> Sequence[Dim]:
    require(x.rank == weights.rank >= 3, "expected an input and weights of one rank, found {0} and {1}", x, weights)
    window = kernel_shape or [fixed_size(size, "the size of the weights' window") for size in weights.shape[2:]]
    return same_shape(weights.shape[2:], window, "the weights' window and kernel_shape")


def _operands(x: Value, weights: Value, bias: Value | None, channels: Dim) -> tuple[Value, Value, Value]:
    bias = reshape(bias, [bias.size]) if bias else full([channels], 0, x.element)
    return widened(channels_last(x)), widened(window_first(weights)), widened(bias)


@operator
def Conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    shape = window_shape(x, weights, kernel_shape)
    windows = windows_of(x.shape[2:], shape, strides, dilations, pads, auto_pad)
    return cast(channels_first(convolve(*_operands(x, weights, bias, weights.shape[0]), windows, group)), x.element)


@operator
def ConvTranspose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    shape, rank = window_shape(x, weights, kernel_shape), x.rank - 2
    windows = list(windows_of(x.shape[2:], shape, strides, dilations, pads, auto_pad))
    require(group > 0, "group must be positive, but is {0}", group)
    extras = output_padding or [0] * rank
    require(len(extras) == rank and min(extras) >= 0, "output_padding must be {0} sizes, not {1}", rank, extras)
    require(not output_shape or len(output_shape) in (rank, x.rank), "output_shape must have {0} sizes", rank)
    for axis, (length, window, extra) in enumerate(zip(x.shape[2:], windows, extras)):
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - rank] if output_shape else length * window.stride
            total = (length - 1) * window.stride + window.reach + extra - wanted
            before = dims.maximum(total + (auto_pad != "SAME_UPPER"), 0) // 2
            window = window._replace(before=before, after=total - before)
        windows[axis] = window._replace(after=window.after - extra)
    y = convolve_transposed(*_operands(x, weights, bias, weights.shape[1] * group), windows, group)
    return cast(channels_first(y), x.element)
