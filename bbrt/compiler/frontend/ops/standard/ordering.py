"""TopK, and running totals."""

from __future__ import annotations

from bbrt.compiler.frontend.ops.standard.shapes import chosen_axes
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import checked_axis, require
from bbrt.compiler.ir.elements import FLOATS
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.indexing import take_along_axis
from bbrt.compiler.primitives.ordering import argsort, cumulative
from bbrt.compiler.primitives.sizes import size_of
from bbrt.compiler.primitives.views import reshape


@operator
def TopK(x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    """Without `sorted` any order will do, so the result is sorted either way."""
    axis = checked_axis(axis, x.rank)
    positions = argsort(x, axis=axis, descending=bool(largest), count=size_of(k))
    return take_along_axis(x, positions, axis=axis), positions


def _running(x: Value, axis: Value, operation: str, exclusive: int, reverse: int) -> Value:
    place, shape = size_of(axis), x.shape
    if not isinstance(place, int):  # whichever axis it turns out to be becomes the middle one of three
        flags = chosen_axes(axis, x.rank)
        sides = [(sum(flags[index + 1 :]), flag, sum(flags[:index])) for index, flag in enumerate(flags)]
        sizes = [dims.product(dims.select(side[part], n, 1) for side, n in zip(sides, shape)) for part in range(3)]
        x, place = reshape(x, sizes), 1
    place = checked_axis(place, x.rank)
    totals = cumulative(x, axis=place, operation=operation, exclusive=bool(exclusive), reverse=bool(reverse))
    return reshape(totals, shape)


@operator
def CumSum(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return _running(x, axis, "sum", exclusive, reverse)


@operator
def CumProd(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return _running(x, axis, "product", exclusive, reverse)


@operator
def LogCumSumExp(x: Value, *, axis: int = 0) -> Value:
    require(x.element in FLOATS, "expected floats, found {0}", x)
    return cumulative(x, axis=checked_axis(axis, x.rank), operation="log_sum_exp")
