"""Resizing. Each axis gets a table of taps, which is a constant where its sizes are fixed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import primitive
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import BOOL, FLOAT32, FLOAT64, INT64, INTEGERS, UINT8
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import cast, clip, round_to_even, where
from bbrt.compiler.primitives.indexing import gather
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.views import along, concatenate, replaced, reshape, with_rank
from bbrt.kernels.images.resize import MODES, ROUNDINGS, TRANSFORMS

CROP = "tf_crop_and_resize"


class Method(NamedTuple):
    mode: str = "nearest"
    transform: str = "asymmetric"
    rounding: str = "floor"
    antialias: int = 0
    exclude_outside: int = 0
    cubic_a: float = -0.75
    outside: float = 0.0  # what a crop gives beyond the input


class Scaling(NamedTuple):
    """One axis: its new size, and its scale as an exact ratio, where a float factor does not give that."""

    size: Dim
    ratio: tuple[Dim, Dim] | None = None


class Table(NamedTuple):
    indices: Value  # [position, tap]
    weights: Value
    outside: Value  # [position]


def table_of(length: Dim, scaling: Scaling, method: Method, numbers: Sequence[Value] = ()) -> Table:
    factor, *crop = [reshape(number, [1]) for number in numbers] or [constant(1, FLOAT32), constant([0, 1], FLOAT64)]
    taps: Dim = 1 << MODES[method.mode]
    if method.antialias and method.mode != "nearest":
        numerator, denominator = scaling.ratio or (scaling.size, length)
        taps = dims.maximum(taps, dims.ceiling_divide(taps * denominator, dims.maximum(numerator, 1)))
    numerator, denominator = scaling.ratio or (1, 1)
    shape = scaling.size, taps
    indices, weights, outside = kernel(
        "resize.taps",
        {"indices": Type(INT64, shape), "weights": Type(FLOAT64, shape), "outside": Type(BOOL, [scaling.size])},
        factor=factor,
        crop=concatenate(*crop, axis=0),
        length=length,
        numerator=numerator,
        denominator=denominator,
        mode=MODES[method.mode],
        transform=TRANSFORMS[method.transform],
        rounding=ROUNDINGS[method.rounding],
        antialias=method.antialias,
        exclude_outside=method.exclude_outside,
        cubic_a=method.cubic_a,
    )
    return Table(indices, weights, outside)


def _resize_pair(x: Value, axis: int, down: Table | None, across: Table) -> Value:
    """Resizes `axis`, and the one before it if that has a table."""
    shape = replaced(x.shape, axis, across.indices.shape[0])
    if axis == 0:
        return reshape(_resize_pair(with_rank(x, x.rank + 1), 1, None, across), shape)
    down = down or table_of(x.shape[axis - 1], Scaling(x.shape[axis - 1]), Method())
    shape = replaced(shape, axis - 1, down.indices.shape[0])
    channels = [dims.product(x.shape[axis + 1 :])] if axis < x.rank - 1 else []
    y = kernel(
        "resize.images",
        Type(x.element, [*shape[: axis + 1], *channels]),
        x=reshape(x, [*x.shape[: axis + 1], *channels]),
        down_indices=down.indices,
        down_weights=down.weights,
        across_indices=across.indices,
        across_weights=across.weights,
        has_channels=bool(channels),
    )
    return reshape(y, shape)


def saturated(x: Value, element: int) -> Value:
    """Cubic filters overshoot, so integers are clamped as well as rounded."""
    if element in INTEGERS:
        limits = np.iinfo(constant(0, element).dtype)
        highest = limits.max if limits.bits < 64 else math.nextafter(limits.max, 0)
        x = clip(round_to_even(x), float(limits.min), float(highest))
    return cast(x, element)


def _resized_type(x: Value, *_: Value, axes: Sequence[int], scalings: Sequence[Scaling], method: Method) -> Type:
    sizes = {axis: scaling.size for axis, scaling in zip(axes, scalings)}
    return Type(x.element, [sizes.get(axis, size) for axis, size in enumerate(x.shape)])


@primitive(_resized_type, follows_layout=True)
def resized(x: Value, *numbers: Value, axes: Sequence[int], scalings: Sequence[Scaling], method: Method) -> Value:
    """Of float32, float64 or uint8, or of any type for the mode "nearest".

    Each axis has three `numbers`, of one element and of x's rank: a float32 factor, and a crop's float64 start and end.
    """
    takes_one_step = max(axes) - min(axes) <= 1 and method.transform != CROP
    if x.element == UINT8 and method.mode != "nearest" and not takes_one_step:  # bytes are rounded once, at the end
        return saturated(resized(cast(x, FLOAT32), *numbers, axes=axes, scalings=scalings, method=method), UINT8)
    tables = {
        axis: table_of(x.shape[axis], scaling, method, numbers[3 * index : 3 * index + 3])
        for index, (axis, scaling) in enumerate(zip(axes, scalings))
    }
    waiting = dict(sorted(tables.items()))
    while waiting:
        axis, table = waiting.popitem()
        if x.element in (FLOAT32, FLOAT64, UINT8):
            x = _resize_pair(x, axis, waiting.pop(axis - 1, None), table)
        else:
            x = gather(x, reshape(table.indices, table.outside.shape), axis=axis)
    if method.transform == CROP:
        for axis, table in tables.items():
            x = where(along(table.outside, axis, x.rank), method.outside, x)
    return x
