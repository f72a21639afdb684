"""Strided views with symbolic sizes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.graph import Shape, Type
from bbrt.compiler.primitives.views import axis_groups
from bbrt.compiler.schedule.buffers import Buffer


@functools.lru_cache(maxsize=1024)  # many times the distinct shapes of a large model
def dense_strides(shape: Shape, last: Dim = 1) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(last)
        last = last * size
    return tuple(reversed(strides))


class View(NamedTuple):
    buffer: Buffer
    element: int
    shape: Shape
    strides: Shape  # in elements, like the offset
    offset: Dim = 0

    def __repr__(self) -> str:
        return repr(Type(self.element, self.shape))

    def _lies_evenly(self, axes: Sequence[int]) -> bool:
        axes = [axis for axis in axes if self.shape[axis] != 1]
        return all(self.strides[a] == self.strides[b] * self.shape[b] for a, b in itertools.pairwise(axes))

    @property
    def runs_forward(self) -> bool:
        """Whether its innermost axis of more than one element is contiguous."""
        return next((stride == 1 for size, stride in zip(self.shape[::-1], self.strides[::-1]) if size != 1), True)

    def has_layout(self, layout: str) -> bool:
        """As a kernel's signature names them."""
        rank = len(self.shape)
        if layout == "strided" or self.strides == dense_strides(self.shape) or 0 in self.shape:
            return True
        if layout == "dense":
            return self.runs_forward and self._lies_evenly(range(rank))
        rows = not rank or self.shape[-1] == 1 or self.strides[-1] == 1
        return rows and (layout == "rows" or self._lies_evenly(range(rank - 1)))

    def is_same_as(self, other: View) -> bool:
        if (self.buffer, self.offset, self.shape) != (other.buffer, other.offset, other.shape):
            return False
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, other.strides))

    def transposed(self, permutation: Sequence[int]) -> View:
        shape, strides = (tuple(items[axis] for axis in permutation) for items in (self.shape, self.strides))
        return View(self.buffer, self.element, shape, strides, self.offset)

    def sliced(self, axis: int, start: Dim, count: Dim, step: Dim = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        offset = self.offset + dims.resolve(start) * self.strides[axis]
        return View(self.buffer, self.element, tuple(shape), tuple(strides), offset)

    def broadcast(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        axes = zip(self.shape, shape, self.strides)
        strides = (stride if size == target else dims.select(size - 1, stride, 0) for size, target, stride in axes)
        return self._replace(shape=shape, strides=tuple(strides))

    def reshaped(self, shape: Shape) -> View | None:
        """None if that takes a copy."""
        if self.has_layout("dense"):
            return View(self.buffer, self.element, shape, dense_strides(shape), self.offset)
        strides: list[Dim] = [0] * len(shape)
        for old, new in axis_groups(self.shape, shape):
            if not self._lies_evenly(old):
                return None
            for axis, stride in zip(
                new, dense_strides(tuple(shape[axis] for axis in new), self.strides[old[-1]] if old else 1)
            ):
                strides[axis] = stride
        return self._replace(shape=shape, strides=tuple(strides))
