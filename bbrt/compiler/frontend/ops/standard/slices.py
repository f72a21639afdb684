"""Slice and Split."""

from __future__ import annotations

from bbrt.compiler.frontend.ops.standard.shapes import chosen_axes
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import checked_axes, checked_axis, require, same_size
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.ir.guards import assume
from bbrt.compiler.primitives import views
from bbrt.compiler.primitives.indexing import arange, gather
from bbrt.compiler.primitives.sizes import checked_size, sizes_of

TENSORFLOW_END = 10**9  # what tf2onnx writes for the end of an axis
INT32_END = 2**31 - 1  # as an end, ONNX Runtime takes this for the whole of an axis, however long
FAR = 2**48  # beyond any axis, and small enough that sums of bounds cannot overflow


def _position(bound: Dim, size: Dim) -> Dim:
    """A bound counted from the start. Exporters write the largest or smallest integer for "as far as it goes"."""
    if (
        isinstance(bound, int)
        and abs(bound) >= dims.MAX_AXIS
        and (abs(bound) >= FAR or dims.is_at_most(size, abs(bound)))
    ):
        return size if bound > 0 else -1
    if bound == TENSORFLOW_END and assume(dims.at_most(size, bound)):
        return size
    if dims.bounds(bound)[0] < -FAR:
        bound = dims.maximum(dims.minimum(bound, FAR), -FAR)
    return dims.select(dims.less(bound, 0), bound + size, bound)


def slice_range(x: Value, axis: int, start: Dim, end: Dim, step: Dim) -> Value:
    size = x.shape[axis]
    require(dims.select(step, 1, 0), "a step must not be zero")
    longest = dims.maximum(size, dims.MAX_AXIS)  # a reshaped axis can be longer than an input's
    step = dims.maximum(dims.minimum(step, longest), -longest)
    start, end = dims.maximum(_position(start, size), 0), size if end == INT32_END else _position(end, size)
    forward = dims.maximum(dims.ceiling_divide(dims.minimum(end, size) - start, dims.maximum(step, 1)), 0)
    if dims.is_at_most(1, step):
        return views.slice_axis(x, axis, start, forward, step)
    last = dims.minimum(start, size - 1)
    backward = dims.maximum(dims.ceiling_divide(last - dims.maximum(end, -1), dims.maximum(-step, 1)), 0)
    falling = dims.less(step, 0)
    return gather(
        x, arange(dims.select(falling, last, start), dims.select(falling, backward, forward), step), axis=axis
    )


@operator
def Slice(x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None) -> Value:
    count = len(sizes_of(starts))
    places = sizes_of(axes) if axes else list(range(count))
    columns = [sizes_of(starts), sizes_of(ends), sizes_of(steps) if steps else [1] * count]
    require(all(len(each) == count for each in (places, *columns)), "starts, ends, axes and steps differ in length")
    if axes and not all(isinstance(place, int) for place in places):
        chosen_axes(axes, x.rank)
        for index, whole in enumerate((0, FAR, 1)):
            spread: list[Dim] = [whole] * x.rank
            for place, entry in zip(places, columns[index]):
                spread = [dims.select(place % x.rank - axis, old, entry) for axis, old in enumerate(spread)]
            columns[index] = spread
        places = list(range(x.rank))
    for axis, start, end, step in zip(checked_axes(places, x.rank), *columns):
        x = slice_range(x, axis, start, end, step)
    return x


@operator
def Split(
    x: Value, split: Value | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> list[Value]:
    axis = checked_axis(axis, x.rank)
    total = x.shape[axis]
    if split and split.size != 0:
        sizes = [checked_size(size, "a part's size") for size in sizes_of(split)]
    elif num_outputs is None:
        sizes = [total // outputs] * outputs
    else:
        require(num_outputs == outputs, "num_outputs is {0}, but it has {1} outputs", num_outputs, outputs)
        part = dims.ceiling_divide(total, outputs)
        sizes = [part] * (outputs - 1) + [checked_size(total - part * (outputs - 1), "the last part's size")]
    require(len(sizes) == outputs, "it has {0} sizes for {1} outputs", len(sizes), outputs)
    same_size(total, sum(sizes), "the axis and the sum of its parts")
    return views.split(x, axis, sizes)
