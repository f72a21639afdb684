"""Element types, by ONNX's codes."""

from __future__ import annotations

import functools
import re

import numpy as np

from bbrt.errors import ModelError
from bbrt.program import ELEMENT_NAMES, dtype_of
from bbrt.tensor_types import (  # noqa: F401
    BFLOAT16,
    BOOL,
    COMPLEX64,
    COMPLEX128,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    OBJECT,
    STRING,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
)

FLOATS = frozenset(code for code, name in enumerate(ELEMENT_NAMES) if "float" in name)
INTEGERS = frozenset(code for code, name in enumerate(ELEMENT_NAMES) if "int" in name)


@functools.cache
def element_of(dtype: np.dtype) -> int:
    if dtype.kind in "OU":
        return STRING
    if dtype.name not in ELEMENT_NAMES:
        raise ModelError(f"ONNX has no type {dtype}")
    return ELEMENT_NAMES.index(dtype.name)


@functools.cache
def itemsize(element: int) -> int:
    return 8 if element in (OBJECT, STRING) else dtype_of(element).itemsize


@functools.cache
def bit_width(element: int) -> int:
    """How many bits an element uses, which for the narrowest types is less than its byte."""
    digits = re.search(r"\d+", ELEMENT_NAMES[element])
    return int(digits[0]) if digits else 8 * itemsize(element)


def limits(element: int) -> tuple[int, int]:
    """The smallest and largest value of an integer type."""
    count = 2 ** bit_width(element)
    return (0, count - 1) if ELEMENT_NAMES[element].startswith("u") else (-count // 2, count // 2 - 1)


def computed(element: int) -> int:
    """The type that kernels compute in: float32, float64, int32, int64 or uint64."""
    if element in (FLOAT64, INT64, UINT64):
        return element
    if element in FLOATS:
        return FLOAT32
    if element in INTEGERS or element == BOOL:
        return INT64 if element == UINT32 else INT32
    if element not in range(len(ELEMENT_NAMES)):
        raise ModelError(f"{element} is not an element type")
    raise ModelError(f"expected numbers, found {ELEMENT_NAMES[element]}")
