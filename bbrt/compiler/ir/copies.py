"""The log of the copies that pack a model's weights. saving/recipes.py undoes them, so weights are saved once."""

from __future__ import annotations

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
        self.block_readers: dict[int, list[tuple[Copy, int]]] = defaultdict(list)  # with the offset of each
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
            self.block_readers[place[0]].append((copy, place[1]))
            evict(source)  # a packed weight's pages would count twice towards the peak
        else:
            copy.source.memory.readers.append(copy)
