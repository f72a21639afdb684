"""Reading and writing at indices, and making indices."""

from __future__ import annotations

from typing import Any

import numpy as np

from bbrt.chain_functions import Function
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import Lazy, like_first, made_by, primitive
from bbrt.compiler.ir.checks import broadcast_shapes, checked_axis, require, require_choice, same_element
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import BOOL, COMPLEX64, COMPLEX128, FLOAT64, FLOATS, INT32, INT64, INTEGERS, UINT64
from bbrt.compiler.ir.graph import Shape, Type, Value
from bbrt.compiler.primitives.contents import MAX_CONTENTS, contents_of, symbolic_contents, tensor_of
from bbrt.compiler.primitives.elementwise import absolute, apply, cast, less, where, widened
from bbrt.compiler.primitives.kernels import host, kernel
from bbrt.compiler.primitives.sizes import size_of
from bbrt.compiler.primitives.views import broadcast_to, full, reshape, reshaped, slice_axis, sliced, stack, with_rank
from bbrt.kernels.images.channels import MAX_CHANNELS
from bbrt.kernels.tensors.gather import INDEXED as INDEXED
from bbrt.kernels.tensors.scatter import REDUCTIONS

OUT_OF_RANGE = "the index {0} is out of range for an axis of size {1}"


@primitive(lambda *, count, **_: Type(INT64, (count,)))
def progression(*, start: Dim, count: Dim, step: Dim) -> Value:
    return kernel("positions.arange", Type(INT64, (count,)), start=start, step=step)


def arange(start: Dim, count: Dim, step: Dim = 1) -> Value:
    """`count` evenly spaced int64s."""
    start, count, step = map(dims.resolve, (start, count, step))
    if isinstance(count, int) and count <= MAX_CONTENTS:
        return tensor_of([start + step * position for position in range(count)])
    build = progression if dims.symbols_of(start, count, step) else progression.implementation
    return build(start=start, count=count, step=step)


def spacing_of(indices: Value) -> tuple[Dim, Dim] | None:
    """The first element and the step, if the elements are known to be evenly spaced."""
    if node := made_by(indices, reshaped):
        return spacing_of(node.inputs[0])
    if node := made_by(indices, progression):
        return dims.resolve(node.attributes["start"]), dims.resolve(node.attributes["step"])
    if node := made_by(indices, sliced):
        source, axis = node.inputs[0], node.attributes["axis"]
        if source.size != source.shape[axis] or (whole := spacing_of(source)) is None:
            return None
        return whole[0] + whole[1] * dims.resolve(node.attributes["start"]), whole[1] * node.attributes["step"]
    known = contents_of(indices) if indices.constant is None else indices.constant
    if known is None or known.size == 0:
        return None
    first, second = (known.item(position % known.size) for position in (0, 1))
    step = second - first if known.size > 1 else 1
    even = all(known.item(position) == first + step * position for position in range(known.size))
    return (first, step) if even else None


def as_indices(indices: Value) -> Value:
    require(indices.element in INTEGERS, "indices must be integers, but are {0}", indices)
    return indices if indices.element == INT32 else cast(indices, INT64)


@primitive(lambda x, indices, *, shape, **_: Type(x.element, shape))
def take(x: Value, indices: Value, *, follows: tuple[int, ...], shape: Shape) -> Value:
    """The most general gather. Each axis of `x` follows an axis of the result, or is INDEXED.

    The last axis of `indices` has a coordinate for each INDEXED axis, and its other axes broadcast to `shape`.
    """
    return kernel("gather.take", Type(x.element, shape), table=x, indices=as_indices(indices), follows=follows)


