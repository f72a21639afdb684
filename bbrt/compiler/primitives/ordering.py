"""What depends on the order along an axis: sorting, and running totals."""

from __future__ import annotations

from typing import Any

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import like_first, primitive
from bbrt.compiler.ir.checks import checked_axis, require
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOATS, INT64
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import cast, widened
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.sizes import checked_size
from bbrt.compiler.primitives.views import move_axis, replaced
from bbrt.kernels.tensors.cumulative import OPERATIONS


def _order_type(x: Value, *, axis: int, count: Dim, **_: Any) -> Type:
    return Type(INT64, replaced(x.shape, axis, count))


@primitive(_order_type, follows_layout=True)
def ordered(x: Value, *, axis: int, count: Dim, descending: bool) -> Value:
    rows = move_axis(widened(x), axis, -1)
    order = kernel("sorting.order", Type(INT64, (*rows.shape[:-1], count)), x=rows, descending=descending)
    return move_axis(order, -1, axis)


def argsort(x: Value, *, axis: int = -1, descending: bool = False, count: Dim | None = None) -> Value:
    """The positions that sort `x`, or the first `count` of them. Equal values keep their order, and NaN is largest."""
    axis = checked_axis(axis, x.rank)
    size = x.shape[axis]
    count = size if count is None else checked_size(count, "the number of elements to keep")
    require(dims.at_most(count, size), "an axis of size {0} has no {1} elements to keep", size, count)
    return ordered(x, axis=axis, count=count, descending=descending)


@primitive(like_first, follows_layout=True)
def cumulative(x: Value, *, axis: int, operation: str, exclusive: bool = False, reverse: bool = False) -> Value:
    """The running "sum", "product" or "log_sum_exp" along an axis counted from 0."""
    wide = widened(x) if x.element in FLOATS else cast(x, INT64)
    code = OPERATIONS[operation]
    y = kernel("cumulative.scan", wide.type, x=wide, axis=axis, operation=code, exclusive=exclusive, reverse=reverse)
    return cast(y, x.element)
