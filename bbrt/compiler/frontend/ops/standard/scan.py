"""Scan, as a loop that gathers one slice of each input per iteration."""

from __future__ import annotations

from collections.abc import Sequence

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import checked_axis, require, same_size
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import STRING
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.control import Body, loop
from bbrt.compiler.primitives.indexing import arange, gather
from bbrt.compiler.primitives.sizes import checked_size, size_of
from bbrt.compiler.primitives.views import concatenate, full, move_axis, reshape


def _one_each(numbers: Sequence[int], count: int, what: str) -> Sequence[int]:
    require(len(numbers) in (0, count), "it has {0} {1} for {2} values", len(numbers), what, count)
    return numbers or [0] * count


def _is_backward(directions: Sequence[int], count: int) -> Sequence[int]:
    require(set(directions) <= {0, 1}, "a direction must be 0 or 1; found {0}", directions)
    return _one_each(directions, count, "directions")


def _common_length(inputs: Sequence[Value], axes: Sequence[int]) -> Dim:
    lengths = [x.shape[checked_axis(axis, x.rank)] for x, axis in zip(inputs, axes)]
    for other in lengths[1:]:
        lengths[0] = same_size(lengths[0], other, "the lengths of the scanned axes")
    return lengths[0]


def _scan(
    body: Body,
    states: Sequence[Value],
    inputs: Sequence[Value],
    axes: Sequence[int],
    backward: Sequence[int],
    length: Dim,
) -> list[Value]:
    def iteration(counter: Value, going: Value, *carried: Value) -> list[Value]:
        places = [tensor_of(length - 1) - counter if reverse else counter for reverse in backward]
        items = [gather(x, place, axis=axis % x.rank) for x, place, axis in zip(inputs, places, axes)]
        return [going, *body(*carried, *items)]

    return loop(tensor_of(length), None, states, iteration, identity=body)


def _scan_batches(
    body: Body, lengths: Value | None, states: Sequence[Value], inputs: Sequence[Value], backward: Sequence[int]
) -> list[Value]:
    """Opset 8 scans axis 1 for each entry of axis 0, and pads what entries shorter than the longest give."""
    batched = [*states, *inputs, *([lengths] if lengths else [])]
    longest, axes = _common_length(inputs, [1] * len(inputs)), [0] * len(batched)

    def entry(*values: Value) -> list[Value]:
        length = checked_size(size_of(values[-1]), "a sequence's length") if lengths else longest
        require(dims.at_most(length, longest), "a sequence's length is {0}, but its axis has {1}", length, longest)
        count = len(states)
        results = _scan(body, values[:count], values[count : count + len(inputs)], axes, backward, length)
        for index, stack in enumerate(results[count:], count):
            blank = "" if stack.element == STRING else 0
            padding = full((dims.maximum(longest - length, 0), *stack.shape[1:]), blank, stack.element)
            results[index] = reshape(concatenate(stack, padding, axis=0), (longest, *stack.shape[1:]))
        return results

    return _scan(entry, [], batched, axes, axes, _common_length(batched, axes))


@operator
def Scan(
    *values: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
    opset: int,
) -> list[Value]:
    given = values[1:] if opset < 9 else values
    require(None not in given, "none of its inputs may be left out")
    require(0 < num_scan_inputs <= len(given), "it cannot scan {0} of {1} inputs", num_scan_inputs, len(given))
    newer = scan_input_axes or scan_input_directions or scan_output_axes or scan_output_directions
    require(not (newer if opset < 9 else directions), "it has an attribute that opset {0} lacks", opset)
    states, inputs = given[:-num_scan_inputs], given[-num_scan_inputs:]
    backward = _is_backward(directions or scan_input_directions, len(inputs))
    if opset < 9:
        return _scan_batches(body, values[0], states, inputs, backward)
    axes = _one_each(scan_input_axes, len(inputs), "input axes")
    length = _common_length(inputs, axes)
    results = _scan(body, states, inputs, axes, backward, length)
    stacks = results[len(states) :]
    output_axes = _one_each(scan_output_axes, len(stacks), "output axes")
    for index, reverse in enumerate(_is_backward(scan_output_directions, len(stacks))):
        stack = gather(stacks[index], arange(length - 1, length, -1), axis=0) if reverse else stacks[index]
        stacks[index] = move_axis(stack, 0, checked_axis(output_axes[index], stack.rank))
    return results[: len(states)] + stacks
