"""Constant values, and the one way in which their data is moved."""

from __future__ import annotations

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np

from bbrt.compiler.ir.building import builder
from bbrt.compiler.ir.copies import log_copy
from bbrt.compiler.ir.elements import STRING, element_of
from bbrt.compiler.ir.graph import Type, Value
from bbrt.program import dtype_of

SMALL_BYTES = 256  # equal constants up to this size become one value, so that equal nodes can be merged
# From this size up, an array has pages of its own. The heap would keep them after the weights have moved to the cache.
MAPPED_BYTES = 1 << 16
HUGE_PAGE_BYTES = 1 << 22  # from here up it asks for huge pages, as NumPy would


def constant(data: Any, element: int | None = None) -> Value:
    """A constant of `element` type, or of the type that NumPy gives `data`. An array is not copied."""
    array = np.asarray(data)
    if element is None:
        element = element_of(array.dtype)
    if array.dtype != (dtype := dtype_of(element)):
        with np.errstate(all="ignore"):
            array = array.astype(dtype)
    if array.nbytes > SMALL_BYTES or element == STRING:
        return Value(Type(element, array.shape), constant=array)
    memory, key = builder().compilation.memory, (element, array.shape, array.tobytes())
    if key not in memory:
        memory[key] = Value(Type(element, array.shape), constant=array)
    return memory[key]


def _pages(size: int) -> np.ndarray:
    try:
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError):
        raise MemoryError(f"{size:,} bytes for one constant") from None
    if size >= HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def allocate(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line."""
    if np.dtype(dtype).hasobject:
        return np.zeros(shape, dtype)
    size = math.prod(map(int, shape)) * np.dtype(dtype).itemsize
    if size >= MAPPED_BYTES:
        return _pages(size).view(dtype).reshape(shape)
    block = np.zeros(size + 64, np.uint8)
    start = -block.ctypes.data % 64
    return block[start : start + size].view(dtype).reshape(shape)


def rearrange(target: np.ndarray, source: np.ndarray) -> None:
    """Copies one view to another, and logs it: a saved file gets the model's own tensors back by undoing these."""
    target[...] = source
    log_copy(target, source)


def contiguous(array: np.ndarray) -> np.ndarray:
    if array.flags.c_contiguous and array.flags.aligned:
        return array
    copy = allocate(array.shape, array.dtype)
    rearrange(copy, array)
    return copy


def compact(array: np.ndarray) -> np.ndarray:
    """`array` with each broadcast axis cut to one element."""
    if 0 not in array.strides:
        return array
    return array[(*(slice(0, 1) if stride == 0 else slice(None) for stride in array.strides), ...)]


def identity_of(array: np.ndarray) -> tuple[Any, ...]:
    """Equal for two views of the same elements, for as long as either is alive."""
    return (array.ctypes.data, array.shape, array.strides, array.dtype)


def scalar_of(value: Value) -> Any:
    """The Python number that every element of a constant is, if it has only one or is one broadcast; else None."""
    if value.constant is None:
        return None
    elements = compact(value.constant)
    return elements.item() if elements.size == 1 else None
