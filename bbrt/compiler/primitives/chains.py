"""Encodes element-wise steps as the micro-program that kernels/tensors/elementwise.pyx runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bbrt.chain_functions import Function
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.epilogue_steps import EpilogueStep, Stage
from bbrt.compiler.primitives.kernels import kernel_call
from bbrt.kernels.arguments import encode_chain


class Step(NamedTuple):
    """Sources count the chain's inputs first, then its steps. KERNEL_RESULT is what an epilogue's own kernel made."""

    function: Function
    element: int
    sources: tuple[int, ...]


KERNEL_RESULT = -1
KERNEL = "elementwise.chain"


class RegisterStep(NamedTuple):
    """result = function(a, b, c), in registers. An operand that the function does not use repeats `a`."""

    function: int
    element: int
    result: int
    a: int
    b: int
    c: int


def assign_registers(steps: Sequence[Step], input_count: int) -> tuple[list[RegisterStep], int]:
    """The steps as the kernel takes them, and how many registers they use."""
    last_reader = {source: number for number, step in enumerate(steps) for source in step.sources}
    registers = {KERNEL_RESULT: input_count} | {index: index for index in range(input_count)}
    count = input_count + 1
    free: list[int] = []
    assigned = []
    for number, step in enumerate(steps):
        if number == len(steps) - 1:
            result = input_count
        elif free:
            result = free.pop()
        else:
            result, count = count, count + 1
        registers[input_count + number] = result
        sources = [registers[source] for source in step.sources]
        a, b, c, *_ = *sources, sources[0], sources[0]
        assigned.append(RegisterStep(int(step.function), step.element, result, a, b, c))
        # Freed only now, since a cast to a wider type cannot work in place.
        free += {
            registers[source] for source in step.sources if source >= input_count and last_reader[source] == number
        }
    return assigned, count


def encode(steps: Sequence[Step], input_count: int) -> tuple[int, ...]:
    """The parameters that end an instruction with this chain."""
    return tuple(encode_chain(assign_registers(steps, input_count)[0]))


def as_epilogue(steps: Sequence[Step]) -> EpilogueStep:
    return EpilogueStep(Stage.CHAIN, " ".join(step.function.name.lower() for step in steps))


def chain(inputs: Sequence[Value], steps: Sequence[Step], result: Type) -> Value:
    """A chain on its own, which is the epilogue of a kernel that does nothing else."""
    parameters, epilogue = encode(steps, len(inputs)), (as_epilogue(steps),)
    return kernel_call(*inputs, name=KERNEL, types=(result,), parameters=parameters, pure=True, epilogue=epilogue)[0]
