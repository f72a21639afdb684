"""Sampling images at points and over regions. All of these are channels-last, in float32 or float64."""

from __future__ import annotations

from bbrt.compiler.ir.building import primitive
from bbrt.compiler.ir.elements import FLOAT32, FLOAT64, INTEGERS, computed, itemsize
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.kernels import kernel
from bbrt.kernels.images.grid import MODES, PADDINGS, UNITS


def as_floats(x: Value) -> Value:
    """`x` in the smaller float type that holds its values, as far as either does."""
    is_wide = computed(x.element) == FLOAT64 or (x.element in INTEGERS and itemsize(x.element) > 2)
    return cast(x, FLOAT64 if is_wide else FLOAT32)


def _sampled_type(x: Value, points: Value, **_: str) -> Type:
    return Type(x.element, (*points.shape[:2], x.shape[-1]))


@primitive(_sampled_type)
def sampled(x: Value, points: Value, *, mode: str, padding: str, unit: str) -> Value:
    """x [batch, sizes..., channels] at points [batch, count, axes], whose coordinates start with the last axis."""
    choices = dict(mode=MODES[mode], padding=PADDINGS[padding], unit=UNITS[unit])
    return kernel("grid.sample", _sampled_type(x, points), x=x, points=points, **choices)


def _regions_type(x: Value, boxes: Value, *_: Value, bins: tuple[int, int], **__: object) -> Type:
    return Type(x.element, (boxes.shape[0], *bins, x.shape[-1]))


@primitive(_regions_type)
def aligned_regions(
    x: Value,
    boxes: Value,
    images: Value,
    *,
    bins: tuple[int, int],
    scale: float,
    samples: int,
    half_pixel: bool,
    takes_maximum: bool,
) -> Value:
    """Boxes are rows of (left, top, right, bottom), and `images` says which of the batch each lies in."""
    result = _regions_type(x, boxes, bins=bins)
    return kernel(
        "regions.align",
        result,
        x=x,
        boxes=boxes,
        images=images,
        scale=scale,
        samples=samples,
        half_pixel=half_pixel,
        takes_maximum=takes_maximum,
    )


@primitive(_regions_type)
def pooled_regions(x: Value, boxes: Value, *, bins: tuple[int, int], scale: float) -> Value:
    """Boxes are rows of (image, left, top, right, bottom)."""
    return kernel("regions.max_pool", _regions_type(x, boxes, bins=bins), x=x, boxes=boxes, scale=scale)
