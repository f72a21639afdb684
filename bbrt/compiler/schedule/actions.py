"""The op list before registers and offsets are given out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.dims import Dim, Symbol
from bbrt.compiler.ir.elements import itemsize
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.schedule.strides import View, dense_strides


@dataclass(eq=False)
class Buffer:
    """Memory for values. Pooled buffers share their home's region, and every other has a region to itself."""

    size: Dim = 0  # in bytes
    pooled: bool = True
    constant: np.ndarray | None = None
    home: Stretch | None = None  # whose `bind` reserves it
    first: int = -1  # the actions between which it is alive
    last: int = -1
    alias: Buffer | None = None  # the dead buffer whose place it takes
    below: list[Buffer] = field(default_factory=list)  # it starts where the last of these ends


@dataclass(eq=False)
class Action:
    """An instruction. A parameter is a size, or stands for a number: a Symbol for its register, a Stretch for its
    position, a Buffer for its region, a str for a message and a HostCall for its index.
    """

    kernel: str  # or "" for one that only keeps its inputs alive
    inputs: Sequence[View] = ()
    outputs: Sequence[View] = ()
    parameters: Sequence[Any] = ()
    sources: tuple[str, ...] = ()
    note: str = ""
    overwritable: Sequence[int] = ()  # inputs that the output may take the place of


@dataclass(eq=False)
class HostCall:
    name: str
    keywords: dict[str, Any]


@dataclass(eq=False)
class Scope:
    """The main graph, an arm or a loop. Each of its stretches runs after the one before, unless the run fails."""

    outer: Scope | None
    stretches: list[Stretch] = field(default_factory=list)


@dataclass(eq=False)
class Stretch:
    """Instructions that are bound together, because no size changes among them."""

    scope: Scope
    number: int = -1
    requirements: dict[Dim, Action] = field(default_factory=dict)  # by condition
    actions: list[Action] = field(default_factory=list)
    reserved: list[tuple[Buffer, Dim]] = field(default_factory=list)  # unpooled buffers, and their bytes
    pool: list[Buffer] = field(default_factory=list)  # each after those below it


@dataclass
class Extension:
    """An output that is an input with more appended along an axis."""

    input: int
    output: int
    axis: int
    capacity: Symbol


@dataclass
class Schedule:
    stretches: list[Stretch]
    inputs: list[View]
    outputs: list[View]
    containers: list[Any]  # of the outputs
    extensions: Sequence[Extension] = ()


def dense_view(value: Value | Type | View, pooled: bool = True) -> View:
    """A new buffer for something of this type."""
    shape = tuple(value.shape)
    buffer = Buffer(dims.product(shape) * itemsize(value.element), pooled)
    return View(buffer, value.element, shape, dense_strides(shape))
