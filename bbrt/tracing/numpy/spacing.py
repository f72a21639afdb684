"""Evenly spaced numbers. Each step rounds as NumPy's does, so that the same points are hit."""

from __future__ import annotations

from typing import Any

import numpy as np

from bbrt.tracing.errors import TraceError
from bbrt.tracing.numpy.elementwise import promoted
from bbrt.tracing.numpy.shapes import moveaxis
from bbrt.tracing.recording import traced
from bbrt.tracing.values import Traced, implements


def _counts(num: int, rank: int) -> np.ndarray:
    """From 0 to `num` along a new first axis."""
    if (num := num.__index__()) < 0:
        raise TraceError(f"the number of samples must not be negative; found {num}")
    return np.arange(num).reshape(-1, *[1] * rank)


def _product(a: Any, b: Any) -> Any:
    """Rounded before it is added to, which a float32 product and sum that fuse would not be."""
    return (traced(a, np.float64) * traced(b, np.float64)).astype(b.dtype)


@implements(np.linspace)
def linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    start, stop = promoted(start, stop, 1.0)[:2]
    counts, gaps = _counts(num, max(start.ndim, stop.ndim)), int(num) - 1 if endpoint else int(num)
    distance, places = stop - start, counts.astype(start.dtype)
    step = distance / max(gaps, 1)
    offsets = np.where((step == 0).any(), _product(places / max(gaps, 1), distance), _product(places, step))
    points = offsets + start
    if endpoint and gaps > 0:
        points = np.where(counts == gaps, stop, points)
    if dtype is not None and np.issubdtype(dtype, np.integer):
        points = np.floor(points)
    points = traced(moveaxis(points, 0, axis), dtype)
    return (points, step if gaps > 0 else np.nan) if retstep else points


@implements(np.logspace)
def logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: int = 0
) -> Traced:
    exponents = linspace(start, stop, num, endpoint)
    if np.ndim(base) >= exponents.ndim:  # the samples' axis must stay first
        exponents = np.expand_dims(exponents, tuple(range(1, np.ndim(base) - exponents.ndim + 2)))
    return traced(moveaxis(np.power(base, exponents), 0, axis), dtype)


@implements(np.geomspace)
def geomspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0) -> Traced:
    working = np.result_type(traced(start).dtype, traced(stop).dtype, 1.0, np.dtype(dtype))
    start, stop = traced(start, working), traced(stop, working)
    sign, counts = np.sign(start), _counts(num, max(start.ndim, stop.ndim))
    points = sign * logspace(np.log10(sign * start), np.log10(sign * stop), num, endpoint)
    if endpoint:
        points = np.where(counts == int(num) - 1, stop, points)
    return traced(moveaxis(np.where(counts == 0, start, points), 0, axis), dtype)
