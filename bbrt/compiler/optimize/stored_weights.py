"""Shows rules the small form of lazy weights, through whatever views the model takes of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bbrt.compiler.ir.building import evaluated
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import bit_width, limits
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.primitives.lazy_weights import converted_weights, dequantized_weights
from bbrt.compiler.primitives.quantization import bit_fields
from bbrt.compiler.primitives.views import axis_groups, concatenate, replaced, reshaped, sliced, transposed


def evaluate_lazy_values(graph: Graph) -> None:
    """Widens the weights that no rule has taken."""
    for each in graph.graphs():
        for node in each.nodes:
            node.inputs = [evaluated(value) for value in node.inputs]
        each.outputs = [evaluated(value) for value in each.outputs]


class Quantized(NamedTuple):
    """Weights that are (levels - zeros) * scales + offsets."""

    shape: tuple[int, ...]
    levels: np.ndarray
    bits: int
    lowest: int  # of the levels that their type can hold
    parameters: np.ndarray  # the scales, zeros and offsets, stacked on a new first axis
    blocks: tuple[int, ...]  # how many levels each of those serves on each axis; the last block may be short
    packed_axis: int | None = None  # along which each byte of `levels` holds several, lowest first

    def unpacked(self) -> Quantized:
        """With one level to a byte."""
        axis = self.packed_axis
        if axis is None:
            return self
        fields = _array(bit_fields(constant(np.moveaxis(self.levels, axis, -1)), self.bits))
        return self._replace(levels=np.moveaxis(fields[..., : self.shape[axis]], -1, axis), packed_axis=None)

    def with_block(self, axis: int, block: int) -> Quantized:
        """The same weights in other blocks, each of which lies within a present one."""
        places = np.arange(0, self.shape[axis], block) // self.blocks[axis]
        parameters = self.parameters.take(places, 1 + axis)
        return self._replace(parameters=parameters, blocks=replaced(self.blocks, axis, block))

    def is_uniform(self, axis: int) -> bool:
        return self.blocks[axis] >= self.shape[axis]


def _array(value: Value) -> np.ndarray:
    assert value.constant is not None
    return value.constant


def _as_stored(node: Node) -> Quantized:
    (levels, *parameters), packing = node.inputs, node.attributes["packing"]
    shape = (*_array(levels).shape[:-1], packing.length) if packing else _array(levels).shape
    stacked = np.stack(np.broadcast_arrays(*map(_array, parameters)))
    axes = zip(shape, stacked.shape[1:], node.attributes["blocks"])
    blocks = tuple(size if count == 1 else block for size, count, block in axes)
    if packing:
        return Quantized(shape, _array(levels), packing.bits, 0, stacked, blocks, len(shape) - 1)
    return Quantized(shape, _array(levels), bit_width(levels.element), limits(levels.element)[0], stacked, blocks)


def _transposed(weights: Quantized, *, permutation: tuple[int, ...]) -> Quantized:
    return weights._replace(
        shape=tuple(weights.shape[axis] for axis in permutation),
        levels=weights.levels.transpose(permutation),
        parameters=weights.parameters.transpose(0, *(1 + axis for axis in permutation)),
        blocks=tuple(weights.blocks[axis] for axis in permutation),
        packed_axis=None if weights.packed_axis is None else permutation.index(weights.packed_axis),
    )


def _sliced(weights: Quantized, *, axis: int, start: int, count: int, step: int) -> Quantized:
    weights, end = weights.unpacked(), start + count * step
    block = math.gcd(weights.blocks[axis], start) if step == 1 else 1
    if weights.is_uniform(axis):
        block = count
    return weights._replace(
        shape=replaced(weights.shape, axis, count),
        levels=weights.levels[(*[slice(None)] * axis, slice(start, end, step))],
        parameters=weights.parameters.take(np.arange(start, end, block * step) // weights.blocks[axis], 1 + axis),
        blocks=replaced(weights.blocks, axis, block),
    )


def _blocks_of_run(run: int, sizes: Sequence[int]) -> list[int]:
    """The block on each of these axes, for the longest run of neighbours that divides `run` and tiles them."""
    blocks = []
    for size in reversed(sizes):
        blocks.append(math.gcd(run, size))
        run = run // size if run % size == 0 else 1
    return blocks[::-1]


def _shared_run(weights: Quantized, axes: Sequence[int], new_sizes: Sequence[int]) -> int:
    """How many neighbours share their parameters, in runs that tile both these axes and those that replace them."""
    run = 1
    for axis in reversed(axes):
        run *= weights.shape[axis] if weights.is_uniform(axis) else math.gcd(weights.blocks[axis], weights.shape[axis])
        if not weights.is_uniform(axis):
            break
    while True:
        shorter = math.prod(_blocks_of_run(run, new_sizes))
        shorter = math.prod(_blocks_of_run(shorter, [weights.shape[axis] for axis in axes]))
        if shorter == run:
            return run
        run = shorter


def _reshaped(weights: Quantized, *, shape: tuple[int, ...]) -> Quantized:
    weights, blocks = weights.unpacked(), [1] * len(shape)
    for old, new in axis_groups(weights.shape, shape):
        if len(old) == len(new) == 1:
            blocks[new[0]] = weights.blocks[old[0]]
            continue
        old_sizes, new_sizes = [weights.shape[axis] for axis in old], [shape[axis] for axis in new]
        run = _shared_run(weights, old, new_sizes)
        for axis, block in zip(old, _blocks_of_run(run, old_sizes)):
            weights = weights.with_block(axis, block)
        for axis, block in zip(new, _blocks_of_run(run, new_sizes)):
            blocks[axis] = block
    parameters = weights.parameters.reshape(-1, *(-(-size // block) for size, block in zip(shape, blocks)))
    levels = weights.levels.reshape(shape)
    return weights._replace(shape=shape, levels=levels, parameters=parameters, blocks=tuple(blocks))


def _concatenated(*given: Quantized, axis: int) -> Quantized | None:
    parts = [part.unpacked() for part in given]
    if len({(part.bits, part.levels.dtype) for part in parts}) > 1:
        return None
    for index, size in enumerate(parts[0].shape):
        seams = [part.shape[axis] for part in parts[:-1]] if index == axis else []
        block = math.gcd(*seams, *(part.blocks[index] for part in parts if not part.is_uniform(index))) or size
        parts = [part.with_block(index, block) for part in parts]
    levels = _array(concatenate(*(constant(part.levels) for part in parts), axis=axis))
    parameters = np.concatenate([part.parameters for part in parts], 1 + axis)
    return parts[0]._replace(shape=levels.shape, levels=levels, parameters=parameters)


_VIEWS: dict[object, Callable[..., Quantized | None]] = {
    transposed: _transposed,
    sliced: _sliced,
    reshaped: _reshaped,
    concatenate: _concatenated,
}


def quantized_of(value: Value) -> Quantized | None:
    """The integers that `value` dequantises, if it is lazy and does."""
    node = value.node
    if not value.is_lazy or node is None or node.op is converted_weights:
        return None
    if node.op is dequantized_weights:
        return _as_stored(node)
    sources = [source for each in node.inputs if (source := quantized_of(each))]
    return _VIEWS[node.op](*sources, **node.attributes) if len(sources) == len(node.inputs) else None
