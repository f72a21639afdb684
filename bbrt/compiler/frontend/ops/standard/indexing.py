"""Gathers, scatters, and the operators that select by a mask."""

from __future__ import annotations

from bbrt.chain_functions import Function
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import checked_axis, fixed_size, require, require_choice, same_shape, same_size
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import BOOL, COMPLEX64, COMPLEX128, INT64, STRING
from bbrt.compiler.ir.graph import Shape, Type, Value
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.elementwise import apply, cast, less, less_equal, logical_and, where
from bbrt.compiler.primitives.indexing import (
    INDEXED,
    arange,
    following_all_but,
    gather,
    nonzero,
    scatter,
    take,
    take_along_axis,
)
from bbrt.compiler.primitives.kernels import host
from bbrt.compiler.primitives.sizes import size_of
from bbrt.compiler.primitives.views import along, replaced, reshape


@operator
def Gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return gather(x, indices, axis=axis)


def _element_axis(x: Value, indices: Value, axis: int) -> int:
    """Checks indices that name one element each."""
    axis = checked_axis(axis, x.rank)
    require(indices.rank == x.rank, "the indices {0} must have the rank of the data {1}", indices, x)
    for other, (size, limit) in enumerate(zip(indices.shape, x.shape)):
        if other != axis:
            require(dims.at_most(size, limit), "on axis {0} the indices have size {1}, over {2}", other, size, limit)
    return axis


@operator
def GatherElements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return take_along_axis(x, indices, axis=_element_axis(x, indices, axis))


@operator(name="Scatter")
@operator
def ScatterElements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    follows = following_all_but(_element_axis(x, indices, axis), x.rank)
    same_shape(indices.shape, updates.shape, "the shapes of the indices and the updates")
    return scatter(x, reshape(indices, (*indices.shape, 1)), updates, follows=follows, reduction=reduction)


def _tuple_length(x: Value, indices: Value, batch: int, given: Dim | None) -> int:
    """How many coordinates each index has. It decides a rank, so it must be a number."""
    require(0 <= batch < min(x.rank + 1, indices.rank), "{0} and {1} have no {2} batch axes", x, indices, batch)
    length = indices.shape[-1] if given is None else same_size(indices.shape[-1], given, "the tuples' lengths")
    if not isinstance(length, int) and x.rank - batch == 1:
        length = same_size(length, 1, "the tuples' length and the number of axes")
    length = fixed_size(length, f"the last size of the indices {indices}")
    require(0 <= length <= x.rank - batch, "the indices {0} do not suit the data {1}", indices, x)
    return length


def _slices_at(x: Value, indices: Value, batch: int, length: int) -> tuple[Value, tuple[int, ...], Shape]:
    """The indices, `follows` and shape with which `take` reads the slices that tuples of coordinates name."""
    same_shape(x.shape[:batch], indices.shape[:batch], "the batch sizes")
    places, trailing = indices.shape[:-1], x.shape[batch + length :]
    follows = (*range(batch), *[INDEXED] * length, *range(len(places), len(places) + len(trailing)))
    return reshape(indices, (*places, *[1] * len(trailing), length)), follows, places + trailing


@operator
def GatherND(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    coordinates, follows, shape = _slices_at(x, indices, batch_dims, _tuple_length(x, indices, batch_dims, None))
    return take(x, coordinates, follows=follows, shape=shape)


@operator
def ScatterND(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    length = _tuple_length(x, indices, 0, x.rank + indices.rank - 1 - updates.rank)
    coordinates, follows, shape = _slices_at(x, indices, 0, length)
    same_shape(updates.shape, shape, "the shapes of the updates and of the slices that they replace")
    return scatter(x, coordinates, updates, follows=follows, reduction=reduction)


def _per_sample(vector: Value, x: Value, axis: int, what: str) -> Value:
    """One integer for each position along the batch `axis`, ready to broadcast against `x`."""
    same_shape(vector.shape, [x.shape[axis]], f"the shape of {what} and the batch size")
    return along(cast(vector, INT64), axis, x.rank)


@operator
def TensorScatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis = checked_axis(axis, cache.rank)
    require(axis != 0, "the axis must not be the batch's")
    require_choice("mode", mode, ("linear", "circular"))
    require(update.rank == cache.rank, "the update {0} must have the rank of the cache {1}", update, cache)
    size, count = cache.shape[axis], update.shape[axis]
    same_shape(update.shape, replaced(cache.shape, axis, count), "the update's and the cache's other sizes")
    require(dims.at_most(count, size), "an update of length {0} does not fit a cache of length {1}", count, size)
    positions = along(arange(0, count), axis, cache.rank)
    if starts:
        positions = positions + _per_sample(starts, cache, 0, "the write indices")
        if mode == "circular":
            positions = apply(Function.FLOORED_REMAINDER, positions, tensor_of(dims.maximum(size, 1)))
    coordinates = reshape(positions, (*positions.shape, 1))
    return scatter(cache, coordinates, update, follows=following_all_but(axis, cache.rank), reduction="none")


@operator
def ReverseSequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    require(x.rank >= 2, "expected a rank of 2 or more, found {0}", x)
    require({batch_axis, time_axis} == {0, 1}, "the batch and time axes must be 0 and 1")
    lengths = _per_sample(lengths, x, batch_axis, "the lengths")
    steps, size = along(arange(0, x.shape[time_axis]), time_axis, x.rank), tensor_of(x.shape[time_axis])
    positions = where(less(steps, lengths), lengths - 1 - steps, steps)
    # A length that does not fit becomes an index that does not, for the kernel to report.
    positions = where(logical_and(less_equal(0, lengths), less_equal(lengths, size)), positions, size)
    follows = following_all_but(time_axis, x.rank)
    return take(x, reshape(positions, (*positions.shape, 1)), follows=follows, shape=x.shape)


@operator
def NonZero(x: Value) -> Value:
    if x.element in (STRING, COMPLEX64, COMPLEX128):
        x = host("indexing.is_nonzero", [x], Type(BOOL, x.shape))
    return nonzero(x)


@operator
def Compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    require(condition.rank == 1 and condition.element == BOOL, "expected a vector of bools, found {0}", condition)
    positions = nonzero(condition)
    return gather(reshape(x, [x.size]) if axis is None else x, reshape(positions, [positions.size]), axis=axis or 0)


@operator
def Unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    x, axis = (reshape(x, [x.size]), 0) if axis is None else (x, checked_axis(axis, x.rank))
    positions = Type(INT64, [x.shape[axis]])
    types = [Type(INT64, ()), positions, positions, positions]
    total, firsts, inverse, counts = host("indexing.unique", [x], types, axis=axis, ascending=bool(sorted))
    kept = arange(0, size_of(total, 0, dims.bounds(x.shape[axis])[1]))
    firsts = gather(firsts, kept, axis=0)
    return [gather(x, firsts, axis=axis), firsts, inverse, gather(counts, kept, axis=0)]
