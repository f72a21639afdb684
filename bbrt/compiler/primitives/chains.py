"""Encodes element-wise steps as the micro-program that kernels/tensors/elementwise.pyx runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bbrt.chain_functions import Function
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.kernels import kernel_call


class Step(NamedTuple):
    """Sources count the chain's inputs first, then its steps. HOST_RESULT is what an epilogue's own kernel made."""

    function: Function
    element: int
    sources: tuple[int, ...]


HOST_RESULT = -1


def encode(steps: Sequence[Step], input_count: int) -> tuple[list[int], int]:
    """The steps' words, and how many registers they use."""
    last_reader = {source: number for number, step in enumerate(steps) for source in step.sources}
    registers = {HOST_RESULT: input_count} | {index: index for index in range(input_count)}
    count = input_count + 1
    free: list[int] = []
    words: list[int] = []
    for number, step in enumerate(steps):
        if number == len(steps) - 1:
            result = input_count
        elif free:
            result = free.pop()
        else:
            result, count = count, count + 1
        registers[input_count + number] = result
        sources = [registers[source] for source in step.sources]
        words += [int(step.function), step.element, result, *sources, *[sources[0]] * (3 - len(sources))]
        # Freed only now, since a cast to a wider type cannot work in place.
        free += {
            registers[source] for source in step.sources if source >= input_count and last_reader[source] == number
        }
    return words, count


def describe(steps: Sequence[Step]) -> str:
    return " ".join(step.function.name.lower() for step in steps)


def chain(inputs: Sequence[Value], steps: Sequence[Step], result: Type) -> Value:
    words = tuple(encode(steps, len(inputs))[0])
    return kernel_call(
        *inputs, name="elementwise.chain", types=(result,), parameters=words, pure=True, note=describe(steps)
    )[0]
