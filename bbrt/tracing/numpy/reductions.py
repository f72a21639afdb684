"""Functions that work along axes: reductions, running totals and sorting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from bbrt.tracing.errors import TraceError
from bbrt.tracing.numpy.elementwise import promoted
from bbrt.tracing.numpy.indexing import take_along_axis
from bbrt.tracing.numpy.shapes import axes_of, axis_of, count_of, expand_dims, moveaxis, ravel, reshape, size, sliced
from bbrt.tracing.recording import current, integers, operate, record, traced
from bbrt.tracing.values import Traced, implements


def _reduce(operator: str, a: Traced, axis: Any, keepdims: bool) -> Any:
    axes = axes_of(axis, a.ndim)
    return operate(operator, a, integers(axes), keepdims=int(keepdims)) if axes else a


def _accumulated(a: Traced, dtype: Any) -> Traced:
    """`a` in the type that NumPy adds it up in."""
    return traced(a, {"b": np.int64, "i": np.int64, "u": np.uint64}.get(a.dtype.kind) if dtype is None else dtype)


def _floating(a: Traced, dtype: Any = None) -> Any:
    return traced(a, np.float64 if dtype is None and a.dtype.kind != "f" else dtype)


def _orderable(a: Traced) -> Traced:
    """ONNX orders few of the narrow types."""
    return traced(a, np.int32) if a.dtype.kind in "biu" and a.dtype.itemsize < 4 else a


def _total(operator: str) -> Callable[..., Any]:
    def total(a: Traced, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
        a = a if where is True else np.where(where, a, np.asarray(operator == "ReduceProd", a.dtype))  # type: ignore[assignment]
        return _reduce(operator, _accumulated(a, dtype), axis, keepdims)

    return total


def _extreme(operator: str, pairwise: Any) -> Callable[..., Any]:
    def extreme(a: Traced, axis: Any = None, *, keepdims: bool = False, initial: Any = None) -> Any:
        if initial is None and any(a.value.shape[each] == 0 for each in axes_of(axis, a.ndim)):
            raise TraceError(f"{a!r} has no elements to choose from; give initial=")
        result = traced(_reduce(operator, _orderable(a), axis, keepdims), a.dtype)
        return result if initial is None else pairwise(result, traced(initial, a.dtype))

    return extreme


def _position(operator: str) -> Callable[..., Any]:
    def position(a: Traced, axis: int | None = None, *, keepdims: bool = False) -> Traced:
        if axis is None:
            return reshape(position(ravel(a), 0), [1] * a.ndim * keepdims)
        return operate(operator, _orderable(a), axis=axis_of(axis, a.ndim), keepdims=int(keepdims))

    return position


def _running(operator: str, opset: int) -> Callable[..., Any]:
    def running(a: Traced, axis: int | None = None, dtype: Any = None) -> Traced:
        a, axis = (ravel(a), 0) if axis is None else (a, axis_of(axis, a.ndim))
        current().need("", opset)
        return operate(operator, _accumulated(a, dtype), axis)

    return running


total = implements(np.sum)(_total("ReduceSum"))
implements(np.prod)(_total("ReduceProd"))
largest = implements(np.max, np.amax)(_extreme("ReduceMax", np.maximum))
smallest = implements(np.min, np.amin)(_extreme("ReduceMin", np.minimum))
implements(np.argmax)(_position("ArgMax"))
implements(np.argmin)(_position("ArgMin"))
implements(np.cumsum)(_running("CumSum", 14))
implements(np.cumprod)(_running("CumProd", 26))


def _as_method(name: str, function: Any) -> None:
    implements(name)(lambda array, axis=0, **keywords: function(array, axis, **keywords))


for _name, _function in {
    "add.reduce": np.sum,
    "multiply.reduce": np.prod,
    "maximum.reduce": np.max,
    "minimum.reduce": np.min,
    "logical_and.reduce": np.all,
    "logical_or.reduce": np.any,
    "add.accumulate": np.cumsum,
    "multiply.accumulate": np.cumprod,
}.items():
    _as_method(_name, _function)


@implements(np.count_nonzero)
def count_nonzero(a: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
    return total(traced(a, bool), axis, keepdims=keepdims)


implements(np.any)(lambda a, axis=None, *, keepdims=False: count_nonzero(a, axis, keepdims=keepdims) > 0)
implements(np.all)(lambda a, axis=None, *, keepdims=False: ~np.any(np.logical_not(a), axis, keepdims=keepdims))


@implements(np.ptp)
def ptp(a: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
    return largest(a, axis, keepdims=keepdims) - smallest(a, axis, keepdims=keepdims)


@implements(np.mean)
def mean(a: Traced, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return _reduce("ReduceMean", _floating(a, dtype), axis, keepdims)


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    a, weights = promoted(_floating(traced(a)), traced(weights))
    if weights.ndim != a.ndim:
        weights = expand_dims(weights, [each for each in range(a.ndim) if each != axis_of(axis, a.ndim)])
    return total(a * weights, axis, keepdims=keepdims) / total(weights, axis, keepdims=keepdims)


@implements(np.var)
def var(a: Traced, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    a = _floating(a, dtype)
    squares = np.square(a - mean(a, axis, keepdims=True))
    if not ddof:
        return mean(squares, axis, keepdims=keepdims)
    return total(squares, axis, keepdims=keepdims) / (count_of(a, axes_of(axis, a.ndim)) - ddof)


implements(np.std)(lambda a, axis=None, dtype=None, **keywords: np.sqrt(var(a, axis, dtype, **keywords)))


@implements(np.nansum)
def nansum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return total(a, axis, keepdims=keepdims, where=~np.isnan(a))


@implements(np.nanmean)
def nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    sums = nansum(_floating(a), axis, keepdims=keepdims)
    return sums / count_nonzero(~np.isnan(a), axis, keepdims=keepdims).astype(sums.dtype)


@implements(np.linalg.norm)
def norm(x: Traced, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_vector = len(axes_of(axis, x.ndim)) == 1
    if not (ord is None or is_vector != (ord == "fro")):
        raise TraceError(f"the norm {ord!r} of a matrix cannot be traced; the Frobenius norm and vector norms can")
    return vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord in (None, "fro") else ord)


@implements(np.linalg.vector_norm)
def vector_norm(x: Traced, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Any:
    x = _floating(x)
    if ord == 2:
        return np.sqrt(total(x * x, axis, keepdims=keepdims))
    if ord in (np.inf, -np.inf):
        return (largest if ord > 0 else smallest)(abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return count_nonzero(x, axis, keepdims=keepdims).astype(x.dtype)
    return total(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


@implements(np.argsort)
def argsort(a: Traced, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Traced:
    """Always stable."""
    a, axis = (ravel(a), 0) if axis is None else (a, axis_of(axis, a.ndim))
    return record("TopK", [_orderable(a), integers(size(a, axis))], {"axis": axis, "largest": 0}, 2)[1]


@implements(np.sort)
def sort(a: Traced, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Traced:
    return take_along_axis(a, argsort(a, axis), axis)


def merge_axes(a: Traced, axes: tuple[int, ...]) -> Traced:
    """`a` with these axes made into one, the last."""
    moved = moveaxis(a, axes, range(-len(axes), 0))
    return reshape(moved, (*moved.shape[: a.ndim - len(axes)], count_of(a, axes)))


@implements(np.median)
def median(a: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
    axes = axes_of(axis, a.ndim)
    rows = sort(merge_axes(_floating(a), axes))
    length, last = size(rows, -1), rows[..., -1]
    middle = np.where(np.isnan(last), last, mean(sliced(rows, -1, (length - 1) // 2, length // 2 + 1), -1))
    return expand_dims(middle, axes if keepdims else ())  # type: ignore[arg-type]


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    """A binary search, unrolled, so `a` needs a fixed length."""
    table, items = promoted(traced(a), traced(v))
    length, position = len(table), np.zeros_like(items, np.int64)
    for bit in reversed(range(length.bit_length())):
        probe = position + (1 << bit)
        entry = table[np.minimum(probe, length) - 1]
        before = (entry < items) | np.isnan(items) & ~np.isnan(entry) if side == "left" else ~(items < entry)
        before = before if side == "left" else before & (np.isnan(items) | ~np.isnan(entry))
        position = np.where(before & (probe <= length), probe, position)
    return position
