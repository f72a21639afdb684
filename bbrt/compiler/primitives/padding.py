"""Padding and cropping."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import primitive
from bbrt.compiler.ir.checks import require_choice, same_element, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import STRING
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.sizes import checked_size
from bbrt.compiler.primitives.views import reshape, slice_axis
from bbrt.kernels.tensors.padding import MODES

Amounts = tuple[Dim, Dim]  # before and after


def zero(element: int) -> Value:
    return constant("" if element == STRING else 0, element)


def _padded_type(x: Value, fill: Value, *, axes: Sequence[int], amounts: Sequence[Amounts], **_: Any) -> Type:
    shape = list(x.shape)
    for axis, (before, after) in zip(axes, amounts):
        shape[axis] = checked_size(shape[axis] + before + after, "a padded size")
    return Type(same_element(x, fill), shape)


@primitive(_padded_type, follows_layout=True)
def padded(x: Value, fill: Value, *, axes: tuple[int, ...], amounts: tuple[Amounts, ...], mode: str) -> Value:
    """`fill` has one element, and the rank of `x`. Each of `axes` has its pair of `amounts`."""
    befores = {axis: before for axis, (before, _) in zip(axes, amounts)}
    before = [befores.get(axis, 0) for axis in range(x.rank)]
    result = _padded_type(x, fill, axes=axes, amounts=amounts)
    return kernel("padding.pad", result, x=x, fill=fill, mode=MODES[mode], before=before)


def pad(x: Value, amounts: dict[int, Amounts], mode: str = "constant", fill: Value | None = None) -> Value:
    """Pads the axes that `amounts` names, with zeros unless told otherwise. A negative amount crops, first."""
    require_choice("mode", mode, MODES)
    fill = zero(x.element) if fill is None or mode != "constant" else fill
    same_size(fill.size, 1, "the number of constants to pad with and 1")
    left = {}
    for axis, (before, after) in amounts.items():
        start, end = dims.maximum(-before, 0), dims.maximum(-after, 0)
        kept = x.shape[axis] - start - end
        # With a constant, one side may crop away what the other adds, and only the kernel can tell.
        if mode != "constant" or dims.is_at_most(0, kept) or dims.maximum(before, after, 0) == 0:
            x = slice_axis(x, axis, start, checked_size(kept, "a cropped size"))
            before, after = dims.maximum(before, 0), dims.maximum(after, 0)
        if (before, after) != (0, 0):
            left[axis] = (before, after)
    if not left:
        return x
    return padded(x, reshape(fill, (1,) * x.rank), axes=tuple(left), amounts=tuple(left.values()), mode=mode)
