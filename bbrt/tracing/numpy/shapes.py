"""Functions that make arrays, or rearrange their elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bbrt.tracing.errors import TraceError
from bbrt.tracing.numpy.elementwise import promoted, result_type
from bbrt.tracing.recording import integers, operate, traced
from bbrt.tracing.values import Traced, implements


def axes_of(axes: Any, rank: int) -> tuple[int, ...]:
    """Axes counted from 0, given one, several, or None for all."""
    try:
        return tuple(range(rank)) if axes is None else np.lib.array_utils.normalize_axis_tuple(axes, rank)
    except (ValueError, TypeError) as error:
        raise TraceError(f"{axes!r} is no choice of axes for rank {rank}: {error}") from None


def axis_of(axis: int, rank: int) -> int:
    return axes_of([axis], rank)[0]


def _listed(sizes: Any) -> list[Any]:
    return list(sizes) if isinstance(sizes, tuple | list) or np.ndim(sizes) else [sizes]


implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)


@implements(np.size)
def size(a: Traced, axis: int | None = None) -> Any:
    axis = None if axis is None else axis_of(axis, a.ndim)
    known = a.value.size if axis is None else a.value.shape[axis]
    if isinstance(known, int):
        return known
    count = operate("Size", a) if axis is None else operate("Squeeze", operate("Shape", a, start=axis, end=axis + 1))
    count.weak = True
    return count


@implements(np.reshape)
def reshape(a: Any, shape: Any) -> Traced:
    sizes = _listed(shape)
    has_minus_one = any(not isinstance(each, Traced) and each == -1 for each in sizes)
    return operate("Reshape", a, integers(sizes), allowzero=int(not has_minus_one))


@implements(np.ravel)
def ravel(a: Traced) -> Traced:
    return a if a.ndim == 1 else reshape(a, a.size)


@implements(np.transpose)
def transpose(a: Traced, axes: Any = None) -> Traced:
    order = list(axes_of(axes, a.ndim))[:: -1 if axes is None else 1]
    return a if order == list(range(a.ndim)) else operate("Transpose", a, perm=order)


@implements(np.swapaxes)
def swapaxes(a: Traced, axis1: int, axis2: int) -> Traced:
    order, first, second = list(range(a.ndim)), axis_of(axis1, a.ndim), axis_of(axis2, a.ndim)
    order[first], order[second] = second, first
    return transpose(a, order)


implements(np.matrix_transpose, np.linalg.matrix_transpose)(lambda x: swapaxes(x, -1, -2))


@implements(np.moveaxis)
def moveaxis(a: Traced, source: Any, destination: Any) -> Traced:
    sources, targets = axes_of(source, a.ndim), axes_of(destination, a.ndim)
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return transpose(a, order)


@implements(np.expand_dims)
def expand_dims(a: Traced, axis: Any) -> Traced:
    axes = _listed(axis)
    return operate("Unsqueeze", a, integers(axes_of(axes, a.ndim + len(axes)))) if axes else a


@implements(np.squeeze)
def squeeze(a: Traced, axis: Any = None) -> Traced:
    if axis is None and not isinstance(a.value.size, int):
        raise TraceError(f"the rank of {a!r} squeezed would depend on its sizes: give the axis")
    axes = [index for index, each in enumerate(a.value.shape) if each == 1] if axis is None else axes_of(axis, a.ndim)
    return operate("Squeeze", a, integers(axes)) if axes else a


def with_rank(a: Any, rank: int) -> Traced:
    a = traced(a)
    return expand_dims(a, list(range(rank - a.ndim)))


implements(np.atleast_1d)(lambda a: with_rank(a, 1))
implements(np.atleast_2d)(lambda a: with_rank(a, 2))


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Traced:
    sizes = _listed(shape)
    result = operate("Expand", array, integers(sizes))
    grown = any(isinstance(want, int) and want == 1 and got != 1 for want, got in zip(sizes, result.value.shape))
    if result.ndim != len(sizes) or grown:
        raise TraceError(f"{array!r} does not broadcast to {shape}")
    return result


@implements(np.broadcast_arrays)
def broadcast_arrays(*arrays: Any) -> tuple[Traced, ...]:
    whole = traced(arrays[0])
    for other in arrays[1:]:
        whole = operate("Expand", whole, operate("Shape", other))
    return tuple(operate("Expand", each, operate("Shape", whole)) for each in arrays)


@implements(np.concatenate)
def concatenate(arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None) -> Traced:
    parts = promoted(*(traced(each, dtype) for each in arrays))
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    return operate("Concat", *parts, axis=axis_of(axis, parts[0].ndim))


@implements(np.stack)
def stack(arrays: Sequence[Any], axis: int = 0, *, dtype: Any = None) -> Traced:
    return concatenate([expand_dims(each, axis) for each in promoted(*arrays)], axis, dtype=dtype)


@implements(np.hstack)
def hstack(tup: Sequence[Any]) -> Traced:
    parts = [with_rank(each, 1) for each in tup]
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1)


implements(np.vstack)(lambda tup: concatenate([with_rank(each, 2) for each in tup]))
implements(np.append)(lambda arr, values, axis=None: concatenate([arr, values], axis))
implements(np.column_stack)(lambda tup: hstack([each if np.ndim(each) > 1 else reshape(each, (-1, 1)) for each in tup]))


def sliced(a: Any, axis: int, start: Any = None, stop: Any = None, step: Any = None) -> Any:
    return a[(slice(None),) * axis_of(axis, a.ndim) + (slice(start, stop, step),)]


@implements(np.array_split)
def array_split(ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
    cuts = indices_or_sections
    if isinstance(cuts, int | np.integer):
        each, extra = divmod(size(ary, axis), cuts)
        lesser = min if isinstance(extra, int) else np.minimum
        cuts = [each * index + lesser(index, extra) for index in range(1, cuts)]
    return [sliced(ary, axis, *ends) for ends in itertools.pairwise([None, *cuts, None])]


@implements(np.split)
def split(ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
    if not isinstance(count := indices_or_sections, int | np.integer):
        return array_split(ary, count, axis)
    axis = axis_of(axis, ary.ndim)
    shape = (*ary.shape[:axis], count, size(ary, axis) // count, *ary.shape[axis + 1 :])
    return list(unstack(reshape(ary, shape), axis=axis))


@implements(getattr(np, "unstack", "unstack"))  # from NumPy 2.1 on
def unstack(x: Traced, *, axis: int = 0) -> tuple[Traced, ...]:
    return tuple(moveaxis(x, axis, 0))


@implements(np.flip)
def flip(m: Traced, axis: Any = None) -> Traced:
    for each in axes_of(axis, m.ndim):
        m = operate("Slice", m, integers(-1), integers(-(2**63)), integers(each), integers(-1))
    return m


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.roll)
def roll(a: Traced, shift: Any, axis: Any = None) -> Traced:
    if axis is None:
        return reshape(roll(ravel(a), sum(_listed(shift)), 0), a.shape)
    shifts, axes = _listed(shift), _listed(axis)
    for index in range(max(len(shifts), len(axes))):
        along = axes[index % len(axes)]
        length = size(a, along)
        cut = -shifts[index % len(shifts)] % (max(length, 1) if isinstance(length, int) else np.maximum(length, 1))
        a = concatenate([sliced(a, along, cut), sliced(a, along, None, cut)], along)
    return a


@implements(np.tile)
def tile(A: Any, reps: Any) -> Traced:
    counts = _listed(reps)
    array = with_rank(A, len(counts))
    return operate("Tile", array, integers([1] * (array.ndim - len(counts)) + counts))


@implements(np.repeat)
def repeat(a: Traced, repeats: Any, axis: int | None = None) -> Traced:
    a, axis = (ravel(a), 0) if axis is None else (a, axis_of(axis, a.ndim))
    if np.ndim(repeats):
        return operate("Gather", a, np.repeat(np.arange(size(a, axis)), np.asarray(repeats)), axis=axis)
    before, length, after = a.shape[:axis], size(a, axis), a.shape[axis + 1 :]
    spread = broadcast_to(expand_dims(a, axis + 1), (*before, length, repeats, *after))
    return reshape(spread, (*before, length * repeats, *after))


@implements(np.pad)
def pad(array: Traced, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Traced:
    if mode not in ("constant", "edge", "reflect", "wrap") or np.ndim(constant_values):
        raise TraceError("on traced values, pad takes one constant, or the mode 'edge', 'reflect' or 'wrap'")
    widths = ravel(transpose(broadcast_to(traced(pad_width, np.int64), (array.ndim, 2))))
    return operate("Pad", array, widths, traced(constant_values, array.dtype), mode=mode)


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1) -> Traced:
    for _ in range(n):
        a = (np.not_equal if a.dtype == np.bool_ else np.subtract)(sliced(a, axis, 1), sliced(a, axis, None, -1))
    return a


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Traced:
    return broadcast_to(traced(fill_value, dtype), shape)


@implements(np.full_like)
def full_like(a: Traced, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Traced:
    return full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)


def _filled(fill: int, plain: Any, like: Any) -> None:
    implements(plain)(lambda shape, dtype=None, order="C": full(shape, fill, np.dtype(dtype)))
    implements(like)(lambda a, dtype=None, *, shape=None: full_like(a, fill, dtype, shape=shape))


_filled(0, np.zeros, np.zeros_like)
_filled(0, np.empty, np.empty_like)
_filled(1, np.ones, np.ones_like)


@implements(np.arange)
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Traced:
    ends = (0, start, step) if stop is None else (start, stop, step)
    if result_type(*ends).kind != "f":
        return traced(operate("Range", *(traced(each, np.int64) for each in ends)), dtype)
    first, limit, delta = (traced(each, np.float64) for each in ends)
    counts = arange(size(operate("Range", first, limit, delta)))
    return traced(first + counts * ((first + delta) - first), dtype)  # NumPy steps by its first two elements' gap


@implements(np.eye)
def eye(N: Any, M: Any = None, k: int = 0, dtype: Any = float, order: str = "C") -> Traced:
    return traced(arange(N)[:, None] + k == arange(N if M is None else M), np.dtype(dtype))


implements(np.identity)(lambda n, dtype=None: eye(n, dtype=dtype))
implements(np.triu)(lambda m, k=0: operate("Trilu", m, traced(k, np.int64), upper=1))
implements(np.tril)(lambda m, k=0: operate("Trilu", m, traced(k, np.int64), upper=0))


@implements(np.diagonal)
def diagonal(a: Traced, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Traced:
    matrices = moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    *batch, rows, columns = matrices.shape
    flat = reshape(matrices, (*batch, rows * columns))
    return flat[..., : columns * columns : columns + 1]


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    if v.ndim != 1:
        return diagonal(v, k)
    square: Any = np.where(eye(v.size, dtype=bool), v, np.zeros((), v.dtype))
    return pad(square, [(max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))]) if k else square


@implements(np.meshgrid)
def meshgrid(*vectors: Any, indexing: str = "xy") -> tuple[Traced, ...]:
    places = list(range(len(vectors)))
    if indexing == "xy":
        places[:2] = places[1::-1]
    shapes = [[-1 if axis == place else 1 for axis in range(len(vectors))] for place in places]
    return broadcast_arrays(*map(reshape, vectors, shapes))


def count_of(a: Traced, axes: Sequence[int]) -> Any:
    """How many elements these axes hold."""
    return math.prod(size(a, axis) for axis in axes)
