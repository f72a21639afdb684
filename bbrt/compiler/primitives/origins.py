"""Remembers what float32 constants were widened from.

Narrow constants are widened at once, so that any operator can use them. Patterns then go back to the narrow form where
a kernel can read it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bbrt.compiler.ir.building import builder
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.graph import Value


class Origin(NamedTuple):
    """On each axis, a scale and a zero point serve `blocks` integers. The three arrays have one rank."""

    integers: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    blocks: tuple[int, ...]


def remember(wide: np.ndarray, source: Origin | np.ndarray) -> None:
    """`source` is quantised, or is float16."""
    builder().compilation.memory["origin", wide.ctypes.data] = wide, source


def _recall(value: Value) -> tuple[Origin | np.ndarray | None, list[int | None]]:
    """Sees through transposes and new axes of size 1: also gives the source's axis for each of the value's."""
    view = value.constant
    entry = builder().compilation.memory.get(("origin", view.ctypes.data)) if view is not None else None
    if view is None or entry is None or view.size != entry[0].size or view.dtype != entry[0].dtype:
        return None, []
    whole, source = entry
    unmatched = {key: axis for axis, key in enumerate(zip(whole.shape, whole.strides)) if key[0] != 1}
    axes = [unmatched.pop(key, None) for key in zip(view.shape, view.strides)]
    return None if unmatched else source, axes


def _arranged(array: np.ndarray, axes: list[int | None]) -> np.ndarray:
    order = [axis for axis in axes if axis is not None]
    shape = [1 if axis is None else array.shape[axis] for axis in axes]
    return np.moveaxis(array, order, range(len(order))).reshape(shape)


def origin_of(value: Value) -> Origin | None:
    source, axes = _recall(value)
    if not isinstance(source, Origin):
        return None
    integers, scales, zeros = (_arranged(array, axes) for array in source[:3])
    return Origin(integers, scales, zeros, tuple(1 if axis is None else source.blocks[axis] for axis in axes))


def halves_of(value: Value) -> Value | None:
    source, axes = _recall(value)
    return constant(_arranged(source, axes)) if isinstance(source, np.ndarray) else None
