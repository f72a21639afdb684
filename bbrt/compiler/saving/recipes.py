"""Recipes: the strided copies that take a weight back out of the constants that it was packed into.

While a `CopyLog` is recording, `constants.rearrange` tells it of every copy. A recipe undoes, last first, those that
led from one block to the program's constants.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bbrt.compiler.ir.copies import CopyLog, Extents, Memory


def recipe(log: CopyLog, block: int, constants: Extents) -> tuple[list[int], list[Any]]:
    """The sizes of the temporaries, and the steps. It is right only if nothing but copies touched the data."""
    temporaries: dict[Memory, int] = {}
    pending = [(copy, (0, offset)) for copy, offset in log.block_readers[block]]
    steps = []
    for copy, (buffer, offset) in pending:
        memory, address, strides = copy.target
        if memory.owner() is not None and (constant := constants.find(address)):
            holder = -1 - constant[0], constant[1]
        elif memory.readers:
            if memory not in temporaries:
                temporaries[memory] = len(temporaries) + 1
                pending += [(read, (len(temporaries), read.source.address - memory.start)) for read in memory.readers]
            holder = temporaries[memory], address - memory.start
        else:
            continue
        steps.append(
            (copy.order, (copy.shape, copy.itemsize, (buffer, offset, copy.source.strides), (*holder, strides)))
        )
    return [memory.end - memory.start for memory in temporaries], [step for _, step in sorted(steps, reverse=True)]


def follow(size: int, temporaries: list[int], steps: list[Any], constants: Sequence[np.ndarray]) -> bytearray:
    """The block that a recipe gives. A bad one raises ValueError, TypeError, LookupError or OverflowError."""
    if max([size, *temporaries]) > 2 * sum(constant.nbytes for constant in constants):  # bfloat16s may be widened
        raise ValueError("a recipe makes more than its constants hold")
    block = bytearray(size)
    buffers = [np.frombuffer(block, np.uint8), *(np.zeros(length, np.uint8) for length in temporaries)]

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
    return block
