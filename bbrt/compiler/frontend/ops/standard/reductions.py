"""Reductions, ArgMax and the softmax family."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from bbrt.compiler.frontend.ops.standard.shapes import chosen_axes, without_axes
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import checked_axis, require
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import BOOL, FLOAT64, FLOATS, INT64
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.contents import symbolic_contents, tensor_of
from bbrt.compiler.primitives.elementwise import absolute, cast, equal, log, logical_or, sqrt, where, widened
from bbrt.compiler.primitives.indexing import arange
from bbrt.compiler.primitives.reductions import find_extreme, log_softmax, reduce, reduce_sum, reduce_to, softmax
from bbrt.compiler.primitives.sizes import sizes_of
from bbrt.compiler.primitives.views import along, reshape
from bbrt.reduction_kinds import Reduction

Fold = Callable[..., Value]  # (x, *centre, kind) -> x reduced over the operator's axes

_ON_SIZES: dict[Reduction, Callable[[Dim, Dim], Dim]] = {
    Reduction.SUM: lambda a, b: a + b,
    Reduction.PRODUCT: lambda a, b: a * b,
    Reduction.MAXIMUM: dims.maximum,
    Reduction.MINIMUM: dims.minimum,
}


def _fold(flags: list[Dim], x: Value, *centre: Value, kind: Reduction) -> Value:
    if not all(isinstance(flag, int) for flag in flags):
        shape = tuple(dims.select(flag, 1, size) for flag, size in zip(flags, x.shape))
        return reduce_to(x, *centre, kind=kind, shape=shape)
    axes = tuple(axis for axis, flag in enumerate(flags) if flag)
    if kind in _ON_SIZES and x.rank == len(axes) == 1 and x.size != 0 and (contents := symbolic_contents([x])):
        return tensor_of([functools.reduce(_ON_SIZES[kind], contents[0])], x.element)
    if kind <= Reduction.MINIMUM and all(x.shape[axis] == 1 for axis in axes):
        return x
    return reduce(x, *centre, kind=kind, axes=axes)


def _flags_of_open_length(axes: Value, rank: int, noop_with_empty_axes: int) -> list[Dim]:
    """For each axis, whether it is reduced, where even the number of `axes` is unknown until the model runs."""
    entries, every = along(axes, 0, 2), arange(0, rank)
    hits = cast(logical_or(equal(entries, every), equal(entries, every - rank)), INT64)
    flags = sizes_of(cast(reduce_sum(hits, [0]), BOOL), 0, 1)
    require(dims.equal(sum(flags), axes.size), "the axes repeat, or are out of range for rank {0}", rank)
    return [dims.select(axes.size, flag, int(not noop_with_empty_axes)) for flag in flags]


def _reduction(name: str, function: Callable[[Fold, Value], Value]) -> None:
    def build(x: Value, axes: Value | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Value:
        flags: list[Dim] = [int(not noop_with_empty_axes)] * x.rank
        count = 0 if noop_with_empty_axes else x.rank
        if axes is not None and keepdims and not isinstance(axes.size, int):
            flags = _flags_of_open_length(axes, x.rank, noop_with_empty_axes)
        elif axes is not None and axes.size != 0:
            flags, count = chosen_axes(axes, x.rank), len(sizes_of(axes))
        y = cast(function(functools.partial(_fold, flags), x), x.element)
        return y if keepdims else reshape(y, without_axes(x.shape, flags, count))

    operator(build, name=name)


def _real(x: Value) -> Value:
    return widened(x) if x.element in FLOATS else cast(x, FLOAT64)


def _log_sum_exp(fold: Fold, x: Value) -> Value:
    x = _real(x)
    peak = fold(x, kind=Reduction.MAXIMUM)
    return where(equal(absolute(peak), math.inf), peak, peak + log(fold(x, peak, kind=Reduction.SUM_OF_EXPONENTIALS)))


_reduction("ReduceSum", lambda fold, x: fold(x, kind=Reduction.SUM))
_reduction("ReduceMean", lambda fold, x: fold(x, kind=Reduction.MEAN))
_reduction("ReduceProd", lambda fold, x: fold(x, kind=Reduction.PRODUCT))
_reduction("ReduceMax", lambda fold, x: fold(x, kind=Reduction.MAXIMUM))
_reduction("ReduceMin", lambda fold, x: fold(x, kind=Reduction.MINIMUM))
_reduction("ReduceL1", lambda fold, x: fold(x, kind=Reduction.SUM_OF_MAGNITUDES))
_reduction("ReduceSumSquare", lambda fold, x: fold(x, kind=Reduction.SUM_OF_SQUARES))
_reduction("ReduceL2", lambda fold, x: sqrt(fold(_real(x), kind=Reduction.SUM_OF_SQUARES)))
_reduction("ReduceLogSum", lambda fold, x: log(fold(_real(x), kind=Reduction.SUM)))
_reduction("ReduceLogSumExp", _log_sum_exp)


def _search(name: str, kind: Reduction) -> None:
    def build(x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
        axis = checked_axis(axis, x.rank)
        y = find_extreme(x, kind=kind, axis=axis, last=bool(select_last_index))
        return y if keepdims else reshape(y, x.shape[:axis] + x.shape[axis + 1 :])

    operator(build, name=name)


_search("ArgMax", Reduction.MAXIMUM)
_search("ArgMin", Reduction.MINIMUM)


def _along_axis(name: str, function: Callable[..., Value]) -> None:
    def build(x: Value, *, axis: int, opset: int) -> Value:
        axis = checked_axis(axis, x.rank)
        if opset >= 13 or all(size == 1 for size in x.shape[axis + 1 :]):
            return function(x, axis=axis)
        rows = reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))  # the axes from `axis` on counted as one
        return reshape(function(rows, axis=axis), x.shape)

    operator(build, name=name)


def _hardmax(x: Value, axis: int) -> Value:
    if x.shape[axis] == 0:
        return x
    places = along(arange(0, x.shape[axis]), axis, x.rank)
    return cast(equal(find_extreme(x, kind=Reduction.MAXIMUM, axis=axis), places), x.element)


_along_axis("Hardmax", _hardmax)
_along_axis("Softmax", softmax)
_along_axis("LogSoftmax", log_softmax)
