"""Turns a schedule into a program: numbers its regions and registers, and encodes its instructions."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable
from typing import Any

import numpy as np

from bbrt.compiler.frontend.ports import Interface, public_shape
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.constants import contiguous
from bbrt.compiler.ir.dims import Symbol
from bbrt.compiler.ir.elements import OBJECT, STRING, itemsize
from bbrt.compiler.schedule.actions import Action, Buffer, HostCall, Schedule, Scope, Stretch
from bbrt.compiler.schedule.registers import Registers
from bbrt.compiler.schedule.strides import View
from bbrt.program import Port, Program

ALIGNMENT = 64
MAX_WRITERS = 64  # of one buffer that a reader is shown to depend on, so that the list of flows stays linear


def _index(table: dict[Any, int], key: Hashable) -> int:
    return table.setdefault(key, len(table))


def _actions_of(stretch: Stretch) -> list[Action]:
    return [*stretch.requirements.values(), *(action for action in stretch.actions if action.kernel)]


class Emitter:
    def __init__(self, schedule: Schedule, interface: Interface) -> None:
        self.registers = Registers()
        self.defaults = {value: Buffer(constant=contiguous(array)) for value, array in interface.defaults.items()}
        read = [view.buffer for stretch in schedule.stretches for action in stretch.actions for view in action.inputs]
        self.constants = [
            *dict.fromkeys(each for each in [*read, *self.defaults.values()] if each.constant is not None)
        ]
        self.regions: dict[Buffer | Stretch, int] = {buffer: number for number, buffer in enumerate(self.constants)}
        self.offsets: dict[Buffer, int] = {}
        self.tables: dict[str, dict[Any, int]] = {"kernels": {}, "messages": {}, "host_calls": {}, "strings": {}}
        self.code: list[int] = []
        self.sources: list[str] = []
        self.listing: list[str] = []
        self.positions: dict[Stretch, int] = {}
        position = 0
        for stretch in schedule.stretches:
            self.positions[stretch] = position
            position += 1 + len(_actions_of(stretch))

    def operand(self, view: View) -> list[int]:
        registers, buffer = self.registers, view.buffer.alias or view.buffer
        offset = registers.of(view.offset * itemsize(view.element))
        if buffer.pooled:
            offset = registers.apply("add", self.offsets[buffer], offset)
        region = _index(self.regions, buffer.home if buffer.pooled else buffer)
        return [view.element, region, offset, len(view.shape), *map(registers.of, (*view.shape, *view.strides))]

    def parameter(self, item: Any) -> int:
        if isinstance(item, Symbol):
            item = self.registers.symbol(item)
        elif isinstance(item, Stretch):
            item = self.positions[item]
        elif isinstance(item, Buffer):
            item = _index(self.regions, item)
        elif isinstance(item, str | HostCall):
            item = _index(self.tables["messages" if isinstance(item, str) else "host_calls"], item)
        return self.registers.of(item)

    def instruction(self, action: Action) -> list[int]:
        operands = [word for view in (*action.inputs, *action.outputs) for word in self.operand(view)]
        counts = len(action.inputs), len(action.outputs), len(action.parameters)
        kernel = _index(self.tables["kernels"], action.kernel)
        return [kernel, *counts, *operands, *map(self.parameter, action.parameters)]

    def line(self, action: Action) -> str:
        if action.kernel == "require":
            return f"require {action.parameters[0]}"
        inputs, outputs = (" ".join(map(repr, views)) for views in (action.inputs, action.outputs))
        targets = [f"to {self.positions[item]}" for item in action.parameters[:1] if isinstance(item, Stretch)]
        parts = [action.kernel, inputs, outputs and f"-> {outputs}", *targets, action.note and f"({action.note})"]
        return " ".join(filter(None, parts))

    def reservations(self, stretch: Stretch) -> list[int]:
        """Works out the offsets of a stretch's pool, and gives the (region, bytes) pairs of its `bind`."""
        registers = self.registers
        ends: dict[Buffer, int] = {}
        for buffer in stretch.pool:
            self.offsets[buffer] = registers.combine(
                "max", [ends[other] for other in buffer.below] or [registers.of(0)]
            )
            size = registers.of(dims.ceiling_divide(buffer.size, ALIGNMENT) * ALIGNMENT)
            ends[buffer] = registers.apply("add", self.offsets[buffer], size)
        pairs = [(_index(self.regions, buffer), registers.of(size)) for buffer, size in stretch.reserved]
        if ends:
            covered = {other for buffer in stretch.pool for other in buffer.below}
            top = registers.combine("max", [end for buffer, end in ends.items() if buffer not in covered])
            pairs.append((_index(self.regions, stretch), top))
        return [word for region, size in pairs for word in (registers.constant(region), size)]

    def stretch(self, stretch: Stretch, outputs: list[View]) -> dict[Buffer, tuple[int, ...]]:
        """Emits a stretch, and gives the axes of those outputs whose sizes it is the first to know."""
        registers, actions = self.registers, _actions_of(stretch)
        first_step = len(registers.steps)
        reserved = self.reservations(stretch)
        instructions = [self.instruction(action) for action in actions]
        axes = {view.buffer: tuple(map(registers.of, view.shape)) for view in outputs}
        steps = [registers.constant(first_step), registers.constant(len(registers.steps))]
        self.code += [_index(self.tables["kernels"], "bind"), 0, 0, len(steps + reserved), *steps, *reserved]
        self.code += [word for instruction in instructions for word in instruction]
        self.sources += ["", *(", ".join(action.sources) for action in actions)]
        self.listing += ["bind", *map(self.line, actions)]
        return axes

    def stored(self, array: np.ndarray) -> np.ndarray:
        if array.dtype != object:
            return array
        return np.array([_index(self.tables["strings"], text) for text in array.flat], np.int64).reshape(array.shape)


