"""Pad and CenterCropPad."""

from __future__ import annotations

from collections.abc import Sequence

from bbrt.compiler.frontend.ops.standard.shapes import chosen_axes
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import checked_axes, require
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.padding import pad
from bbrt.compiler.primitives.sizes import checked_size, sizes_of


def _spread(amounts: Sequence[Dim], places: Sequence[Dim], rank: int) -> list[Dim]:
    """An amount for every axis, given those for the axes at `places`, which may be known only at run time."""
    return [
        sum(dims.select(place % rank - axis, 0, amount) for place, amount in zip(places, amounts))
        for axis in range(rank)
    ]


@operator
def Pad(
    x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, *, mode: str = "constant"
) -> Value:
    amounts, places = sizes_of(pads), sizes_of(axes) if axes else range(x.rank)
    require(len(amounts) == 2 * len(places), "expected {0} pads, found {1}", 2 * len(places), len(amounts))
    if axes:
        chosen_axes(axes, x.rank)
    befores, afters = _spread(amounts[: len(places)], places, x.rank), _spread(amounts[len(places) :], places, x.rank)
    fill = cast(value, x.element) if value and value.size != 0 else None  # exporters write "none" as an empty tensor
    return pad(x, dict(enumerate(zip(befores, afters))), mode, fill)


@operator
def CenterCropPad(x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    places, sizes = checked_axes(range(x.rank) if axes is None else axes, x.rank), sizes_of(shape)
    require(len(sizes) == len(places), "expected {0} sizes, found {1}", len(places), len(sizes))
    amounts = {}
    for axis, size in zip(places, sizes):
        growth = checked_size(size) - x.shape[axis]
        before = dims.maximum(growth, 0) // 2 - dims.maximum(-growth, 0) // 2
        amounts[axis] = (before, growth - before)
    return pad(x, amounts)