def _gathered_type(x: Value, indices: Value, *, axis: int) -> Type:
    return Type(x.element, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _channels_picked(x: Value, indices: Value, axis: int) -> list[int] | None:
    """Where constant indices choose among a few channels, which lie last."""
    size = x.shape[axis]
    if axis < x.rank - 1 or not isinstance(size, int) or size > MAX_CHANNELS or indices.constant is None:
        return None
    if indices.rank != 1 or not 1 < indices.constant.size <= MAX_CHANNELS:
        return None
    channels = indices.constant.tolist()
    return [channel % size for channel in channels] if all(-size <= channel < size for channel in channels) else None


@primitive(_gathered_type, lazy=Lazy.READS)
def gathered(x: Value, indices: Value, *, axis: int) -> Value:
    if channels := _channels_picked(x, indices, axis):
        return kernel("channels.pick", _gathered_type(x, indices, axis=axis), x=x, channels=channels)
    shape, later = tuple(_gathered_type(x, indices, axis=axis).shape), x.rank - axis - 1
    follows = (*range(axis), INDEXED, *range(len(shape) - later, len(shape)))
    return take(x, reshape(indices, indices.shape + (1,) * (later + 1)), follows=follows, shape=shape)


def _as_slice(x: Value, indices: Value, axis: int) -> Value | None:
    if (spacing := spacing_of(indices)) is None:
        return None
    (first, step), count, size = spacing, indices.size, x.shape[axis]
    if not isinstance(step, int) or step <= 0:
        return None
    last = first + (count - 1) * step
    if count != 1 and not dims.is_at_most(0, first) and not dims.is_at_most(last, -1):
        return None  # it may wrap around
    is_negative = dims.less(first, 0)
    farthest = dims.select(is_negative, first, last)
    fits = dims.select(count, dims.select(is_negative, dims.at_most(-size, first), dims.less(last, size)), 1)
    if fits == 0:
        return None  # the kernel reports it, if a run gets this far
    require(fits, OUT_OF_RANGE, farthest, size)
    part = slice_axis(x, axis, first + dims.select(is_negative, size, 0), count, step)
    return reshape(part, _gathered_type(x, indices, axis=axis).shape)


def gather(x: Value, indices: Value, *, axis: int) -> Value:
    """Like `numpy.take`. Indices that are evenly spaced make a view."""
    axis, indices = checked_axis(axis, x.rank), as_indices(indices)
    if indices.constant is not None and (contents := symbolic_contents([x])):
        size: Any = x.shape[axis]
        if indices.constant.size <= MAX_CONTENTS and ((-size <= indices.constant) & (indices.constant < size)).all():
            return tensor_of(np.take(contents[0], indices.constant, axis), x.element)
    return _as_slice(x, indices, axis) or gathered(x, indices, axis=axis)


def following_all_but(axis: int, rank: int) -> tuple[int, ...]:
    return tuple(INDEXED if other == axis else other for other in range(rank))


def take_along_axis(x: Value, indices: Value, *, axis: int) -> Value:
    """`indices` has the rank of `x`, and is no larger along the other axes."""
    coordinates = reshape(indices, (*indices.shape, 1))
    return take(x, coordinates, follows=following_all_but(axis, x.rank), shape=indices.shape)


def choose(condition: Value, if_true: Value, if_false: Value) -> Value:
    """`where`, for elements of any size: a complex128 is too wide for a chain's registers."""
    if if_true.element != COMPLEX128:
        return where(condition, if_true, if_false)
    shape = broadcast_shapes(condition.shape, if_true.shape, if_false.shape)
    require(condition.element == BOOL, "expected a bool condition, found {0}", condition)
    condition = with_rank(condition, len(shape))
    both = stack([broadcast_to(if_false, shape), broadcast_to(if_true, shape)], 0)
    sides = reshape(cast(condition, INT32), (*condition.shape, 1))
    return take(both, sides, follows=(INDEXED, *range(len(shape))), shape=shape)


def _scattered_type(x: Value, indices: Value, updates: Value, *, reduction: str, **_: Any) -> Type:
    require_choice("reduction", reduction, (*REDUCTIONS, "mean"))
    require(reduction != "mean" or x.element in FLOATS | INTEGERS, "there is no mean of {0}", x)
    same_element(x, updates)
    return like_first(x)


@primitive(_scattered_type)
def scatter(x: Value, indices: Value, updates: Value, *, follows: tuple[int, ...], reduction: str) -> Value:
    """A copy of `x` with `updates` written, or combined, at the places that `take` would read."""
    if reduction == "mean":
        return _scatter_mean(x, indices, updates, follows)
    if reduction != "none" and x.element in (COMPLEX64, COMPLEX128):
        require_choice("a reduction of complex numbers", reduction, ("add", "mul"))
        places = take(reshape(arange(0, x.size), x.shape), indices, follows=follows, shape=updates.shape)
        return host("indexing.scatter_complex", [x, places, updates], x.type, reduction=reduction)
    table, items = (x, updates) if reduction == "none" else (widened(x), widened(updates))
    indices, code = as_indices(indices), REDUCTIONS[reduction]
    updated = kernel(
        "scatter.update", table.type, table=table, indices=indices, updates=items, follows=follows, reduction=code
    )
    return cast(updated, x.element)


def _scatter_mean(x: Value, indices: Value, updates: Value, follows: tuple[int, ...]) -> Value:
    """Where a sum could overflow, its terms are divided first."""

    def total(table: Value, items: Value) -> Value:
        return scatter(table, indices, items, follows=follows, reduction="add")

    working = FLOAT64 if x.element in FLOATS else UINT64 if x.element == UINT64 else INT64
    table, items = cast(x, working), cast(updates, working)
    counts = total(full(x.shape, 1, working), full(updates.shape, 1, working))
    item_counts = take(counts, indices, follows=follows, shape=updates.shape)
    shares, item_shares = table / counts, items / item_counts
    if working == FLOAT64:
        mean = total(table, items) / counts
        if x.element == FLOAT64:
            mean = where(less(absolute(mean), np.inf), mean, total(shares, item_shares))
    else:
        left = total(table - shares * counts, items - item_shares * item_counts)
        mean = total(shares, item_shares) + (left - apply(Function.FLOORED_REMAINDER, left, counts)) / counts
    return cast(mean, x.element)


def nonzero(x: Value) -> Value:
    """The coordinates of the elements that are not zero, as [rank, count]."""
    mask = cast(x, BOOL)
    count = size_of(kernel("positions.count", Type(INT64, ()), x=mask), 0, dims.bounds(x.size)[1])
    return kernel("positions.nonzero", Type(INT64, (x.rank, count)), x=mask)
