"""Puts a kernel's arguments, given by name, in the order in which an instruction holds them."""

from __future__ import annotations

import operator
import struct
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from bbrt._kernels import CHAIN_STEP, Contract

Operand = TypeVar("Operand")
_FLOAT, _INTEGER = struct.Struct("d"), struct.Struct("q")
_step_fields = operator.attrgetter(*CHAIN_STEP)


def encode(blank: object, value: Any) -> list[Any]:
    """The parameters that hold `value` in a field like `blank`. A struct takes a dict, or an object's attributes."""
    if isinstance(blank, float):
        return [*_INTEGER.unpack(_FLOAT.pack(value))]
    if isinstance(blank, dict):
        if isinstance(value, dict):
            return [number for name, field in blank.items() for number in encode(field, value[name])]
        return [number for name, field in blank.items() for number in encode(field, getattr(value, name))]
    if isinstance(blank, list):
        return [number for item in value for number in encode(blank[0], item)]
    if isinstance(value, float):
        raise TypeError(f"expected an integer for a kernel's parameter, found {value}")
    return [value + 0]  # a bool or an enum's member becomes a plain int, and a formula stays


def encode_chain(steps: Sequence[object]) -> list[Any]:
    return [number for step in steps for number in _step_fields(step)]


def arrange(contract: Contract, arguments: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
    """The inputs and the parameters. A kernel that takes an epilogue may also get `chain_inputs` and `chain_steps`."""
    left = dict(arguments)
    if contract.repeated in left:
        left[contract.counter] = len(left[contract.repeated])
    chain_inputs, chain_steps = (), ()
    if contract.takes_epilogue:
        chain_inputs, chain_steps = left.pop("chain_inputs", ()), left.pop("chain_steps", ())
    _expect(left, [*contract.inputs, *contract.parameters])
    inputs = [*(left[name] for name in contract.inputs), *chain_inputs]
    return inputs, encode(contract.parameters, left) + encode_chain(chain_steps)


def arrange_outputs(contract: Contract, outputs: Mapping[str, Operand]) -> list[Operand]:
    _expect(outputs, contract.outputs)
    return [outputs[name] for name in contract.outputs]


def replace_parameter(contract: Contract, parameters: Sequence[Any], name: str, value: object) -> tuple[Any, ...]:
    """For a parameter that does not repeat."""
    start, numbers = contract.start_of(name), encode(contract.parameters[name], value)
    return (*parameters[:start], *numbers, *parameters[start + len(numbers) :])


def input_layouts(contract: Contract, count: int) -> list[str]:
    """Of a call with `count` inputs. Those of its chain may have any."""
    return [*contract.input_layouts, *["strided"] * (count - len(contract.inputs))]


def overwritable_inputs(contract: Contract, count: int) -> list[int]:
    """Of a call with `count` inputs, the places of those whose memory its output may take."""
    names = [*contract.inputs, *["chain_inputs"] * (count - len(contract.inputs))]
    return [place for place, name in enumerate(names) if name in contract.overwrites]


def _expect(given: Mapping[str, object], names: Sequence[str]) -> None:
    if given.keys() != set(names):
        raise TypeError(f"the kernel takes {', '.join(names)}, but was given {', '.join(given)}")
