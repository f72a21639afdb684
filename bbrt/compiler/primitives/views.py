"""Primitives that only say where elements lie. They become strides and offsets, and are copied only where needed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import Lazy, made_by, primitive
from bbrt.compiler.ir.checks import require, require_broadcast, same_element, same_size
from bbrt.compiler.ir.constants import allocate, constant, contiguous, rearrange, scalar_of
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.graph import Shape, Type, Value
from bbrt.compiler.primitives.contents import MAX_CONTENTS, symbolic_contents, tensor_of
from bbrt.compiler.primitives.kernels import FOLDED_BYTES

Group = tuple[list[int], list[int]]


def axis_groups(old: Shape, new: Shape) -> list[Group]:
    """Pairs the shortest runs of old and new axes that provably hold the same elements. Axes of size 1 are left out."""
    waiting = [[axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new)]
    groups = []
    while waiting[0] and waiting[1]:
        totals = [
            [dims.product(shape[axis] for axis in axes[: end + 1]) for end in range(len(axes))]
            for shape, axes in zip((old, new), waiting)
        ]
        common = next((total for total in totals[0] if total in totals[1] and total != 0), None)
        if common is None:
            break
        counts = [each.index(common) + 1 for each in totals]
        groups.append((waiting[0][: counts[0]], waiting[1][: counts[1]]))
        waiting = [axes[count:] for axes, count in zip(waiting, counts)]
    if waiting[0] or waiting[1]:
        groups.append((waiting[0], waiting[1]))
    return groups


def replaced(items: Sequence[Any], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def _known(x: Value, function: Any, *sizes: Dim) -> Value | None:
    """Applies a NumPy function to a constant or to symbolic contents."""
    if not all(isinstance(size, int) for size in sizes):
        return None
    if x.constant is not None:
        return constant(function(x.constant), x.element)
    if (contents := symbolic_contents([x])) and (result := function(contents[0])).size <= MAX_CONTENTS:
        return tensor_of(result, x.element)
    return None


@primitive(
    lambda x, *, permutation: Type(x.element, [x.shape[axis] for axis in permutation]), final=True, lazy=Lazy.VIEWS
)
def transposed(x: Value, *, permutation: tuple[int, ...]) -> Value | None:
    if permutation == tuple(range(x.rank)):
        return x
    if node := made_by(x, transposed):
        return transpose(node.inputs[0], [node.attributes["permutation"][axis] for axis in permutation])
    return _known(x, lambda array: array.transpose(permutation))


def transpose(x: Value, permutation: Iterable[int]) -> Value:
    permutation = tuple(permutation)
    valid = sorted(permutation) == list(range(x.rank))
    require(valid, "{0} is not a permutation of the axes of {1}", list(permutation), x)
    return transposed(x, permutation=permutation)


def move_axis(x: Value, source: int, target: int) -> Value:
    require(x.rank > 0, "expected a tensor with axes, found {0}", x)
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(target % x.rank, source % x.rank)
    return transpose(x, order)


def channels_last(x: Value) -> Value:
    return move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return move_axis(x, -1, 1)


def _reshape_array(array: np.ndarray, shape: Any) -> np.ndarray:
    view = array.reshape(shape)
    return view if np.may_share_memory(view, array) else contiguous(array).reshape(shape)


@primitive(lambda x, *, shape: Type(x.element, shape), final=True, lazy=Lazy.VIEWS)
def reshaped(x: Value, *, shape: Shape) -> Value | None:
    if shape == x.shape:
        return x
    if node := made_by(x, reshaped):
        return reshape(node.inputs[0], shape)
    if x.constant is not None and 0 in x.constant.strides and x.constant.nbytes > FOLDED_BYTES:
        return None  # it could need the whole broadcast written out
    return _known(x, lambda array: _reshape_array(array, shape), *shape)


def reshape(x: Value, shape: Iterable[Dim]) -> Value:
    """The caller sees to it that the number of elements is the same."""
    shape = tuple(map(dims.resolve, shape))
    return x if shape == x.shape else reshaped(x, shape=shape)


def with_rank(x: Value, rank: int) -> Value:
    """Adds leading axes of size 1."""
    return x if x.rank >= rank else reshape(x, (1,) * (rank - x.rank) + x.shape)


def along(x: Value, axis: int, rank: int) -> Value:
    """The elements of `x` along one axis of `rank`, ready to broadcast."""
    return reshape(x, replaced((1,) * rank, axis % rank, x.size))


@primitive(
    lambda x, *, axis, count, **_: Type(x.element, replaced(x.shape, axis, count)),
    follows_layout=True,
    final=True,
    lazy=Lazy.VIEWS,
)
def sliced(x: Value, *, axis: int, start: Dim, count: Dim, step: Dim) -> Value | None:
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    index = (slice(None),) * axis + (slice(start, start + count * step, step),)
    return _known(x, lambda array: array[index], start, count, step)


def slice_axis(x: Value, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Value:
    """`count` elements, which the caller knows to exist, with a positive step."""
    return sliced(x, axis=axis % x.rank, start=dims.resolve(start), count=dims.resolve(count), step=step)


def split(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    parts = []
    start: Dim = 0
    for size in sizes:
        parts.append(slice_axis(x, axis, start, size))
        start += size
    return parts


@primitive(lambda x, *, shape: Type(x.element, shape), final=True)
def broadcasted(x: Value, *, shape: Shape) -> Value | None:
    """`x` has the same rank."""
    if shape == x.shape:
        return x
    if node := made_by(x, broadcasted):
        return broadcasted(node.inputs[0], shape=shape)
    return _known(x, lambda array: np.broadcast_to(array, shape), *shape)  # type: ignore[arg-type]


def broadcast_to(x: Value, shape: Iterable[Dim]) -> Value:
    shape = tuple(dims.resolve(size) for size in shape)
    require(x.rank <= len(shape), "{0} does not broadcast to {1}", x, list(shape))
    x = with_rank(x, len(shape))
    for size, target in zip(x.shape, shape):
        require_broadcast(size, target)
    return broadcasted(x, shape=shape)


def full(shape: Iterable[Dim], fill: Any, element: int) -> Value:
    return broadcast_to(constant(fill, element), shape)


def fill_of(x: Value) -> Any:
    """The number that every element is, if `x` is a view of a constant that holds only one; else None."""
    while x.node and x.node.op in (transposed, reshaped, sliced, broadcasted):
        x = x.node.inputs[0]
    return scalar_of(x)


def _concatenated_type(*parts: Value, axis: int) -> Type:
    shape = list(parts[0].shape)
    for part in parts[1:]:
        require(part.rank == len(shape), "expected one rank, found {0} and {1}", parts[0], part)
        for index, size in enumerate(part.shape):
            if index != axis and size != shape[index]:
                shape[index] = same_size(shape[index], size, f"the sizes of axis {index}")
    shape[axis] = sum(part.shape[axis] for part in parts)
    return Type(same_element(*parts), shape)


@primitive(_concatenated_type, follows_layout=True, final=True, lazy=Lazy.VIEWS)
def concatenate(*parts: Value, axis: int) -> Value | None:
    """Along an axis counted from 0. Producers write straight into the result where they can."""
    filled = [part for part in parts if part.shape[axis] != 0] or [parts[0]]
    if len(filled) == 1:
        return filled[0]
    if len(filled) < len(parts):
        return concatenate(*filled, axis=axis)
    arrays = [part.constant for part in parts if part.constant is not None]
    if len(arrays) == len(parts) and not any(0 in array.strides and array.nbytes > FOLDED_BYTES for array in arrays):
        ends = np.cumsum([array.shape[axis] for array in arrays]).tolist()
        whole = allocate(replaced(arrays[0].shape, axis, ends[-1]), arrays[0].dtype)
        for target, array in zip(np.split(whole, ends[:-1], axis), arrays):
            rearrange(target, array)
        return constant(whole, parts[0].element)
    if (contents := symbolic_contents(parts)) and sum(part.size for part in contents) <= MAX_CONTENTS:
        return tensor_of(np.concatenate(contents, axis), parts[0].element)
    return None


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concatenate(*(reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts), axis=axis)


def padded_with_zeros(x: Value, axis: int, before: Dim, after: Dim) -> Value:
    """Negative padding cuts."""
    if before == after == 0:
        return x
    zeros = [full(replaced(x.shape, axis, dims.maximum(size, 0)), 0, x.element) for size in (before, after)]
    whole = concatenate(zeros[0], x, zeros[1], axis=axis)
    return slice_axis(whole, axis, dims.maximum(-before, 0), x.shape[axis] + before + after)
