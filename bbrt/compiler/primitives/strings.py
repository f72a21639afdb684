"""Conversions between strings and numbers."""

from __future__ import annotations

from collections.abc import Callable

from bbrt.compiler.ir.elements import FLOAT16, FLOAT64, INT64, INTEGERS, STRING, UINT64
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import cast, widened
from bbrt.compiler.primitives.kernels import host
from bbrt.program import ELEMENT_NAMES


def convert(x: Value, element: int, between_numbers: Callable[[Value, int], Value] = cast) -> Value:
    """`cast`, for strings too."""
    if x.element == element == STRING:
        return x
    if element == STRING:
        return host("strings.spell", [x if x.element == FLOAT16 else widened(x)], Type(STRING, x.shape))
    if x.element == STRING:
        wide = UINT64 if element == UINT64 else INT64 if element in INTEGERS else FLOAT64
        x = host("strings.parse", [x], Type(wide, x.shape), dtype=ELEMENT_NAMES[wide])
    return between_numbers(x, element)
