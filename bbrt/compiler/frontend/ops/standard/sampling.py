"""GridSample and the grids that feed it, and the operators that take or place patches: DeformConv and Col2Im."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, require_choice, same_shape, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT64, FLOATS, INT64, computed
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.elementwise import cast, widened
from bbrt.compiler.primitives.indexing import arange
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.products import matmul
from bbrt.compiler.primitives.sampling import as_floats, sampled
from bbrt.compiler.primitives.sizes import checked_size, sizes_of
from bbrt.compiler.primitives.views import (
    along,
    broadcast_to,
    channels_first,
    channels_last,
    move_axis,
    reshape,
    split,
    stack,
    transpose,
)
from bbrt.compiler.primitives.windows import Window, output_sizes, windows_of
from bbrt.kernels.images.grid import MODES, PADDINGS


def _positions(count: Dim, element: int) -> Value:
    return cast(arange(0, count), element)


@operator
def GridSample(x: Value, grid: Value, *, mode: str, padding_mode: str = "zeros", align_corners: int = 0) -> Value:
    mode = {"bilinear": "linear", "bicubic": "cubic"}.get(mode, mode)
    require_choice("mode", mode, MODES)
    require_choice("padding_mode", padding_mode, PADDINGS)
    require(x.rank == grid.rank > 2, "expected an image and a grid of one rank over 2, found {0} and {1}", x, grid)
    batch = same_size(x.shape[0], grid.shape[0], "the batch sizes")
    axes = same_size(grid.shape[-1], x.rank - 2, "the grid's last size and the image's spatial rank")
    image = cast(x, FLOAT64) if grid.element == FLOAT64 else as_floats(x)
    points = reshape(cast(grid, image.element), [batch, dims.product(grid.shape[1:-1]), axes])
    unit = "centers" if align_corners else "edges"
    y = sampled(channels_last(image), points, mode=mode, padding=padding_mode, unit=unit)
    return cast(channels_first(reshape(y, [*grid.shape[:-1], x.shape[1]])), x.element)


@operator
def AffineGrid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    """Worked out with the coordinates' axis outermost, so that the rows are long."""
    sizes = [checked_size(each) for each in sizes_of(size)]
    require(len(sizes) in (4, 5), "size must have 4 or 5 elements, found {0}", len(sizes))
    lengths, axes = sizes[2:], len(sizes) - 2
    batch = same_shape(theta.shape, [sizes[0], axes, axes + 1], "theta's shape and what size needs")[0]
    columns = [reshape(part, [batch, axes, *[1] * axes]) for part in split(widened(theta), 2, [1] * (axes + 1))]
    grid = columns.pop()
    for axis, (length, column) in enumerate(zip(lengths, reversed(columns))):
        span = cast(tensor_of(dims.maximum(length - align_corners, 1)), grid.element)
        coordinates = (2 * _positions(length, grid.element) + (not align_corners)) / span - 1
        grid = grid + column * along(coordinates, 2 + axis, axes + 2)
    return cast(channels_last(grid), theta.element)


def _tap_positions(windows: Sequence[Window], counts: Sequence[Dim], element: int) -> Value:
    """Where a plain convolution would read: [position, tap, axis]."""
    taps = np.indices([window.size for window in windows]).reshape(len(windows), -1)
    planes = []
    for axis, (window, count) in enumerate(zip(windows, counts)):
        starts = along(_positions(count, element) * window.stride, axis, len(windows) + 1)
        plane = starts + constant(taps[axis] * window.dilation - window.before, element)
        planes.append(broadcast_to(plane, [*counts, taps.shape[1]]))
    return reshape(stack(planes, len(windows) + 1), [dims.product(counts), taps.shape[1], len(windows)])


