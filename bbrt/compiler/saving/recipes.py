"""Recipes: the strided copies that take a weight back out of the constants that it was packed into.

While a `CopyLog` is recording, `constants.rearrange` tells it of every copy. A recipe undoes, last first, those that
led from one block to the program's constants.
"""

from __future__ import annotations

import math
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from bbrt.runtime.mapping import evict

_recording: ContextVar[CopyLog | None] = ContextVar("recording", default=None)


class Memory:
    """An allocation, which the log does not keep alive."""

    def __init__(self, owner: np.ndarray) -> None:
        self.owner = weakref.ref(owner)
        self.start, self.end = byte_bounds(owner)
        self.readers: list[Copy] = []


class View(NamedTuple):
    memory: Memory
    address: int
    strides: tuple[int, ...]


class Copy(NamedTuple):
    order: int
    target: View
    source: View
    shape: tuple[int, ...]
    itemsize: int


class Extents:
    """Finds which of some contiguous arrays holds an address."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._extents = sorted((*byte_bounds(array), index) for index, array in enumerate(arrays) if array.size)

    def find(self, address: int) -> tuple[int, int] | None:
        """The array's index, and the offset in it."""
        position = bisect_right(self._extents, address, key=lambda extent: extent[0])
        start, end, index = self._extents[position - 1] if position else (0, 0, 0)
        return (index, address - start) if address < end else None


def owner_of(array: np.ndarray) -> np.ndarray:
    base: Any = array
    while base is not None:
        array = base if isinstance(base, np.ndarray) else array
        base = getattr(base, "base", None)
    return array


def log_copy(target: np.ndarray, source: np.ndarray) -> None:
    if (log := _recording.get()) and target.size and (target.shape, target.dtype) == (source.shape, source.dtype):
        log.add(target, source)


class CopyLog:
    def __init__(self, blocks: Sequence[np.ndarray]) -> None:
        self._blocks = Extents(blocks)
        self._memories: dict[int, Memory] = {}
        self._block_readers: dict[int, list[tuple[Copy, int]]] = defaultdict(list)
        self._count = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _recording.set(self)
        try:
            yield
        finally:
            _recording.reset(token)

    def _view(self, array: np.ndarray) -> View:
        owner = owner_of(array)
        if id(owner) not in self._memories or self._memories[id(owner)].owner() is not owner:
            self._memories[id(owner)] = Memory(owner)
        return View(self._memories[id(owner)], array.__array_interface__["data"][0], array.strides)

    def add(self, target: np.ndarray, source: np.ndarray) -> None:
        copy = Copy(self._count, self._view(target), self._view(source), target.shape, target.itemsize)
        self._count += 1
        if place := self._blocks.find(copy.source.address):
            self._block_readers[place[0]].append((copy, place[1]))
            evict(source)  # a packed weight's pages would count twice towards the peak
        else:
            copy.source.memory.readers.append(copy)

    def recipe(self, block: int, constants: Extents) -> tuple[list[int], list[Any]]:
        """The sizes of the temporaries, and the steps. It is right only if nothing but copies touched the data."""
        temporaries: dict[Memory, int] = {}
        pending = [(copy, (0, offset)) for copy, offset in self._block_readers[block]]
        steps = []
        for copy, (buffer, offset) in pending:
            memory, address, strides = copy.target
            if memory.owner() is not None and (constant := constants.find(address)):
                holder = -1 - constant[0], constant[1]
            elif memory.readers:
                if memory not in temporaries:
                    temporaries[memory] = len(temporaries) + 1
                    pending += [
                        (read, (len(temporaries), read.source.address - memory.start)) for read in memory.readers
                    ]
                holder = temporaries[memory], address - memory.start
            else:
                continue
            steps.append(
                (copy.order, (copy.shape, copy.itemsize, (buffer, offset, copy.source.strides), (*holder, strides)))
            )
        return [memory.end - memory.start for memory in temporaries], [step for _, step in sorted(steps, reverse=True)]


def follow(size: int, temporaries: list[int], steps: list[Any], constants: Sequence[np.ndarray]) -> np.ndarray:
    """The block that a recipe gives. A bad one raises ValueError, TypeError, LookupError or OverflowError."""
    if max([size, *temporaries]) > sum(constant.nbytes for constant in constants):
        raise ValueError("a recipe makes more than its constants hold")
    buffers = [np.zeros(length, np.uint8) for length in (size, *temporaries)]

    def view(shape: tuple[int, ...], itemsize: int, buffer: int, offset: int, strides: tuple[int, ...]) -> np.ndarray:
        data = buffers[buffer] if buffer >= 0 else constants[-1 - buffer]
        reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        first, last = offset + sum(min(reach, 0) for reach in reaches), offset + sum(max(reach, 0) for reach in reaches)
        if min(shape, default=1) < 1 or first < 0 or max(last + itemsize, math.prod(shape) * itemsize) > data.nbytes:
            raise ValueError("a recipe reaches outside its memory")
        return np.ndarray(shape, {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "V16"}[itemsize], data, offset, strides)

    for shape, itemsize, target, source in steps:
        if target[0] < 0:
            raise ValueError("a recipe writes to a constant")
        np.copyto(view(shape, itemsize, *target), view(shape, itemsize, *source))
    return buffers[0]
