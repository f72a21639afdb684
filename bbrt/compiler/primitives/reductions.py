"""Reductions, and softmax. Axes count from 0, and a reduced axis stays, with size 1."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import like_first, primitive
from bbrt.compiler.ir.checks import checked_axes, require
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import BOOL, FLOATS, INT32, INT64, computed, limits
from bbrt.compiler.ir.graph import Shape, Type, Value
from bbrt.compiler.primitives.elementwise import cast, clip, widened
from bbrt.compiler.primitives.kernels import kernel
from bbrt.reduction_kinds import Reduction


def reduced_shape(shape: Sequence[Dim], axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def floats_like_first(x: Value, *others: Value, **attributes: object) -> Type:
    require(x.element in FLOATS, "expected floats, found {0}", x)
    return like_first(x)


def _integer_range(x: Value) -> tuple[int, int]:
    return (0, 1) if x.element == BOOL else limits(x.element)


@primitive(lambda x, *centre, kind, shape: Type(x.element, shape))
def reduce_to(x: Value, *centre: Value, kind: Reduction, shape: Shape) -> Value:
    """Reduces the axes on which `shape` is 1, so they need not be known until the model runs."""
    working = INT64 if kind == Reduction.MEAN and computed(x.element) == INT32 else computed(x.element)
    wide, result = cast(x, working), Type(working, shape)
    if centre:
        y = kernel("reduce.centred", result, x=wide, centres=cast(centre[0], working), kind=kind)
    else:
        y = kernel("reduce.fold", result, x=wide, kind=kind)
    narrowed = working != x.element and x.element not in FLOATS
    if narrowed and kind in (Reduction.MAXIMUM, Reduction.MINIMUM) and not dims.is_at_most(1, x.size):
        y = clip(y, *_integer_range(x))  # an empty input gave the wider type's identity
    return cast(y, x.element)


@primitive(lambda x, *centre, kind, axes: Type(x.element, reduced_shape(x.shape, axes)), follows_layout=True)
def reduce(x: Value, *centre: Value, kind: Reduction, axes: tuple[int, ...]) -> Value:
    """VARIANCE and SUM_OF_EXPONENTIALS take a centre, of the result's shape; the latter's is at least the maximum."""
    return reduce_to(x, *centre, kind=kind, shape=reduced_shape(x.shape, axes))


def _reduction(kind: Reduction) -> Callable[[Value, Iterable[int]], Value]:
    """These take axes that may count from the end."""
    return lambda x, axes: reduce(x, kind=kind, axes=tuple(sorted(checked_axes(axes, x.rank))))


reduce_sum = _reduction(Reduction.SUM)
reduce_mean = _reduction(Reduction.MEAN)
reduce_product = _reduction(Reduction.PRODUCT)
reduce_max = _reduction(Reduction.MAXIMUM)
reduce_min = _reduction(Reduction.MINIMUM)


@primitive(lambda x, *, axis, **_: Type(INT64, reduced_shape(x.shape, [axis])), follows_layout=True)
def find_extreme(x: Value, *, kind: Reduction, axis: int, last: bool = False) -> Value:
    """The index of the first, or `last`, MAXIMUM or MINIMUM. NaN beats any number."""
    return kernel("reduce.search", Type(INT64, reduced_shape(x.shape, [axis])), x=widened(x), kind=kind, last=last)


def _softmax(x: Value, axis: int, logarithmic: bool) -> Value:
    wide = widened(x)
    y = kernel("normalize.softmax", wide.type, x=wide, first_axis=axis, end_axis=axis + 1, logarithmic=logarithmic)
    return cast(y, x.element)


@primitive(floats_like_first, follows_layout=True)
def softmax(x: Value, *, axis: int) -> Value:
    return _softmax(x, axis, logarithmic=False)


@primitive(floats_like_first, follows_layout=True)
def log_softmax(x: Value, *, axis: int) -> Value:
    return _softmax(x, axis, logarithmic=True)