@operator
def DeformConv(
    x: Value,
    weights: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    kernel_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    group: int = 1,
    offset_group: int = 1,
) -> Value:
    """Samples each window at its shifted taps, and multiplies the samples by the weights."""
    require(x.rank == weights.rank > 2, "expected input and weights of one rank over 2, found {0} and {1}", x, weights)
    require(min(group, offset_group) > 0, "group and offset_group must be positive")
    window_shape = same_shape(
        weights.shape[2:], kernel_shape or weights.shape[2:], "kernel_shape and the weights' sizes"
    )
    windows = windows_of(x.shape[2:], window_shape, strides, dilations, pads)
    counts, taps = output_sizes(x.shape[2:], windows), math.prod(window.size for window in windows)
    (batch, _, *lengths), (filters, depth), places = x.shape, weights.shape[:2], dims.product(counts)
    channels = same_size(x.shape[1], depth * group, "the channels of the input and the weights")
    require(dims.equal(channels % offset_group + filters % group, 0), "the groups must divide the channels")
    same_shape(offset.shape, [batch, offset_group * taps * len(windows), *counts], "offset's shape and what is needed")

    shifts = move_axis(reshape(widened(offset), [batch * offset_group, taps, len(windows), places]), -1, 1)
    points = shifts + _tap_positions(windows, counts, shifts.element)
    images = channels_last(reshape(widened(x), [batch * offset_group, channels // offset_group, *lengths]))
    images = transpose(images, [0, *range(len(windows), 0, -1), x.rank - 1])  # offsets start with the first axis
    points = reshape(points, [batch * offset_group, places * taps, len(windows)])
    samples = sampled(images, points, mode="linear", padding="zeros", unit="pixels")
    samples = reshape(samples, [batch, offset_group, places, taps, channels // offset_group])
    if mask:
        same_shape(mask.shape, [batch, offset_group * taps, *counts], "mask's shape and what is needed")
        samples = samples * move_axis(reshape(widened(mask), [batch, offset_group, taps, places, 1]), 2, 3)

    rows = move_axis(reshape(move_axis(samples, 1, 3), [batch * places, taps, group, depth]), 2, 0)
    columns = transpose(reshape(widened(weights), [group, filters // group, depth, taps]), [0, 3, 2, 1])
    y = matmul(
        reshape(rows, [group, batch * places, taps * depth]), reshape(columns, [group, taps * depth, filters // group])
    )
    y = reshape(move_axis(y, 0, 1), [batch, *counts, filters])
    if bias:
        same_shape(bias.shape, [filters], "the bias's shape and the count of filters")
        y = y + widened(bias)
    return cast(channels_first(y), x.element)


@operator
def Col2Im(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
) -> Value:
    require(x.rank == 3, "expected an input of rank 3, found {0}", x)
    lengths, block = [checked_size(size) for size in sizes_of(image_shape)], sizes_of(block_shape)
    for size in block:
        require(dims.less(0, size), "block_shape must be positive, found {0}", size)
    block = [dims.maximum(size, 1) for size in block]
    # The block's sizes may arrive at run time, which those of a convolution's window cannot.
    plain = windows_of(lengths, [1] * len(block), strides, dilations, pads)
    windows = [window._replace(size=size) for window, size in zip(plain, block)]  # type: ignore[arg-type]
    counts = [dims.maximum(count, 0) for count in output_sizes(lengths, windows)]
    channels = x.shape[1] // dims.product(block)
    require(dims.equal(channels * dims.product(block), x.shape[1]), "the block does not divide {0} rows", x.shape[1])
    require(
        dims.equal(dims.product(counts), x.shape[2]), "expected {0} blocks, found {1}", dims.product(counts), x.shape[2]
    )
    patches = cast(x, computed(x.element) if x.element in FLOATS else INT64)
    planes = x.shape[0] * channels
    result = Type(patches.element, [planes, *lengths])
    y = kernel("patches.add", result, x=reshape(patches, [planes, *block, *counts]), windows=windows)
    return cast(reshape(y, [x.shape[0], channels, *lengths]), x.element)
