"""The op list before registers and offsets are given out."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.dims import Dim, Symbol
from bbrt.compiler.ir.elements import UINT8, itemsize
from bbrt.compiler.ir.graph import Shape, Type, Value
from bbrt.compiler.schedule.buffers import Buffer, Storage
from bbrt.compiler.schedule.strides import View, dense_strides

COPY = "movement.copy"
DECLARE = ""  # no instruction: it begins its inputs' lives, ahead of the arms or the loop that write them


class HostCall:
    def __init__(self, name: str, keywords: dict[str, object], has_effects: bool) -> None:
        self.name, self.keywords, self.has_effects = name, keywords, has_effects


class Action:
    """An instruction. `overwritable` numbers the inputs that its output may take the place of."""

    __slots__ = ("inputs", "kernel", "note", "outputs", "overwritable", "parameters", "sources")

    def __init__(
        self,
        kernel: str,
        inputs: Sequence[View] = (),
        outputs: Sequence[View] = (),
        parameters: Sequence[Parameter] = (),
        sources: tuple[str, ...] = (),
        note: str = "",
        overwritable: Sequence[int] = (),
    ) -> None:
        self.kernel, self.inputs, self.outputs, self.parameters = kernel, inputs, outputs, parameters
        self.sources, self.note, self.overwritable = sources, note, overwritable


class Scope:
    """The main graph, an arm or a loop. Each of its stretches runs after the one before, unless the run fails."""

    def __init__(self, outer: Scope | None = None, after: Stretch | None = None, repeats: bool = False) -> None:
        self.outer, self.repeats = outer, repeats
        self.after = after  # where every path out of its branch or loop comes to
        self.stretches: list[Stretch] = []

    def outwards(self) -> Iterator[Scope]:
        """Itself, and then the scopes around it."""
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.outer


class Stack:
    """Buffers that share one region, each starting where the last of those below it ends."""

    def __init__(self, below: dict[Buffer, list[Buffer]], typical_size: int) -> None:
        self.below = below  # each buffer comes after those below it
        self.typical_size = typical_size
        self.whole = Buffer()


class Stretch:
    """Instructions that are bound together, because no size changes among them."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.number = scope, -1
        self.requirements: dict[Dim, Action] = {}  # by condition
        self.actions: list[Action] = []
        self.stacks: list[Stack] = []  # whose offsets its `bind` works out


# A size, or what stands for a number: a Symbol for its register, a Stretch for its position, a Stack for its bytes, a
# str for a message and a HostCall for its index.
Parameter: TypeAlias = Dim | Symbol | Stretch | Stack | str | HostCall


class Extension(NamedTuple):
    """An output that is an input with more appended along an axis."""

    input: int
    output: int
    axis: int
    capacity: Symbol


class Schedule(NamedTuple):
    stretches: list[Stretch]
    inputs: list[View]
    outputs: list[View]
    containers: list[object]  # of the outputs
    extensions: Sequence[Extension]
    reserved: list[Stack]  # the scratch that lasts the whole run, once memory is planned


@functools.lru_cache(maxsize=1024)  # many times the distinct shapes of a large model
def _bytes(element: int, shape: Shape) -> Dim:
    return dims.product(shape) * itemsize(element)


def bytes_of(view: View) -> Dim:
    return _bytes(view.element, view.shape)


def dense_view(value: Value | Type | View, storage: Storage = Storage.SCRATCH) -> View:
    """A new buffer for something of this type."""
    shape = tuple(value.shape)
    return View(Buffer(_bytes(value.element, shape), storage), value.element, shape, dense_strides(shape))


def view_with_room(value: Value, axis: int, capacity: Dim, start: Dim, storage: Storage) -> View:
    """A new buffer that is `capacity` long on one axis, in which the value lies from `start`."""
    shape = list(value.shape)
    shape[axis] = capacity
    return dense_view(Type(value.element, shape), storage).sliced(axis, start, value.shape[axis])


def region_of(buffer: Buffer) -> View:
    """An operand that only names a region."""
    return View(buffer, UINT8, (), ())


def move(source: Buffer, target: Buffer, size: Dim, sources: tuple[str, ...]) -> Action:
    """Hands a buffer's memory to another, in place of a copy."""
    return Action("move", [region_of(source)], [region_of(target)], [size], sources, f"{size} bytes")
