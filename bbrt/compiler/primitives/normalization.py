"""Normalisation to zero mean and unit variance, over any axes."""

from __future__ import annotations

from collections.abc import Sequence

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import primitive
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.graph import Shape, Value
from bbrt.compiler.primitives.elementwise import cast, sqrt, widened
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.reductions import floats_like_first, reduce, reduce_mean, reduced_shape
from bbrt.compiler.primitives.views import broadcast_to, reshape
from bbrt.reduction_kinds import Reduction

SHORT_RUN = 64  # fewer contiguous elements than this are better reduced after the other axes


def first_row_axis(shape: Shape, axes: Sequence[int]) -> int:
    """Where the last unbroken run of `axes` begins. Axes of size 1 do not interrupt it."""
    return 1 + max((axis for axis, size in enumerate(shape) if axis not in axes and size != 1), default=-1)


def outer_axes(shape: Shape, axes: Sequence[int]) -> tuple[int, ...]:
    """Those of `axes` before that run. With none, what is normalised together is one contiguous row."""
    return tuple(axis for axis in axes if axis < first_row_axis(shape, axes) and shape[axis] != 1)


def moments(x: Value, axes: tuple[int, ...], centred: bool = True) -> tuple[Value, Value]:
    """The mean, or zero, and the mean squared distance from it."""
    run = dims.product(x.shape[first_row_axis(x.shape, axes) :])
    first = (outer_axes(x.shape, axes) if dims.is_at_most(run, SHORT_RUN) else ()) or axes
    rest = [axis for axis in axes if axis not in first and x.shape[axis] != 1]

    def finished(partial: Value) -> Value:
        return reduce_mean(partial, rest) if rest else partial

    mean = finished(reduce_mean(x, first)) if centred else constant(0, x.element)
    centre = broadcast_to(mean, reduced_shape(x.shape, first))
    return mean, finished(reduce(x, centre, kind=Reduction.VARIANCE, axes=first))


@primitive(floats_like_first)
def normalize_rows(x: Value, scale: Value, bias: Value, *, axis: int, epsilon: float, centred: bool) -> Value:
    """Normalises the axes from `axis` on. The scale and bias are as long as such a row, or of rank 0 for none."""
    return kernel(
        "normalize.layer", x.type, x=x, scale=scale, bias=bias, first_axis=axis, centred=centred, epsilon=epsilon
    )


@primitive(floats_like_first, follows_layout=True)
def normalize(x: Value, *, axes: tuple[int, ...], epsilon: float, centred: bool = True) -> Value:
    """(x - mean) / sqrt(variance + epsilon). Unless `centred`, the mean counts as zero.

    Multiply and add afterwards for a scale and a bias: they become part of the same kernel.
    """
    wide = widened(x)
    if outer_axes(x.shape, axes):
        mean, variance = moments(wide, axes, centred)
        y = (wide - mean if centred else wide) * (1 / sqrt(variance + epsilon))
    else:
        none = constant(0, wide.element)
        y = normalize_rows(wide, none, none, axis=first_row_axis(x.shape, axes), epsilon=epsilon, centred=centred)
    return cast(y, x.element)


def normalize_groups(x: Value, groups: int, epsilon: float, centred: bool = True) -> Value:
    """Over each group of channels and all later axes. Only the channel axis is split, which works in any layout."""
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return reshape(normalize(grouped, axes=tuple(range(2, grouped.rank)), epsilon=epsilon, centred=centred), x.shape)
