"""Arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from bbrt.chain_functions import Function
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import broadcast_shapes, require
from bbrt.compiler.ir.constants import scalar_of
from bbrt.compiler.ir.elements import BOOL, FLOAT64, FLOATS, INT64, UINT64, computed
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives import elementwise
from bbrt.compiler.primitives.elementwise import apply, cast, less, less_equal, logical_and, where, widened
from bbrt.compiler.primitives.indexing import choose
from bbrt.compiler.primitives.views import broadcast_to, reshape

LARGEST_UNROLLED_POWER = 4


def _unary(name: str, function: Function) -> None:
    operator(lambda x: apply(function, x), name=name)


def _binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    def build(a: Value, b: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
        if broadcast and axis is not None:  # before opset 7, `b` lined up at an axis
            b = reshape(b, b.shape + (1,) * (a.rank - axis % a.rank - b.rank))
        return function(a, b)

    operator(build, name=name)


for _name in "Sqrt Floor Ceil Round Exp Log Tanh Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh".split():  # noqa: SIM905
    _unary(_name, Function[_name.upper()])
_unary("Log1p", Function.LOG1P)
_unary("Expm1", Function.EXPM1)
_unary("Neg", Function.NEGATIVE)
_unary("Abs", Function.ABSOLUTE)
_binary("Add", elementwise.add)
_binary("Sub", elementwise.subtract)
_binary("Mul", elementwise.multiply)
_binary("Div", elementwise.divide)
_binary("Equal", elementwise.equal)
_binary("Less", less)
_binary("LessOrEqual", less_equal)
_binary("Greater", lambda a, b: less(b, a))
_binary("GreaterOrEqual", lambda a, b: less_equal(b, a))
for _prefix in ("", "Bitwise"):
    _binary(f"{_prefix}And", logical_and)
    _binary(f"{_prefix}Or", elementwise.logical_or)
    _binary(f"{_prefix}Xor", elementwise.logical_xor)


def _power(base: Value, exponent: Value) -> Value:
    number = scalar_of(exponent)
    if number in range(1, LARGEST_UNROLLED_POWER + 1):
        result = cast(functools.reduce(elementwise.multiply, [widened(base)] * int(number)), base.element)
    elif number in (0.5, -0.5, -1) and base.element in FLOATS:
        result = base if number == -1 else elementwise.sqrt(base)
        result = result if number > 0 else 1 / result
    else:
        if base.element in FLOATS:
            working = FLOAT64 if FLOAT64 in (base.element, exponent.element) else computed(base.element)
        else:
            working = FLOAT64 if exponent.element in FLOATS else UINT64 if base.element == UINT64 else INT64
        return cast(elementwise.power(cast(base, working), cast(exponent, working)), base.element)
    return broadcast_to(result, broadcast_shapes(base.shape, exponent.shape))


_binary("Pow", _power)


@operator
def Erf(x: Value) -> Value:
    return elementwise.erf(x) if x.element in FLOATS else cast(elementwise.erf(cast(x, FLOAT64)), x.element)


@operator
def Reciprocal(x: Value) -> Value:
    return 1 / x


@operator
def Sign(x: Value) -> Value:
    wide = widened(x)
    positive = elementwise.minimum(elementwise.ceil(wide) if x.element in FLOATS else wide, 1)
    return cast(positive if x.element == UINT64 else where(less(wide, 0), -1, positive), x.element)


@operator
def Mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return apply(Function.TRUNCATED_REMAINDER if fmod else Function.FLOORED_REMAINDER, a, b)


@operator
def Sum(first: Value, *others: Value) -> Value:
    return functools.reduce(elementwise.add, others, first)


@operator
def Mean(first: Value, *others: Value) -> Value:
    return cast(Sum(*map(widened, (first, *others))) / (1 + len(others)), first.element)


@operator
def Max(first: Value, *others: Value) -> Value:
    return functools.reduce(elementwise.maximum, others, first)


@operator
def Min(first: Value, *others: Value) -> Value:
    return functools.reduce(elementwise.minimum, others, first)


@operator
def Clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    low, high = (bound and cast(reshape(bound, ()) if bound.size == 1 else bound, x.element) for bound in (min, max))
    if low and high:
        return elementwise.clip(x, low, high)
    return elementwise.maximum(x, low) if low else elementwise.minimum(x, high) if high else x


@operator
def Not(x: Value) -> Value:
    require(x.element == BOOL, "expected bool, found {0}", x)
    return elementwise.logical_not(x)


@operator
def BitwiseNot(x: Value) -> Value:
    return elementwise.logical_xor(x, -1)


@operator
def BitShift(x: Value, count: Value, *, direction: str) -> Value:
    require(direction in ("LEFT", "RIGHT"), "direction must be LEFT or RIGHT, not {0}", direction)
    return apply(Function[f"SHIFT_{direction}"], x, count)


@operator
def Where(condition: Value, a: Value, b: Value) -> Value:
    return choose(condition, a, b)


@operator
def IsNaN(x: Value) -> Value:
    return elementwise.not_equal(x, x)


@operator
def IsInf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = widened(x)
    if detect_negative and detect_positive:
        return elementwise.equal(elementwise.absolute(x), math.inf)
    return elementwise.equal(x, math.inf if detect_positive else -math.inf if detect_negative else math.nan)
