"""Operators on sequences and optionals. An optional is its content or None. No function changes what it is given."""

from __future__ import annotations

from typing import Any

import numpy as np

from bbrt.errors import RunError
from bbrt.runtime.containers import Items

__all__ = ["at", "erase", "insert", "is_present", "join", "length", "listed", "optional", "present", "shape", "split"]


def optional(content: Any = None) -> tuple[Any]:
    return (content,)


def is_present(content: Any) -> tuple[bool]:
    return (content is not None,)


def present(content: Any) -> tuple[Any]:
    if content is None:
        raise RunError("the optional is empty")
    return (content,)


def shape(tensor: np.ndarray) -> tuple[np.ndarray]:
    return (np.array(present(tensor)[0].shape, np.int64),)


def listed(*items: Any) -> tuple[Items]:
    return (Items(list(items)),)


def length(items: Items) -> tuple[int]:
    return (len(items),)


def _checked(position: np.ndarray, count: int, last: int) -> int:
    if not -count <= position.item() <= last:
        raise RunError(f"position {position.item()} is out of range for a sequence of {count}")
    return position.item() + (count if position.item() < 0 else 0)


def at(items: Items, position: np.ndarray) -> tuple[Any]:
    return (items[_checked(position, len(items), len(items) - 1)],)


def insert(items: Items, item: Any, position: np.ndarray | None = None) -> tuple[Items]:
    return (items.inserted(len(items) if position is None else _checked(position, len(items), len(items)), item),)


def erase(items: Items, position: np.ndarray) -> tuple[Items]:
    return (items.erased(_checked(position, len(items), len(items) - 1)),)


def join(items: Items, *, axis: int, new_axis: bool) -> tuple[np.ndarray]:
    if not len(items):
        raise RunError("the sequence is empty")
    if new_axis:
        return (np.stack(list(items), axis),)
    filled = [item for item in items if item.size]  # as in ONNX Runtime, an empty item may have any other sizes
    return (np.concatenate(filled or list(items), axis),)


def split(tensor: np.ndarray, sizes: np.ndarray, *, axis: int, squeeze: bool) -> tuple[Items]:
    total = tensor.shape[axis]
    if sizes.ndim == 0 and sizes > 0:
        starts = list(range(0, total, sizes.item()))
    elif sizes.ndim == 1 and sizes.min(initial=0) >= 0 and sum(sizes.tolist()) == total:
        starts = (np.cumsum(sizes) - sizes).tolist()
    else:
        raise RunError(f"an axis of size {total} cannot be split by {sizes.tolist()}")
    parts = np.split(tensor, starts[1:], axis) if starts else []
    return (Items([part.squeeze(axis) for part in parts] if squeeze else parts),)