def emit(schedule: Schedule, interface: Interface) -> Program:
    emitter = Emitter(schedule, interface)
    registers, first = emitter.registers, schedule.stretches[0]
    inputs = []
    for value, view in zip(interface.inputs, schedule.inputs):
        region, default = _index(emitter.regions, view.buffer), emitter.regions.get(emitter.defaults.get(value), -1)  # type: ignore[arg-type]
        declared = interface.axes[value]
        shape = [size if isinstance(found, int) else found for size, found in zip(declared, value.shape)]
        inputs.append(
            Port(
                value.name,
                value.element,
                public_shape(shape),
                region,
                tuple(map(registers.of, declared)),
                default,
                container=value.container,
            )
        )

    homes = {
        view.buffer: first if view.buffer.home is first and _known_at_once(view) else first.scope.stretches[-1]
        for view in schedule.outputs
    }
    computed: dict[Scope | None, ChainMap[Hashable, int]] = {None: ChainMap()}
    axes: dict[Buffer, tuple[int, ...]] = {}
    for stretch in schedule.stretches:
        registers.computed = computed.setdefault(stretch.scope, computed[stretch.scope.outer].new_child())
        axes |= emitter.stretch(stretch, [view for view in schedule.outputs if homes[view.buffer] is stretch])
    outputs = []
    for name, view, container in zip(interface.output_names, schedule.outputs, schedule.containers):
        late = not _known_at_once(view) or view.buffer.home is not first or view.element in (OBJECT, STRING)
        region = _index(emitter.regions, view.buffer)
        outputs.append(
            Port(name, view.element, public_shape(view.shape), region, axes[view.buffer], -1, late, container)
        )
    for each in schedule.extensions:
        if not outputs[each.output].late:
            extends = each.input, each.axis, registers.symbol(each.capacity)
            outputs[each.output] = outputs[each.output]._replace(extends=extends)

    constants = [emitter.stored(buffer.constant) for buffer in emitter.constants]  # type: ignore[arg-type]
    return Program(
        inputs=inputs,
        outputs=outputs,
        kernels=list(emitter.tables["kernels"]),
        code=np.array(emitter.code, np.int64),
        registers=np.array(registers.values, np.int64),
        steps=np.array(registers.steps, np.int64).reshape(-1, 5),
        constants=constants,
        region_count=len(emitter.regions),
        strings=list(emitter.tables["strings"]),
        messages=list(emitter.tables["messages"]),
        host_calls=[(call.name, call.keywords) for call in emitter.tables["host_calls"]],
        sources=emitter.sources,
        listing=emitter.listing,
        metadata=interface.metadata,
        frozen=list(interface.frozen),
        declared=interface.declared,
        flows=_flows(schedule),
    )


def _flows(schedule: Schedule) -> np.ndarray:
    actions = [Action("input", outputs=[view]) for view in schedule.inputs]
    actions += [action for stretch in schedule.stretches for action in (Action("bind"), *_actions_of(stretch))]
    actions += [Action("output", [view]) for view in schedule.outputs]
    writers: dict[Buffer, list[int]] = {}
    flows = []
    for number, action in enumerate(actions):
        for buffer in dict.fromkeys(view.buffer for view in action.inputs):
            flows += [(writer, number) for writer in writers.get(buffer, [])[-MAX_WRITERS:]]
        appended = [item for item in action.parameters if isinstance(item, Buffer)]
        for buffer in [*(view.buffer for view in action.outputs), *appended]:
            writers.setdefault(buffer, []).append(number)
    return np.array(flows, np.int64).reshape(-1, 2)


def _known_at_once(view: View) -> bool:
    return all(symbol.input is not None for symbol in dims.symbols_of(*view.shape))
