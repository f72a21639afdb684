"""Operators that make constants, read shapes or rearrange axes."""

from __future__ import annotations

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
from bbrt.compiler.primitives.sizes import checked_size, sizes_of, tensor_of
from bbrt.compiler.primitives.views import broadcast_to, concatenate, reshape, transpose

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


def _is_minus_one(entry: Dim) -> Dim:
    return dims.equal(entry, -1)


@operator
def Reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    entries = sizes_of(shape)
    message = f"{{0}} cannot be reshaped to [{', '.join(f'{{{axis + 1}}}' for axis in range(len(entries)))}]"
    sizes = list(entries)
    for axis, entry in enumerate(entries):
        if allowzero:
            continue
        copied = x.shape[axis] if axis < x.rank else 0
        if isinstance(entry, int) or dims.bounds(entry)[0] < -dims.MAX_AXIS:
            require(axis < x.rank or dims.select(entry, 1, 0), message, x, *entries)
            sizes[axis] = dims.select(entry, entry, copied)
        elif entry != copied:  # a computed size is taken as itself, which keeps formulas small
            require(dims.select(entry, 1, dims.equal(copied, 0)), message, x, *entries)
    open_flags = [_is_minus_one(size) if size == -1 or dims.bounds(size)[0] < -dims.MAX_AXIS else 0 for size in sizes]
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
        for size in x.shape:
            require(isinstance(size, int) or dims.select(size - 1, 1, 0), _OPEN_SQUEEZE, x)
        return reshape(x, [size for size in x.shape if size != 1])
    flags = chosen_axes(axes, x.rank)
    for size, flag in zip(x.shape, flags):
        same_size(dims.select(flag, size, 1), 1, "the size of a squeezed axis and 1")
    return reshape(x, without_axes(x.shape, flags, len(sizes_of(axes))))


_OPEN_SQUEEZE = "with no axes given, the rank of {0} squeezed depends on its sizes; fix them with shapes="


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


@operator
def Concat(first: Value, *others: Value, axis: int = 1) -> Value:
    # Exporters start from an empty vector whatever the rank, as PyTorch allows.
    parts = [part for part in (first, *others) if part.shape != (0,)] or [first]
    return concatenate(*parts, axis=checked_axis(axis, parts[0].rank))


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
