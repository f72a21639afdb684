"""What each output needs, so that a call which asks for only some can skip the other instructions.

Instructions need each other through *things*: the contents of a buffer, the memory that it lies in, a symbol, and the
jumps of a branch or loop. An instruction needs the things that it uses, and a thing needs those that make it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.dims import Dim, Symbol
from bbrt.compiler.ir.guards import GUARD
from bbrt.compiler.schedule.actions import Action, HostCall, Schedule, Stretch
from bbrt.compiler.schedule.buffers import Buffer
from bbrt.compiler.schedule.strides import View

EVERY_RUN = "every run"  # the thing that is always needed
Placed = tuple[Stretch, Action]


def _memory_of(buffer: Buffer) -> Hashable:
    owner = buffer.alias or buffer
    return "memory", owner.stack or owner


def _jumps_into(stretch: Stretch) -> Hashable:
    """Both arms of a branch, and a loop's test and body, are known by the stretch that follows them."""
    return stretch.scope.after or EVERY_RUN


def _found_by_runs(*sizes: Dim) -> list[Symbol]:
    return sorted((symbol for symbol in dims.symbols_of(*sizes) if symbol.input is None), key=lambda each: each.serial)


def _symbols_in(action: Action) -> list[Symbol]:
    sizes: list[Dim] = [item for item in action.parameters if isinstance(item, dims.Formula)]
    for view in (*action.inputs, *action.outputs):
        sizes += [view.offset, *view.shape, *view.strides]
    return _found_by_runs(*sizes)


class _Things:
    def __init__(self, instructions: Sequence[Placed], has_symbols: bool) -> None:
        self.has_symbols = has_symbols
        self.successors: dict[Buffer, list[Buffer]] = defaultdict(list)  # those that take a buffer's place
        self.rewritten: set[Buffer] = set()  # in place, or by bodies, whose writes may overlap
        self.written: set[View] = set()
        for stretch, action in instructions:
            for view in action.outputs:
                if view.buffer.alias:
                    self.successors[view.buffer.alias].append(view.buffer)
                if stretch.scope.outer or view in action.inputs:
                    self.rewritten.add(view.buffer)
                elif action.kernel not in ("allocate", "move"):
                    self.written.add(view)

    def contents(self, view: View) -> Hashable:
        """A reader of one part of a concatenation does not need the others."""
        return view if view in self.written and view.buffer not in self.rewritten else view.buffer

    def used_by(self, stretch: Stretch, action: Action) -> Iterator[Hashable]:
        yield _jumps_into(stretch)
        if action.kernel == "free":  # freeing what was never allocated does nothing
            return
        for view in action.inputs:
            if view.buffer.constant is None:
                yield self.contents(view)
        if action.kernel == "loop":  # it counts on from what its output holds
            yield action.outputs[0].buffer
        if action.kernel == "move":
            yield from self.successors[action.inputs[0].buffer]
        if self.has_symbols:
            yield from _symbols_in(action)
            yield from (_memory_of(view.buffer) for view in action.outputs)

    def made_by(self, stretch: Stretch, action: Action) -> Iterator[Hashable]:
        match action.kernel, action.parameters:
            case "bind" | "free", _:
                yield _jumps_into(stretch)
            case "jump", [Stretch() as target] if action.inputs:
                yield _jumps_into(target)
            case "jump" | "loop", _:
                yield _jumps_into(stretch)
            case "read_sizes" | "set_sizes", items:
                yield from (item for item in items if isinstance(item, Symbol))
            case "require", [_, message, *_]:
                symbols = _symbols_in(action)
                # What rests on a guess, or on a symbol that gave way to another size, shows no sign of it.
                if message == GUARD or any(symbol.replacement is not None for symbol in symbols):
                    yield EVERY_RUN
                yield from symbols
                if not symbols:
                    yield _jumps_into(stretch)
            case "allocate", _:
                yield _memory_of(action.outputs[0].buffer)
            case "host", [HostCall(has_effects=True)]:
                yield EVERY_RUN
            case _ if not action.outputs:  # a check
                yield _jumps_into(stretch)
        if action.kernel != "allocate":
            for view in action.outputs:
                yield from {view.buffer: None, self.contents(view): None}


def find_needs(schedule: Schedule, instructions: Sequence[Placed]) -> np.ndarray | None:
    """`Program.needs`."""
    if len(schedule.outputs) < 2:
        return None
    things = _Things(instructions, len(schedule.stretches) > 1)
    first = len(instructions) + len(schedule.outputs)
    numbers: dict[Hashable, int] = {EVERY_RUN: first}

    def number_of(thing: Hashable) -> int:
        return numbers.setdefault(thing, first + len(numbers))

    rows = []
    for position, placed in enumerate(instructions):
        rows += [(position, number_of(thing)) for thing in things.used_by(*placed) if thing is not EVERY_RUN]
        rows += [(number_of(thing), position) for thing in things.made_by(*placed)]
    for position, view in enumerate(schedule.outputs, len(instructions)):
        used = [view.buffer, _memory_of(view.buffer), *_found_by_runs(*view.shape)]
        rows += [(position, number_of(thing)) for thing in used]
    return np.array(rows, np.int32)
