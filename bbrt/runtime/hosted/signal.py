"""Fourier transforms and filter banks. A signal's last axis holds its real part, or its real and imaginary parts."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bbrt.errors import RunError

__all__ = ["fourier_transform", "mel_weights", "short_time_transform"]


def fourier_transform(
    x: np.ndarray, length: np.ndarray, axis: np.ndarray, *, inverse: int, onesided: int
) -> tuple[np.ndarray]:
    signal = x if x.shape[-1] == 1 else np.ascontiguousarray(x).view(np.result_type(x, np.complex64))
    if inverse and onesided:
        return (np.fft.irfft(signal, length.item(), axis.item()),)
    if onesided and x.shape[-1] == 1:
        spectrum = np.fft.rfft(signal, length.item(), axis.item())
    else:
        spectrum = (np.fft.ifft if inverse else np.fft.fft)(signal, length.item(), axis.item())
        if onesided:
            spectrum = spectrum.take(np.arange(length.item() // 2 + 1), axis.item())
    return (np.ascontiguousarray(spectrum).view(x.dtype),)


def short_time_transform(
    x: np.ndarray, step: np.ndarray, length: np.ndarray, window: np.ndarray | None = None, *, onesided: int
) -> tuple[np.ndarray]:
    frames = sliding_window_view(x, length.item(), axis=1)[:, :: step.item()].swapaxes(2, 3)
    if window is not None:
        frames = frames * window[:, None]
    return fourier_transform(frames, length, np.array(2), inverse=False, onesided=onesided)


def mel_weights(
    bands: np.ndarray, length: np.ndarray, sample_rate: np.ndarray, lowest: np.ndarray, highest: np.ndarray
) -> tuple[np.ndarray]:
    """Triangular filters, [frequency bin, band], whose corners lie on whole bins."""
    bins = np.arange(length.item() // 2 + 1)[:, None]
    if not 0 <= lowest.item() <= highest.item() < np.inf or sample_rate.item() <= 0:
        raise RunError(f"the band from {lowest.item()} to {highest.item()} Hz at {sample_rate.item()} Hz is not valid")
    mels = np.linspace(np.log1p(lowest.item() / 700), np.log1p(highest.item() / 700), bands.item() + 2, endpoint=False)
    corners = (length.item() + 1) * 700 * np.expm1(mels) // sample_rate.item()
    if corners[-1] > len(bins):
        raise RunError(f"upper_edge_hertz, {highest.item()}, is over half of the sample rate, {sample_rate.item()}")
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    rising, falling = (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    return (np.where(bins == peak, 1, np.maximum(np.where(bins < peak, rising, falling), 0)),)
