"""Finds the range of each layer's activations, and from those the factors that smooth them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bbrt.loading.model import Model
from bbrt.quantizing.layers import Kind, Layer
from bbrt.quantizing.samples import Sample

QUIETEST = 1 / 32  # of a typical channel: one that the samples leave quieter may not be so on other inputs


class Range(NamedTuple):
    """By channel. It includes 0."""

    low: np.ndarray
    high: np.ndarray


Ranges = dict[tuple[str, Kind], Range]


def calibrate(probe: Model, layers: Sequence[Layer], samples: Iterable[Sample]) -> Ranges:
    """`probe` has the layers' inputs among its outputs."""
    ranges = {(layer.input, layer.kind): Range(np.zeros(1, np.float32), np.zeros(1, np.float32)) for layer in layers}
    for sample in samples:
        results = probe.run(sample.feed)
        for (name, kind), (low, high) in ranges.items():
            x = np.moveaxis(results[name], -1 if kind is Kind.PRODUCT else 1, 0)
            others, finite = tuple(range(1, x.ndim)), np.isfinite(x)
            x = x if finite.all() else np.where(finite, x, 0)
            ranges[name, kind] = Range(
                np.minimum(low, x.min(others, initial=0)), np.maximum(high, x.max(others, initial=0))
            )
    return ranges


def _floored(sizes: np.ndarray) -> np.ndarray:
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1
    return np.maximum(sizes / typical, QUIETEST)  # type: ignore[no-any-return]


def smoothing_factors(layers: Sequence[Layer], ranges: Ranges) -> dict[Layer, np.ndarray]:
    """What each product multiplies its input's channels by, and divides its weights by, so that they share outliers.

    Products of one input get the same factors, and so quantise it once. Shared weights are left as they are.
    """
    families: dict[str, list[Layer]] = {}
    for layer in layers:
        if layer.kind is Kind.PRODUCT and not layer.is_shared:
            families.setdefault(layer.input, []).append(layer)
    factors: dict[Layer, np.ndarray] = {}
    for name, family in families.items():
        low, high = ranges[name, Kind.PRODUCT]
        weights = np.max([np.abs(layer.weights).max(1) for layer in family], 0)
        ratios = _floored(weights) / _floored(np.maximum(-low, high))
        factors |= dict.fromkeys(family, np.sqrt(ratios).astype(np.float32))
    return factors
