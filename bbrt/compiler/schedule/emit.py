"""Turns a schedule into a program: numbers its regions and registers, and encodes its instructions."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.constants import contiguous
from bbrt.compiler.ir.dims import Dim, Symbol
from bbrt.compiler.ir.elements import OBJECT, STRING, itemsize
from bbrt.compiler.ir.graph import Shape, Value
from bbrt.compiler.ir.interface import Interface, public_shape
from bbrt.compiler.schedule.actions import DECLARE, Action, HostCall, Parameter, Schedule, Scope, Stack, Stretch
from bbrt.compiler.schedule.buffers import Buffer, Storage
from bbrt.compiler.schedule.needs import Placed, find_needs
from bbrt.compiler.schedule.registers import Registers
from bbrt.compiler.schedule.strides import View
from bbrt.program import Port, Program

ALIGNMENT = 64  # a cache line, and the widest vector
MAX_WRITERS = 64  # of one buffer that a reader is shown to depend on, so that the list of flows stays linear
Key = TypeVar("Key", bound=Hashable)


def _index(table: dict[Key, int], key: Key) -> int:
    return table.setdefault(key, len(table))


def _actions_of(stretch: Stretch) -> list[Action]:
    return [*stretch.requirements.values(), *(action for action in stretch.actions if action.kernel != DECLARE)]


class Emitter:
    def __init__(self, schedule: Schedule, interface: Interface) -> None:
        self.schedule, self.registers = schedule, Registers()
        self.defaults = {value: Buffer(constant=contiguous(array)) for value, array in interface.defaults.items()}
        read = [view.buffer for stretch in schedule.stretches for action in stretch.actions for view in action.inputs]
        self.constants = {each: each.constant for each in [*read, *self.defaults.values()] if each.constant is not None}
        self.regions = {buffer: number for number, buffer in enumerate(self.constants)}
        self.kernels: dict[str, int] = {}
        self.messages: dict[str, int] = {}
        self.strings: dict[str, int] = {}
        self.host_calls: dict[HostCall, int] = {}
        self.offsets: dict[Buffer, int] = {}  # registers, as are the heights
        self.heights: dict[Stack, int] = {}
        self.output_axes: dict[Buffer, tuple[int, ...]] = {}
        self.type_names: dict[tuple[int, Shape], str] = {}
        self.code: list[int] = []
        self.sources: list[str] = []
        self.listing: list[str] = []
        self.positions: dict[Stretch, int] = {}
        position = 0
        for stretch in schedule.stretches:
            self.positions[stretch] = position
            position += 1 + len(_actions_of(stretch))

    def region(self, buffer: Buffer) -> int:
        buffer = buffer.alias or buffer
        return _index(self.regions, buffer.stack or buffer)

    def operand(self, view: View) -> list[int]:
        registers, buffer = self.registers, view.buffer.alias or view.buffer
        offset = self.offsets[buffer] if buffer.stack else registers.constant(0)
        if view.offset != 0:
            offset = registers.apply("add", offset, registers.of(view.offset * itemsize(view.element)))
        sizes = registers.of_each(view.shape + view.strides)
        return [view.element, self.region(buffer), offset, len(view.shape), *sizes]

    def parameter(self, item: Parameter) -> int:
        registers = self.registers
        match item:
            case int():
                return registers.constant(int(item))
            case Stack():
                return self.heights[item]
            case Symbol():
                return registers.constant(registers.symbol(item))
            case Stretch():
                return registers.constant(self.positions[item])
            case str():
                return registers.constant(_index(self.messages, item))
            case HostCall():
                return registers.constant(_index(self.host_calls, item))
        return registers.of(item)

    def instruction(self, action: Action) -> list[int]:
        operands = [number for view in (*action.inputs, *action.outputs) for number in self.operand(view)]
        counts = len(action.inputs), len(action.outputs), len(action.parameters)
        return [_index(self.kernels, action.kernel), *counts, *operands, *map(self.parameter, action.parameters)]

    def line(self, action: Action) -> str:
        if action.kernel == "require":
            return f"require {action.parameters[0]}"
        input_name = self.region_name if action.kernel in ("allocate", "free", "move") else self.type_name
        output_name = self.region_name if action.kernel == "append" else input_name
        parts = [action.kernel, *map(input_name, action.inputs)]
        if action.outputs:
            parts += ["->", *map(output_name, action.outputs)]
        if action.kernel in ("jump", "loop"):
            parts += [f"to {self.positions[item]}" for item in action.parameters if isinstance(item, Stretch)]
        if action.note:
            parts.append(f"({action.note})")
        return " ".join(parts)

    def region_name(self, view: View) -> str:
        return f"r{self.region(view.buffer)}"

    def type_name(self, view: View) -> str:
        key = view.element, view.shape
        name = self.type_names.get(key)
        if name is None:
            name = self.type_names[key] = repr(view)
        return name

    def lay_out(self, stack: Stack) -> None:
        registers = self.registers
        ends: dict[Buffer, int] = {}
        sizes: dict[Dim, int] = {}
        for buffer, below in stack.below.items():
            self.offsets[buffer] = registers.combine("max", [ends[other] for other in below] or [registers.constant(0)])
            size = sizes.get(buffer.size)
            if size is None:
                size = registers.of(dims.ceiling_divide(buffer.size, ALIGNMENT) * ALIGNMENT)
                if len(self.schedule.outputs) > 1:  # nothing checks the sizes of an instruction that is skipped
                    size = registers.apply("max", size, registers.constant(0))
                sizes[buffer.size] = size
            ends[buffer] = registers.apply("add", self.offsets[buffer], size)
        covered = {other for below in stack.below.values() for other in below}
        self.heights[stack] = registers.combine("max", [end for buffer, end in ends.items() if buffer not in covered])

    def reservations(self) -> list[int]:
        """The (region, bytes) pairs of the first `bind`."""
        registers, schedule = self.registers, self.schedule
        outputs = [view.buffer for view in schedule.outputs if view.buffer.storage is Storage.GIVEN]
        sizes = {buffer: registers.of(buffer.size) for buffer in outputs}
        sizes |= {stack.whole: self.heights[stack] for stack in schedule.reserved}
        return [number for buffer, size in sizes.items() for number in (registers.constant(self.region(buffer)), size)]

    def stretch(self, stretch: Stretch) -> None:
        registers, actions = self.registers, _actions_of(stretch)
        first_step = len(registers.steps)
        for stack in stretch.stacks:
            self.lay_out(stack)
        reserved = self.reservations() if stretch.number == 0 else []
        instructions = [self.instruction(action) for action in actions]
        if stretch.number in (0, len(self.positions) - 1):
            for view in self.schedule.outputs:
                if (view.buffer.storage is Storage.GIVEN) == (stretch.number == 0):
                    self.output_axes[view.buffer] = tuple(map(registers.of, view.shape))
        steps = [registers.constant(first_step), registers.constant(len(registers.steps))]
        self.code += [_index(self.kernels, "bind"), 0, 0, len(steps + reserved), *steps, *reserved]
        self.code += [number for instruction in instructions for number in instruction]
        self.sources += ["", *(", ".join(action.sources) for action in actions)]
        self.listing += ["bind", *map(self.line, actions)]

    def input_port(self, value: Value, view: View, interface: Interface) -> Port:
        region = self.region(view.buffer)
        default = self.region(self.defaults[value]) if value in self.defaults else -1
        declared = interface.axes[value]
        shape = [size if isinstance(found, int) else found for size, found in zip(declared, value.shape)]
        axes = tuple(map(self.registers.of, declared))
        return Port(value.name, value.element, public_shape(shape), region, axes, default, container=value.container)

    def output_ports(self, names: Sequence[str]) -> list[Port]:
        ports = []
        for name, view, container in zip(names, self.schedule.outputs, self.schedule.containers):
            late = view.buffer.storage is not Storage.GIVEN or view.element in (OBJECT, STRING)
            region, axes = self.region(view.buffer), self.output_axes[view.buffer]
            ports.append(Port(name, view.element, public_shape(view.shape), region, axes, -1, late, container))
        for each in self.schedule.extensions:
            extends = each.input, each.axis, self.registers.symbol(each.capacity)
            ports[each.output] = ports[each.output]._replace(extends=extends)
        return ports

    def stored(self, array: np.ndarray) -> np.ndarray:
        if array.dtype != object:
            return array
        return np.array([_index(self.strings, text) for text in array.flat], np.int64).reshape(array.shape)


def emit(schedule: Schedule, interface: Interface) -> Program:
    emitter = Emitter(schedule, interface)
    registers = emitter.registers
    inputs = [emitter.input_port(value, view, interface) for value, view in zip(interface.inputs, schedule.inputs)]
    known: dict[Scope | None, int] = {None: len(registers.computed)}  # how many results each scope may rely on
    for stretch in schedule.stretches:
        registers.forget_after(known.get(stretch.scope, known[stretch.scope.outer]))
        emitter.stretch(stretch)
        known[stretch.scope] = len(registers.computed)
    outputs = emitter.output_ports(interface.output_names)
    constants = [emitter.stored(array) for array in emitter.constants.values()]
    instructions = [(each, action) for each in schedule.stretches for action in (Action("bind"), *_actions_of(each))]
    return Program(
        inputs=inputs,
        outputs=outputs,
        kernels=list(emitter.kernels),
        code=np.array(emitter.code, np.int64),
        registers=np.array(registers.values, np.int64),
        steps=np.array(registers.steps, np.int64).reshape(-1, 5),
        constants=constants,
        region_count=len(emitter.regions),
        strings=list(emitter.strings),
        messages=list(emitter.messages),
        host_calls=[(call.name, call.keywords) for call in emitter.host_calls],
        sources=emitter.sources,
        listing=emitter.listing,
        metadata=interface.metadata,
        frozen=list(interface.frozen),
        needs=find_needs(schedule, instructions),
        declared=interface.declared,
        flows=_flows(schedule, instructions),
    )


def _flows(schedule: Schedule, instructions: Sequence[Placed]) -> np.ndarray:
    actions = [Action("input", outputs=[view]) for view in schedule.inputs]
    actions += [action for _, action in instructions]
    actions += [Action("output", [view]) for view in schedule.outputs]
    writers: dict[Buffer, list[int]] = {}
    flows = []
    for number, action in enumerate(actions):
        if action.kernel in ("allocate", "free"):
            continue
        for buffer in dict.fromkeys([view.buffer for view in action.inputs]):
            flows += [(writer, number) for writer in writers.get(buffer, [])[-MAX_WRITERS:]]
        for view in action.outputs:
            writers.setdefault(view.buffer, []).append(number)
    return np.array(flows, np.int64).reshape(-1, 2)
