"""Changes of element type."""

from __future__ import annotations

import math
from typing import Any

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require
from bbrt.compiler.ir.elements import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INTEGERS,
    OBJECT,
    STRING,
    UINT8,
    bit_width,
    limits,
)
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import absolute, cast, clip, less, logical_and, where, widened
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.strings import convert
from bbrt.program import ELEMENT_NAMES, dtype_of


def _before_rounding_down(x: Value, round_mode: str, saturate: int) -> Value:
    """The kernel rounds down to a power of two. Scaling moves each other mode's threshold onto one."""
    divisors = {"down": 1.0, "nearest": 0.75, "up": math.nextafter(0.5, 1)}
    require(round_mode in divisors, "round_mode cannot be {0}", round_mode)
    x = absolute(cast(x, FLOAT64))
    return (clip(x, 2.0**-127, 2.0**127) if saturate else x) / divisors[round_mode]


@operator
def Cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    require(to in range(1, len(ELEMENT_NAMES)), "{0} is not an element type", to)
    if STRING in (x.element, to):
        return convert(x, to, lambda number, to: Cast(number, to=to, saturate=saturate, round_mode=round_mode))
    name = ELEMENT_NAMES[to]
    if x.element != to and name == "float8_e8m0fnu":
        x = _before_rounding_down(x, round_mode, saturate)
    elif saturate and name.startswith("float8") and x.element != to:
        import ml_dtypes  # slow to import, and only these types need it

        largest = float(ml_dtypes.finfo(dtype_of(to)).max)
        x = clip(cast(x, FLOAT64 if x.element == FLOAT64 else FLOAT32), -largest, largest)
    elif x.element in FLOATS and to in INTEGERS and bit_width(to) < 8:
        # The specification leaves a float that is out of range open. ONNX's own tests expect zero.
        lowest, highest = limits(to)
        x = widened(x)
        x = where(logical_and(less(lowest - 1, x), less(x, highest + 1)), x, 0)
    return cast(x, to)


@operator
def CastLike(x: Value, like: Value, **attributes: Any) -> Value:
    return Cast(x, to=like.element, **attributes)


@operator
def BitCast(x: Value, *, to: int) -> Value:
    require(to in range(1, len(ELEMENT_NAMES)), "{0} is not an element type", to)
    fits = bit_width(to) == bit_width(x.element) and {to, x.element}.isdisjoint((STRING, OBJECT))
    require(fits, "the bits of {0} cannot be read as {1}", x, ELEMENT_NAMES[to])
    if to == BOOL != x.element:  # kernels take a bool to be 0 or 1
        return cast(BitCast(x, to=UINT8), BOOL)
    return x if to == x.element else kernel("conversions.reinterpret", Type(to, x.shape), x=x)
