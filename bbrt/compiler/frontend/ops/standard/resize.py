"""Resize, and the Upsample that it replaced."""

from __future__ import annotations

import math
from collections.abc import Sequence

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import checked_axes, require, require_choice, same_size
from bbrt.compiler.ir.constants import constant, scalar_of
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT32, FLOAT64, INT64, UINT8
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.resizing import CROP, Method, Scaling, resized, saturated
from bbrt.compiler.primitives.sampling import as_floats
from bbrt.compiler.primitives.sizes import checked_size, sizes_of
from bbrt.compiler.primitives.views import full, split, with_rank
from bbrt.kernels.images.resize import MODES, ROUNDINGS, TRANSFORMS

POLICIES = ("stretch", "not_larger", "not_smaller")


def _require_count(vector: Value, count: int, name: str) -> None:
    require(vector.rank == 1, "{0} must be a vector, found {1}", name, vector)
    same_size(vector.size, count, f"the length of {name} and what the axes need")


def _by_scales(lengths: Sequence[Dim], scales: Value) -> list[Scaling]:
    _require_count(scales, len(lengths), "scales")
    if scales.constant is None:
        sizes = sizes_of(cast(cast(tensor_of(lengths), FLOAT32) * scales, INT64))
        return [Scaling(checked_size(size, "a size times its scale")) for size in sizes]
    factors = scales.constant.tolist()
    require(all(0 < factor < math.inf for factor in factors), "scales must be greater than 0, found {0}", factors)
    return [Scaling(dims.scale(length, factor)) for length, factor in zip(lengths, factors)]


def _by_sizes(lengths: Sequence[Dim], sizes: Value, policy: str) -> list[Scaling]:
    _require_count(sizes, len(lengths), "sizes")
    ratios = [(checked_size(size), length) for size, length in zip(sizes_of(sizes), lengths)]
    if policy == "stretch":
        return [Scaling(ratio[0], ratio) for ratio in ratios]
    top, bottom = ratios[0]
    for size, length in ratios[1:]:
        order = (size * bottom, top * length) if policy == "not_larger" else (top * length, size * bottom)
        top, bottom = dims.select(dims.less(*order), size, top), dims.select(dims.less(*order), length, bottom)
    return [Scaling((2 * top * length + bottom) // dims.maximum(2 * bottom, 1), (top, bottom)) for length in lengths]


def _resize(
    x: Value,
    axes: Sequence[int],
    scalings: list[Scaling],
    scales: Value | None,
    roi: Value | None,
    method: Method,
) -> Value:
    count = len(axes)
    factors = split(scales or full([count], 1, FLOAT32), 0, [1] * count)
    corners = split(cast(roi, FLOAT64) if roi else constant([0] * count + [1] * count, FLOAT64), 0, [1] * 2 * count)
    changed: dict[int, Scaling] = {}
    numbers = []
    for axis, scaling, *own in zip(axes, scalings, factors, corners, corners[count:]):
        top, bottom = scaling.ratio or (1, 1)
        if top != bottom or [scalar_of(number) for number in own] != [1, 0, 1]:
            changed[axis] = scaling
            numbers += [with_rank(number, x.rank) for number in own]
    if not changed:
        return x
    source = x if method.mode == "nearest" or x.element == UINT8 else as_floats(x)
    y = resized(source, *numbers, axes=tuple(changed), scalings=tuple(changed.values()), method=method)
    return y if source is x else saturated(y, x.element)


@operator
def Upsample(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    require_choice("mode", mode, ("nearest", "linear"))
    return _resize(x, range(x.rank), _by_scales(x.shape, scales), scales, None, Method(mode, rounding="by_direction"))


@operator
def Resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    opset: int,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    exclude_outside: int = 0,
    cubic_coeff_a: float = -0.75,
    extrapolation_value: float = 0.0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    if opset < 11:  # the second input is the scales
        require(roi is not None, "it lacks 'scales'")
        return Upsample(x, roi, mode=mode)
    require_choice("mode", mode, MODES)
    require_choice("coordinate_transformation_mode", coordinate_transformation_mode, TRANSFORMS)
    require_choice("nearest_mode", nearest_mode, [name for name in ROUNDINGS if name != "by_direction"])
    require_choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, POLICIES)
    axes = checked_axes(axes or range(x.rank), x.rank)
    lengths = [x.shape[axis] for axis in axes]
    roi, scales, sizes = (given if given and given.size != 0 else None for given in (roi, scales, sizes))
    if scales and sizes:  # opset 11 cannot leave scales out, and asks for an empty tensor
        require(dims.equal(scales.size, 0), "it takes scales or sizes, not both")
        scales = None
    if sizes:
        scalings = _by_sizes(lengths, sizes, keep_aspect_ratio_policy)
    else:
        require(scales is not None, "it needs scales or sizes")
        scalings = _by_scales(lengths, scales)  # type: ignore[arg-type]
    if roi and coordinate_transformation_mode == CROP:
        _require_count(roi, 2 * len(axes), "roi")
    else:
        roi = None
    method = Method(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        antialias,
        exclude_outside,
        cubic_coeff_a,
        extrapolation_value,
    )
    return _resize(x, axes, scalings, scales, roi, method)
