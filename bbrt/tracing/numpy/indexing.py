"""Indexing, and the functions that pick elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from bbrt.tracing.errors import TraceError
from bbrt.tracing.numpy.shapes import (
    arange,
    axis_of,
    broadcast_arrays,
    broadcast_to,
    expand_dims,
    flip,
    moveaxis,
    ravel,
    reshape,
    size,
    stack,
)
from bbrt.tracing.recording import integers, operate, traced
from bbrt.tracing.values import Traced, implements

END = 2**63 - 1


def _indices(index: Any, length: Any) -> Traced:
    indices = traced(index)
    if indices.dtype.kind not in "iu" and indices.value.size != 0:
        raise TraceError(f"an index is an integer, a slice, None, ..., or an array of integers or bools; not {index!r}")
    known = indices.value.constant
    if known is not None and isinstance(length, int) and ((known < -length) | (known >= length)).any():
        raise TraceError(f"the index {index} is out of range for an axis of size {length}")
    return indices if indices.dtype in (np.int32, np.int64) else traced(indices, np.int64)


def _slice(x: Traced, axis: int, part: slice) -> Traced:
    start, stop, step = part.start, part.stop, 1 if part.step is None else part.step
    if not isinstance(step, Traced) and step < 0:  # ONNX clamps a backward slice's start otherwise than Python
        x, step = flip(x, axis), -step
        start, stop = (None if end is None else -1 - end for end in (start, stop))
    elif isinstance(step, Traced) and not step.weak:
        raise TraceError("a slice's step cannot be traced; index with np.arange(start, stop, step, like=x)")
    if start is None and stop is None and not isinstance(step, Traced) and step == 1:
        return x
    bounds = (0 if start is None else start, END if stop is None else stop, axis, step)
    return operate("Slice", x, *map(integers, bounds))


def _is_basic(entry: Any) -> bool:
    return entry is None or entry is Ellipsis or isinstance(entry, slice)


def _is_mask(entry: Any) -> bool:
    return not _is_basic(entry) and entry.dtype == np.bool_


def _axes_used(entry: Any) -> int:
    return 0 if entry is None or entry is Ellipsis else entry.ndim if _is_mask(entry) else 1


def _spelled_out(x: Traced, index: Any) -> tuple[list[Any], bool]:
    """An entry for each axis or new axis, with masks as coordinates; and whether the arrays among them are adjacent."""
    given = [each if _is_basic(each) else traced(each) for each in (index if isinstance(index, tuple) else (index,))]
    left = x.ndim - sum(map(_axes_used, given))
    if left < 0 or sum(each is Ellipsis for each in given) > 1:
        raise TraceError(f"{x!r} has too few axes for the index {index!r}")
    entries: list[Any] = []
    for entry in given:
        axis = sum(each is not None for each in entries)
        if _is_mask(entry):
            sizes = zip(entry.value.shape, x.value.shape[axis:])
            if not entry.ndim or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes):
                raise TraceError(f"the mask {entry!r} does not match {x!r} from axis {axis} on")
            entries += nonzero(entry)
        else:
            entries += [slice(None)] * left if entry is Ellipsis else [entry]
    places = [place for place, entry in enumerate(given) if not _is_basic(entry)]
    return entries, not places or places[-1] - places[0] == len(places) - 1


@implements("getitem")
def getitem(x: Traced, index: Any) -> Traced:
    entries, adjacent = _spelled_out(x, index)
    x = expand_dims(x, [axis for axis, entry in enumerate(entries) if entry is None])
    arrays = {}
    for axis, entry in enumerate(entries):
        if isinstance(entry, slice):
            x = _slice(x, axis, entry)
        elif entry is not None:
            arrays[axis] = _indices(entry, x.value.shape[axis])
    rank, first = max((each.ndim for each in arrays.values()), default=0), min(arrays, default=0)
    if sum(each.ndim > 0 for each in arrays.values()) > 1:
        coordinates = stack(broadcast_arrays(*(traced(each, np.int64) for each in arrays.values())), -1)
        x, place = operate("GatherND", moveaxis(x, list(arrays), range(len(arrays))), coordinates), 0
    else:
        place = first
        for axis in sorted(arrays, reverse=True):
            x = operate("Gather", x, arrays[axis], axis=axis)
            place = axis if arrays[axis].ndim else place - (axis < place)
    target = first if adjacent else 0
    return moveaxis(x, range(place, place + rank), range(target, target + rank))


@implements("at")
class At:
    """`x.at[index].set(items)` is a copy of `x` with `x[index] = items` done. The others combine, as `np.add.at`."""

    def __init__(self, x: Traced, index: Any = ()) -> None:
        self.x, self.index = x, index

    def __getitem__(self, index: Any) -> At:
        return At(self.x, index)

    def _update(self, items: Any, reduction: str) -> Traced:
        x, items = self.x, traced(items, self.x.dtype)
        if not _is_basic(self.index) and not isinstance(self.index, tuple):
            index = traced(self.index)
            if _is_mask(index) and index.ndim == x.ndim and not items.ndim and reduction == "none":
                return np.where(index, items, x)  # type: ignore[return-value]
            if not _is_mask(index) and x.ndim:
                rows = traced(_indices(index, x.value.shape[0]), np.int64)
                items = broadcast_to(items, (*rows.shape, *x.shape[1:]))
                return operate("ScatterND", x, rows[..., None], items, reduction=reduction)
        places = reshape(arange(x.size), x.shape)[self.index]
        flat = ravel(x), ravel(places), ravel(broadcast_to(items, places.shape))
        return reshape(operate("ScatterElements", *flat, reduction=reduction), x.shape)

    def set(self, items: Any) -> Traced:
        return self._update(items, "none")

    def add(self, items: Any) -> Traced:
        return self._update(items, "add")

    def multiply(self, items: Any) -> Traced:
        return self._update(items, "mul")

    def max(self, items: Any) -> Traced:
        return self._update(items, "max")

    def min(self, items: Any) -> Traced:
        return self._update(items, "min")


@implements(np.take)
def take(a: Traced, indices: Any, axis: int | None = None) -> Traced:
    a, axis = (ravel(a), 0) if axis is None else (a, axis_of(axis, a.ndim))
    return operate("Gather", a, _indices(indices, a.value.shape[axis]), axis=axis)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Traced:
    arr = traced(arr)
    arr, axis = (ravel(arr), 0) if axis is None else (arr, axis_of(axis, arr.ndim))
    indices = _indices(indices, arr.value.shape[axis])
    if indices.ndim != arr.ndim:
        raise TraceError(f"take_along_axis needs arrays of one rank, found {arr!r} and {indices!r}")

    def spread(x: Traced, other: Traced) -> Traced:
        sizes = [1 if each == axis else size(other, each) for each in range(x.ndim)]
        return operate("Expand", x, integers(sizes))

    return operate("GatherElements", spread(arr, indices), spread(indices, arr), axis=axis)


@implements(np.nonzero)
def nonzero(a: Traced) -> tuple[Traced, ...]:
    if a.value.constant is not None:
        return tuple(map(traced, np.nonzero(a.value.constant)))
    return tuple(operate("NonZero", a))


implements(np.flatnonzero)(lambda a: nonzero(ravel(a))[0])
implements(np.argwhere)(lambda a: stack(nonzero(a), -1))
