"""Fourier transforms and mel filters, mostly through NumPy. The windows are built from their schemas' bodies."""

from __future__ import annotations

from typing import Any

import numpy as np

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT32, FLOAT64
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.convolution import convolve
from bbrt.compiler.primitives.elementwise import cast, widened
from bbrt.compiler.primitives.kernels import host
from bbrt.compiler.primitives.sizes import checked_size, size_of
from bbrt.compiler.primitives.views import full, reshape
from bbrt.compiler.primitives.windows import Window

SHORT_FRAME = 64  # its transform is a small matrix, which grows with the square of the length


def _check_signal(x: Value) -> None:
    require(x.rank >= 2, "expected a signal of rank 2 or more, found {0}", x)
    parts = x.shape[-1]
    require(dims.either(dims.equal(parts, 1), dims.equal(parts, 2)), "the last size must be 1 or 2, found {0}", parts)


def _positive(size: Dim, name: str) -> Dim:
    require(dims.less(0, size), name + " must be positive, found {0}", size)
    return dims.maximum(size, 1)


@operator
def DFT(
    x: Value, dft_length: Value | None = None, axis: Value | None = None, *, inverse: int = 0, onesided: int = 0
) -> Value:
    _check_signal(x)
    if onesided:
        same_size(x.shape[-1], 2 if inverse else 1, "the last size and what a one-sided transform needs")
    given = size_of(axis) if axis else -2
    position = given + dims.select(dims.less(given, 0), x.rank, 0)
    is_valid = dims.both(dims.at_most(0, position), dims.less(position, x.rank - 1))
    require(is_valid, "axis {0} is not a signal axis of {1}", given, x)
    is_axis = [dims.equal(position, index) for index in range(x.rank - 1)]
    size = sum(dims.select(chosen, each, 0) for chosen, each in zip(is_axis, x.shape))
    to_real = inverse and onesided
    length = _positive(size_of(dft_length) if dft_length else 2 * (size - 1) if to_real else size, "the length")
    count = length // 2 + 1 if onesided and not inverse else length
    shape = [*(dims.select(chosen, count, each) for chosen, each in zip(is_axis, x.shape)), 1 if to_real else 2]
    signal = widened(x)
    inputs = [signal, tensor_of(length), tensor_of(position)]
    result = Type(signal.element, shape)
    return cast(host("signal.fourier_transform", inputs, result, inverse=inverse, onesided=onesided), x.element)


def _short_transforms(x: Value, window: Value | None, length: int, step: int, bins: int) -> Value:
    """A real signal's spectra, as its convolution with each bin's cosine and sine."""
    angles = -2 * np.pi / length * (np.outer(np.arange(length), np.arange(bins)) % length)
    waves = constant(np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(length, 1, 2 * bins))
    filters = waves * reshape(window, (length, 1, 1)) if window else waves
    return convolve(x, filters, full((2 * bins,), 0, FLOAT64), [Window(length, step)])


@operator
def STFT(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    if signal.rank == 2:  # as PyTorch exports a real signal
        signal = reshape(signal, [*signal.shape, 1])
    require(signal.rank == 3, "expected a signal of rank 3, found {0}", signal)
    _check_signal(signal)
    length = size_of(frame_length) if frame_length else window.size if window else signal.shape[1]
    if window:
        require(window.rank == 1, "the window must be a vector, found {0}", window)
        length = same_size(window.size, length, "the window's length and frame_length")
    step, length = _positive(size_of(frame_step), "frame_step"), _positive(length, "the frame's length")
    message = "a frame of {0} does not fit a signal of {1}"
    require(dims.at_most(length, signal.shape[1]), message, length, signal.shape[1])
    frames = dims.maximum(signal.shape[1] - length, 0) // step + 1
    # In float32 a faint bin can cancel to exactly zero, and vocoders take its phase as atan(imaginary / real).
    x, window = cast(signal, FLOAT64), window and cast(window, FLOAT64)
    bins: Any = length // 2 + 1 if onesided else length
    result = Type(FLOAT64, [x.shape[0], frames, bins, 2])
    if x.shape[2] == 1 and isinstance(step, int) and isinstance(length, int) and length <= SHORT_FRAME:
        return cast(reshape(_short_transforms(x, window, length, step, bins), result.shape), signal.element)
    inputs = [x, tensor_of(step), tensor_of(length), *([window] if window else [])]
    return cast(host("signal.short_time_transform", inputs, result, onesided=onesided), signal.element)


@operator
def MelWeightMatrix(
    num_mel_bins: Value,
    dft_length: Value,
    sample_rate: Value,
    lower_edge_hertz: Value,
    upper_edge_hertz: Value,
    *,
    output_datatype: int = FLOAT32,
) -> Value:
    shape = [checked_size(size_of(dft_length), "dft_length") // 2 + 1, checked_size(size_of(num_mel_bins))]
    inputs = [num_mel_bins, dft_length, sample_rate, widened(lower_edge_hertz), widened(upper_edge_hertz)]
    return cast(host("signal.mel_weights", inputs, Type(FLOAT64, shape)), output_datatype)
