"""Operators that make values from positions: Range, OneHot, EyeLike and Trilu."""

from __future__ import annotations

from bbrt.chain_functions import Function
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import checked_axis, require, same_size
from bbrt.compiler.ir.constants import scalar_of
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT32, FLOAT64, FLOATS, INT32, INT64
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.contents import contents_of, tensor_of
from bbrt.compiler.primitives.elementwise import (
    absolute,
    cast,
    ceil,
    clip,
    equal,
    less,
    less_equal,
    maximum,
    operands_of,
    where,
)
from bbrt.compiler.primitives.indexing import arange, choose
from bbrt.compiler.primitives.padding import zero
from bbrt.compiler.primitives.sizes import checked_size, size_of
from bbrt.compiler.primitives.views import along, reshape, split

EXACT = 2**24  # float32 holds every integer up to this


def _scalar(value: Value, what: str) -> Value:
    same_size(value.size, 1, f"the number of elements of {what} and 1")
    return reshape(value, ())


def _whole_number(value: Value) -> Dim | None:
    """A scalar as a size, if it is an integer, or a float that is known to hold one, as exporters count in."""
    if value.element not in FLOATS:
        return size_of(value)
    if (number := scalar_of(value)) is not None:
        return int(number) if abs(number) <= EXACT and number == int(number) else None
    source = operands_of(value, Function.CAST) if value.element in (FLOAT32, FLOAT64) else None
    return size_of(source[0]) if source and contents_of(source[0]) is not None else None


@operator
def Range(start: Value, limit: Value, delta: Value, *, stash_type: int = FLOAT32) -> Value:
    require(stash_type in (FLOAT32, FLOAT64), "stash_type must be float32 or float64")  # float64 serves for both
    first, end, step = map(_whole_number, (start, limit, delta))
    if first is not None and end is not None and step is not None:
        require(dims.select(step, 1, 0), "the delta must not be zero")
        distance = dims.select(dims.less(step, 0), first - end, end - first)
        count = dims.maximum(dims.ceiling_divide(distance, dims.maximum(step, -step, 1)), 0)
        return cast(arange(first, count, step), start.element)
    origin, bound, stride = (cast(_scalar(value, "a bound"), FLOAT64) for value in (start, limit, delta))
    steps = ceil((bound - origin) / stride)
    count = size_of(cast(where(less(absolute(steps), 2.0**62), maximum(steps, 0), -1), INT64))
    require(dims.at_most(0, count), "the bounds must be finite, and the delta must not be zero")
    return cast(cast(arange(0, dims.maximum(count, 0)), FLOAT64) * stride + origin, start.element)


@operator
def OneHot(indices: Value, depth: Value, values: Value, *, axis: int = -1, opset: int) -> Value:
    axis = checked_axis(axis, indices.rank + 1)
    count = checked_size(size_of(cast(depth, INT64)), "the depth")
    same_size(values.size, 2, "the number of values and 2")
    off, on = split(reshape(values, [2]), 0, [1, 1])
    indices = reshape(cast(indices, INT64), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    if opset >= 11:
        indices = where(less(indices, 0), indices + tensor_of(count), indices)
    return choose(equal(indices, along(arange(0, count), axis, indices.rank)), on, off)


def _diagonal_and_columns(x: Value, offset: Value) -> tuple[Value, Value]:
    """For the last two axes: the column at which a diagonal crosses each row, and each column's own number."""
    rows, columns = x.shape[-2:]
    offset = clip(cast(offset, INT64), -(2**62), 2**62)  # so that the sum cannot overflow
    diagonal, numbers = arange(0, rows) + offset, arange(0, columns)
    if dims.is_at_most(columns, dims.MAX_AXIS):  # int32 is the quicker to compare
        diagonal, numbers = cast(clip(diagonal, -1, dims.MAX_AXIS), INT32), cast(numbers, INT32)
    return along(diagonal, 0, 2), along(numbers, 1, 2)


@operator
def EyeLike(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    require(x.rank == 2, "expected a matrix, found {0}", x)
    return cast(equal(*_diagonal_and_columns(x, tensor_of(k))), dtype or x.element)


@operator
def Trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    require(x.rank >= 2, "expected a rank of 2 or more, found {0}", x)
    diagonal, columns = _diagonal_and_columns(x, _scalar(k, "k") if k else tensor_of(0))
    return choose(less_equal(diagonal, columns) if upper else less_equal(columns, diagonal), x, zero(x.element))
