"""Operators that make constants, read shapes or rearrange axes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import broadcast_shapes, checked_axes, checked_axis, require, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT32, INT64, STRING
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.ir.guards import assume, decide
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.sizes import checked_size, sizes_of
from bbrt.compiler.primitives.views import broadcast_to, concatenate, replaced, reshape, transpose

_CONSTANT_ELEMENTS = {"value": None, "sparse_value": None} | {
    f"value_{kind}{plural}": element
    for kind, element in (("float", FLOAT32), ("int", INT64), ("string", STRING))
    for plural in ("", "s")
}


@operator
def Constant(**attributes: Any) -> Value:
    valid = len(attributes) == 1 and attributes.keys() <= _CONSTANT_ELEMENTS.keys()
    require(valid, "expected one value attribute, found {0}", list(attributes))
    ((name, data),) = attributes.items()
    return constant(np.array(data, object) if "string" in name else data, _CONSTANT_ELEMENTS[name])


@operator
def ConstantOfShape(shape: Value, *, value: np.ndarray | None = None) -> Value:
    fill = constant(0, FLOAT32) if value is None else constant(value.reshape(()))
    return broadcast_to(fill, map(checked_size, sizes_of(shape)))


@operator
def Identity(x: Value) -> Value:
    return x


@operator
def Shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return tensor_of(x.shape[start:end])


@operator
def Size(x: Value) -> Value:
    return tensor_of(x.size)


def _is_read_from_data(entry: Dim) -> bool:
    return dims.bounds(entry)[0] < -dims.MAX_AXIS


@operator
def Reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    entries = sizes_of(shape)
    message = f"{{0}} cannot be reshaped to [{', '.join(f'{{{axis + 1}}}' for axis in range(len(entries)))}]"
    sizes = list(entries)
    for axis, entry in enumerate(entries):
        if allowzero:
            continue
        copied = x.shape[axis] if axis < x.rank else 0
        is_computed = isinstance(entry, dims.Formula) and not _is_read_from_data(entry)
        # A computed size is seldom 0 or -1, and taking it as itself keeps formulas small.
        if entry != copied and not (is_computed and assume(dims.select(entry, 1, dims.equal(copied, 0)))):
            sizes[axis] = dims.select(entry, entry, copied)
        if axis >= x.rank and not is_computed:
            require(dims.select(entry, 1, 0), message, x, *entries)
    open_flags = [
        dims.equal(size, -1) if _is_read_from_data(size) or not assume(dims.at_most(0, size)) else 0 for size in sizes
    ]
    if any(flag != 0 for flag in open_flags):
        known = dims.product(dims.select(flag, 1, size) for flag, size in zip(open_flags, sizes))
        count = sum(open_flags)
        require(dims.select(count, dims.both(known, dims.equal(count, 1)), 1), message, x, *entries)
        sizes = [dims.select(flag, dims.floor_divide(x.size, known), size) for flag, size in zip(open_flags, sizes)]
    for size in sizes:
        require(dims.at_most(0, size), message, x, *entries)
    require(dims.equal(x.size, dims.product(sizes)), message, x, *entries)
    return reshape(x, [size if size in x.shape else dims.maximum(size, 0) for size in sizes])


@operator
def Flatten(x: Value, *, axis: int) -> Value:
    axis = axis if axis == x.rank else checked_axis(axis, x.rank)
    return reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


def chosen_axes(axes: Value, rank: int) -> list[Dim]:
    """For each axis, whether it is among `axes`, which may be known only at run time."""
    entries = sizes_of(axes)
    if all(isinstance(entry, int) for entry in entries):
        return [int(axis in checked_axes(entries, rank)) for axis in range(rank)]
    flags = [sum(dims.equal(entry, axis) + dims.equal(entry, axis - rank) for entry in entries) for axis in range(rank)]
    distinct = sum(dims.minimum(flag, 1) for flag in flags)
    require(dims.equal(distinct, len(entries)), "the axes repeat, or are out of range for rank {0}", rank)
    return flags


def _pick(sizes: Sequence[Dim], index: Dim) -> Dim:
    picked: Dim = 1
    for position, size in enumerate(sizes):
        picked = dims.select(index - position, picked, size)
    return picked


def without_axes(shape: Sequence[Dim], flags: Sequence[Dim], count: int) -> list[Dim]:
    """`shape` less the `count` axes whose flags are 1."""
    kept: list[Dim] = [1] * (len(shape) - count)
    for axis, (size, flag) in enumerate(zip(shape, flags)):
        place = axis - sum(flags[:axis])
        kept = [dims.select(flag, old, dims.select(place - index, old, size)) for index, old in enumerate(kept)]
    return kept


@operator
def Squeeze(x: Value, axes: Value | None = None) -> Value:
    if axes is None or axes.size == 0:
        dropped = [decide(dims.equal(size, 1), "which axes have size 1", guess=0) for size in x.shape]
        for size, is_dropped in zip(x.shape, dropped):
            if is_dropped:
                same_size(size, 1)
        return reshape(x, [size for size, is_dropped in zip(x.shape, dropped) if not is_dropped])
    flags = chosen_axes(axes, x.rank)
    for size, flag in zip(x.shape, flags):
        same_size(dims.select(flag, size, 1), 1, "the size of a squeezed axis and 1")
    return reshape(x, without_axes(x.shape, flags, len(sizes_of(axes))))


@operator
def Unsqueeze(x: Value, axes: Value) -> Value:
    flags = chosen_axes(axes, x.rank + len(sizes_of(axes)))
    return reshape(
        x, [dims.select(flag, 1, _pick(x.shape, axis - sum(flags[:axis]))) for axis, flag in enumerate(flags)]
    )


@operator
def Transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return transpose(x, reversed(range(x.rank)) if perm is None else perm)


@operator
def Expand(x: Value, shape: Value) -> Value:
    return broadcast_to(x, broadcast_shapes(x.shape, map(checked_size, sizes_of(shape))))


def _like_filled_parts(parts: Sequence[Value], axis: int) -> list[Value]:
    """The parts, where those that may be empty along `axis` take their other sizes from the first that is not."""
    lengths = [part.shape[axis] for part in parts]
    shape: list[Dim] = []
    for index, sizes in enumerate(zip(*(part.shape for part in parts))):
        sizes = tuple(map(dims.resolve, sizes))
        if index == axis or len(set(sizes)) == 1:
            shape.append(sizes[0])
            continue
        message = f"the sizes of axis {index} must be equal, but are {{0}} and {{1}}"
        for length, size in zip(lengths[1:], sizes[1:]):
            require(dims.select(dims.both(lengths[0], length), dims.equal(sizes[0], size), 1), message, sizes[0], size)
        if all(assume(dims.equal(sizes[0], size)) for size in sizes[1:]):
            shape.append(functools.reduce(same_size, sizes))
            continue
        filled = sizes[0]
        for length, size in reversed(list(zip(lengths, sizes))):
            filled = dims.select(length, size, filled)
        for length, size in zip(lengths, sizes):
            require(dims.select(length, dims.equal(filled, size), 1), message, filled, size)
        shape.append(filled)
    return [reshape(part, replaced(shape, axis, part.shape[axis])) for part in parts]


def join(parts: Sequence[Value], axis: int) -> Value:
    """Concatenates. As in ONNX Runtime, an empty part may have any other sizes, or be a vector whatever the rank."""
    rank = max(part.rank for part in parts)
    axis = checked_axis(axis, rank)
    for part in parts:
        if part.rank != rank:
            require(dims.equal(part.size, 0), "expected parts of rank {0}, found {1}", rank, part)
    return concatenate(*_like_filled_parts([part for part in parts if part.rank == rank], axis), axis=axis)


@operator
def Concat(first: Value, *others: Value, axis: int = 1) -> Value:
    return join([first, *others], axis)


@operator
def Tile(x: Value, repeats: Value) -> Value:
    counts = [checked_size(count, "a repeat") for count in sizes_of(repeats)]
    require(len(counts) == x.rank, "{0} needs {1} repeats, but has {2}", x, x.rank, len(counts))
    pairs = [[(1, count)] * (count != 1) + [(size, size)] * (size != 1) for count, size in zip(counts, x.shape)]
    spread = [pair for axis in pairs for pair in axis]
    tiled = broadcast_to(reshape(x, [before for before, _ in spread]), [after for _, after in spread])
    return reshape(tiled, [count * size for count, size in zip(counts, x.shape)])


def _divided(size: Dim, divisor: int) -> Dim:
    require(divisor > 0 and dims.equal(size % divisor, 0), "a size of {0} does not divide by {1}", size, divisor)
    return size // divisor


@operator
def DepthToSpace(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    require(x.rank == 4 and mode in ("DCR", "CRD"), "expected rank 4 and DCR or CRD, found {0} and {1}", x, mode)
    batch, depth, height, width = x.shape
    channels, block = _divided(depth, blocksize**2), (blocksize, blocksize)
    blocks = reshape(x, (batch, *((*block, channels) if mode == "DCR" else (channels, *block)), height, width))
    moved = transpose(blocks, (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
    return reshape(moved, (batch, channels, height * blocksize, width * blocksize))


@operator
def SpaceToDepth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    require(x.rank == 4 and mode in ("DCR", "CRD"), "expected rank 4 and DCR or CRD, found {0} and {1}", x, mode)
    batch, channels = x.shape[:2]
    height, width = (_divided(size, blocksize) for size in x.shape[2:])
    blocks = reshape(x, (batch, channels, height, blocksize, width, blocksize))
    moved = transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape(moved, (batch, channels * blocksize**2, height, width))
