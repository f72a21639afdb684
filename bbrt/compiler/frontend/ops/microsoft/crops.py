"""CropAndResize, which is TensorFlow's."""

from __future__ import annotations

from bbrt.compiler.frontend.ops.microsoft.fused import DOMAIN
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, require_choice, same_shape
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import BOOL, INT32
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.elementwise import cast, ceil, equal, floor, less_equal, logical_and, where, widened
from bbrt.compiler.primitives.indexing import INDEXED, arange, as_indices, take
from bbrt.compiler.primitives.sizes import sizes_of
from bbrt.compiler.primitives.views import along, broadcast_to, channels_first, channels_last, reshape, split, stack


def _places(start: Value, end: Value, length: Dim, count: Dim, axis: int) -> tuple[Value, Value]:
    """Where each box samples along `axis` of [box, row, column, 1], in pixels, and whether that is in the image."""
    last, gaps = (cast(tensor_of(size), start.element) for size in (length - 1, dims.maximum(count - 1, 1)))
    steps = along(cast(arange(0, count), start.element), axis, 4)
    places = start * last + steps * ((end - start) * last / gaps)
    places = where(equal(steps, gaps), end * last, places)  # rounding must not push the last one out of the image
    places = where(tensor_of(dims.equal(count, 1), BOOL), (start + end) * 0.5 * last, places)
    inside = logical_and(less_equal(0, places), less_equal(places, last))
    return where(inside, places, 0), inside


@operator(domain=DOMAIN)
def CropAndResize(
    x: Value,
    rois: Value,
    batch_indices: Value,
    crop_size: Value,
    *,
    mode: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Value:
    require_choice("mode", mode.lower(), ("bilinear", "nearest"))
    sizes = sizes_of(crop_size)
    require(x.rank == 4 and len(sizes) == 2, "expected images of rank 4 and two sizes, found {0} and {1}", x, crop_size)
    require(dims.less(0, dims.minimum(*sizes)), "crop_size must be positive, but is {0} by {1}", *sizes)
    boxes, _ = same_shape(rois.shape, (batch_indices.size, 4), "the shape of rois and what batch_indices needs")
    height, width = (dims.maximum(size, 1) for size in sizes)
    top, left, bottom, right = (along(side, 0, 4) for side in split(widened(rois), 1, [1] * 4))
    rows, rows_inside = _places(top, bottom, x.shape[2], height, axis=1)
    columns, columns_inside = _places(left, right, x.shape[3], width, axis=2)
    images, shape = channels_last(widened(x)), (boxes, height, width, x.shape[1])

    def pixels(row: Value, column: Value) -> Value:
        parts = (along(as_indices(batch_indices), 0, 4), row, column)
        coordinates = stack([broadcast_to(cast(part, INT32), (*shape[:3], 1)) for part in parts], 4)
        return take(images, coordinates, follows=(INDEXED, INDEXED, INDEXED, 3), shape=shape)

    def between(before: Value, after: Value, place: Value) -> Value:
        return before + (after - before) * cast(place - floor(place), before.element)

    def along_row(row: Value) -> Value:
        return between(pixels(row, floor(columns)), pixels(row, ceil(columns)), columns)

    if mode.lower() == "nearest":
        y = pixels(floor(rows + 0.5), floor(columns + 0.5))
    else:
        y = between(along_row(floor(rows)), along_row(ceil(rows)), rows)
    y = where(logical_and(rows_inside, columns_inside), y, extrapolation_value)
    return cast(channels_first(reshape(y, shape)), x.element)
