"""Element-wise functions. NumPy itself says which types each computes in."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from bbrt.tracing.errors import TraceError
from bbrt.tracing.recording import operate, traced
from bbrt.tracing.values import Traced, implements


def _is_weak(operand: Any) -> bool:
    return operand.weak if isinstance(operand, Traced) else type(operand) in (int, float)


def _operand(operand: Any) -> Any:
    return operand if type(operand) in (int, float) else traced(operand)


def _kind(operand: Any) -> Any:
    """What NumPy's promotion sees: a dtype, or `int` or `float` for a Python number."""
    if not isinstance(operand, Traced):
        return type(operand)
    return (float if operand.dtype.kind == "f" else int) if operand.weak else operand.dtype


@implements(np.result_type)
def result_type(*operands: Any) -> np.dtype:
    kinds = [_kind(each) if isinstance(each, Traced) else each for each in operands]
    return np.result_type(*(kind() if kind is int or kind is float else kind for kind in kinds))


def promoted(*operands: Any) -> list[Traced]:
    operands = tuple(map(_operand, operands))
    dtype = result_type(*operands)
    return [traced(operand, dtype) for operand in operands]


def _ufunc(ufunc: np.ufunc, build: str | Callable[..., Any], on_booleans: str | Callable[..., Any] = "") -> None:
    """`build` is an operator's name, or a function of operands that have the types of NumPy's loop."""

    def call(*operands: Any, dtype: Any = None) -> Any:
        operands = tuple(_operand(each) if dtype is None else traced(each, dtype) for each in operands)
        kinds = tuple(map(_kind, operands))
        weak = all(map(_is_weak, operands))
        try:
            loop = ufunc.resolve_dtypes((*(map(np.dtype, kinds) if weak else kinds), *[None] * ufunc.nout))
        except TypeError as error:
            raise TraceError(f"{ufunc.__name__} is not defined on {list(operands)}: {error}") from None
        if loop[0].kind != loop[ufunc.nin - 1].kind and loop[0].kind in "iu":  # comparing int64 with uint64
            loop = (np.dtype(np.float64),) * ufunc.nin
        if (
            loop[-1] == np.bool_
            and loop[0].kind in "iu"
            and loop[0].itemsize < 8
            and any(kind is int for kind in kinds)
        ):
            loop = (np.dtype(np.int64),) * ufunc.nin  # a Python int compares by value, even outside the array's range
        chosen = on_booleans if on_booleans and loop[0] == np.bool_ else build
        inputs = [_as_loop_type(operand, each) for operand, each in zip(operands, loop)]
        result = operate(chosen, *inputs) if isinstance(chosen, str) else chosen(*inputs)
        if weak and result.dtype != np.bool_ and result not in dict.fromkeys(inputs):
            result.weak = True
        return result

    implements(ufunc)(call)


def _as_loop_type(operand: Any, dtype: np.dtype) -> Traced:
    return operand if isinstance(operand, Traced) and operand.dtype == dtype else traced(operand, dtype)


def _through(dtype: Any, operator: str, **attributes: Any) -> Callable[..., Traced]:
    """For an operator that ONNX does not define on some types."""
    return lambda *operands: operate(operator, *(traced(each, dtype) for each in operands), **attributes)


def _floats_only(operator: str) -> Callable[[Traced], Traced]:
    return lambda x: operate(operator, x) if x.dtype.kind == "f" else x


def _float_test(operator: str) -> Callable[[Any], Any]:
    return lambda x: operate(operator, x) if x.dtype.kind == "f" else np.zeros_like(x, bool)


def _remainder(a: Any, b: Any) -> Any:
    if a.dtype.kind != "f":
        return operate("Mod", a, _divisor(b))
    rest = operate("Mod", a, b, fmod=1)
    return np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _is_safe_divisor(b: Traced) -> bool:
    return b.weak or (b.value.constant is not None and bool(b.value.constant.all()))


def _divisor(b: Any) -> Any:
    """In NumPy, an integer divided by zero gives zero, and leaves zero."""
    return b if _is_safe_divisor(b) else b + (b == 0)


def _floor_divide(a: Any, b: Any) -> Any:
    if a.dtype.kind == "f":
        return np.where(b == 0, a / b, _float_quotient(a, b))
    divisor = _divisor(b)
    rest = operate("Mod", a, divisor)
    if a.weak:  # this form keeps the formula of a size simple, but could overflow on data
        return operate("Div", a - rest, divisor)
    quotient = operate("Div", a, divisor)
    quotient = quotient - (a - quotient * divisor != rest) if a.dtype.kind == "i" else quotient
    return quotient if _is_safe_divisor(b) else quotient * (b != 0)


def _float_quotient(a: Any, b: Any) -> Any:
    rest = operate("Mod", a, b, fmod=1)
    return np.rint((a - rest) / b) - ((rest != 0) & ((rest < 0) != (b < 0)))


def _log1p(x: Any) -> Any:
    """log(1 + x), less the effect of rounding the sum."""
    total = 1 + x
    usable = (total > 0) & (total < math.inf)
    return np.log(total) - np.where(usable, (total - 1) - x, 0) / np.where(usable, total, 1)


def _logaddexp(a: Any, b: Any) -> Any:
    larger, smaller = np.where(a > b, a, b), np.where(a > b, b, a)
    return larger + np.log1p(np.exp(np.where(np.isinf(larger) & (a == b), 0, smaller - larger)))


def _signbit(x: Any) -> Any:
    return (x < 0) | ((x == 0) & (1 / x < 0))


def _arctan2(y: Any, x: Any) -> Any:
    steep = abs(y) > abs(x)
    over, under = np.where(steep, x, y), np.where(steep, y, x)
    corner = np.isinf(over) & np.isinf(under)
    ratio = np.where(corner, np.sign(over) * np.sign(under), over / np.where(under == 0, 1, under))
    half_turn = np.where(_signbit(y), traced(-math.pi, x.dtype), math.pi)
    angle = np.arctan(ratio)
    return np.where(steep, half_turn / 2 - angle, np.where(_signbit(x), angle + half_turn, angle))


def _at_least(dtype: type[np.floating], build: Callable[..., Any]) -> Callable[..., Traced]:
    """Computes in a type at least this wide, and rounds once."""

    def call(*operands: Traced) -> Traced:
        wide = np.promote_types(operands[0].dtype, dtype)
        return traced(build(*(traced(each, wide) for each in operands)), operands[0].dtype)

    return call


def _logarithm(base: int) -> Callable[[Any], Any]:
    """Exact at each power of the base: the nearest is divided out, and only the rest goes through `log`."""

    def logarithm(x: Any) -> Any:
        largest = int(-math.log(np.finfo(x.dtype).tiny, base))
        powers = np.array([float(Fraction(base) ** exponent) for exponent in range(-largest, largest + 1)], x.dtype)
        nearest = np.rint(np.log(x) * (1 / math.log(base)))
        nearest = np.minimum(np.where(nearest > -largest, nearest, -largest), largest)  # NaN must be an index too
        power = operate("Gather", powers, (nearest + largest).astype(np.int32))
        return nearest + np.log(x / power) * (1 / math.log(base))

    return logarithm


def _cbrt(x: Any) -> Any:
    """One step of Halley's method from a short estimate. An exact cube's root is short, so it is the estimate."""
    is_ordinary = (x != 0) & (abs(x) < math.inf)
    cube = np.where(is_ordinary, abs(x), 1)
    estimate = cube ** (1 / 3)
    shifted = estimate * 2.0**30
    estimate = (shifted + estimate) - shifted  # rounded to 23 bits, so that its square is exact
    quotient = cube / (estimate * estimate)
    root = estimate + estimate * ((quotient - estimate) / (2 * estimate + quotient))
    return np.where(is_ordinary, np.sign(x) * root, x)


def _hypot(a: Any, b: Any) -> Any:
    """For float64. Scaling by a power of two keeps the squares in range, and rounds nothing."""
    larger = np.maximum(abs(a), abs(b))
    scale = np.where(larger > 2.0**500, 2.0**-600, np.where(larger < 2.0**-500, 2.0**600, 1))
    total = np.square(a * scale) + np.square(b * scale)
    length = np.sqrt(np.where(total == 0, 1, total)) / scale  # the root's slope at zero would spoil a gradient
    return np.where(np.isinf(a) | np.isinf(b), math.inf, np.where(total == 0, 0, length))


def _scaled_like(ufunc: np.ufunc) -> Callable[[Any], Any]:
    """With NumPy's own factor, which in float32 is not the nearest to the true one."""
    return lambda x: x * ufunc(x.dtype.type(1))


def _shift(direction: str) -> Callable[[Traced, Traced], Traced]:
    def shift(x: Any, count: Any) -> Any:
        if x.dtype.kind == "u":
            return operate("BitShift", x, count, direction=direction)
        signs = -(x < 0).astype(x.dtype) if direction == "RIGHT" else 0  # ONNX shifts unsigned integers only
        return _through(np.uint64, "BitShift", direction=direction)(x ^ signs, count).astype(x.dtype) ^ signs

    return shift


for _name in "Sqrt Exp Log Sin Cos Tan Sinh Cosh Tanh Sign".split():  # noqa: SIM905
    _ufunc(getattr(np, _name.lower()), _name)
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _ufunc(getattr(np, f"arc{_name}"), f"A{_name}")
for _name in ("And", "Or", "Xor"):
    _ufunc(getattr(np, f"bitwise_{_name.lower()}"), f"Bitwise{_name}", _name)
    _ufunc(getattr(np, f"logical_{_name.lower()}"), _through(bool, _name))
for _function, _name in (
    (np.less, "Less"),
    (np.less_equal, "LessOrEqual"),
    (np.greater, "Greater"),
    (np.greater_equal, "GreaterOrEqual"),
):
    _ufunc(_function, _name, _through(np.int32, _name))
_ufunc(np.add, "Add", "Or")
_ufunc(np.subtract, "Sub")
_ufunc(np.multiply, "Mul", "And")
_ufunc(np.divide, "Div")
_ufunc(np.power, "Pow")
_ufunc(np.float_power, "Pow")
_ufunc(np.maximum, "Max", "Or")
_ufunc(np.minimum, "Min", "And")
_ufunc(np.fmax, lambda a, b: np.where((a > b) | (b != b), a, b))
_ufunc(np.fmin, lambda a, b: np.where((a < b) | (b != b), a, b))
_ufunc(np.equal, "Equal")
_ufunc(np.not_equal, lambda a, b: operate("Not", operate("Equal", a, b)))
_ufunc(np.logical_not, _through(bool, "Not"))
_ufunc(np.invert, "BitwiseNot", "Not")
_ufunc(np.left_shift, _shift("LEFT"))
_ufunc(np.right_shift, _shift("RIGHT"))
_ufunc(np.negative, lambda x: 0 - x if x.dtype.kind == "u" else operate("Neg", x))
_ufunc(np.positive, lambda x: x)
_ufunc(np.conjugate, lambda x: x)
_ufunc(np.absolute, "Abs", lambda x: x)
_ufunc(np.fabs, "Abs")
_ufunc(np.square, lambda x: x * x)
_ufunc(np.reciprocal, lambda x: 1 / x if x.dtype.kind == "f" else x * (abs(x) == 1))
_ufunc(np.cbrt, _at_least(np.float64, _cbrt))
_ufunc(np.floor, _floats_only("Floor"))
_ufunc(np.ceil, _floats_only("Ceil"))
_ufunc(np.rint, _floats_only("Round"))
_ufunc(np.trunc, lambda x: np.where(x < 0, np.ceil(x), np.floor(x)))
_ufunc(np.remainder, _remainder)
_ufunc(np.fmod, lambda a, b: operate("Mod", a, b if a.dtype.kind == "f" else _divisor(b), fmod=1))
_ufunc(np.floor_divide, _floor_divide)
_ufunc(np.exp2, lambda x: 2**x)
_ufunc(np.expm1, lambda x: np.tanh(x / 2) * (np.exp(x) + 1))
_ufunc(np.log2, _at_least(np.float32, _logarithm(2)))
_ufunc(np.log10, _at_least(np.float32, _logarithm(10)))
_ufunc(np.log1p, _log1p)
_ufunc(np.logaddexp, _logaddexp)
_ufunc(np.arctan2, _arctan2)
_ufunc(np.hypot, _at_least(np.float64, _hypot))
_ufunc(np.signbit, _signbit)
_ufunc(np.copysign, lambda a, b: np.where(_signbit(b), -abs(a), abs(a)))
_ufunc(np.heaviside, lambda x, half: np.where(x == 0, half, np.maximum(np.sign(x), 0)))
_ufunc(np.isnan, _float_test("IsNaN"))
_ufunc(np.isinf, _float_test("IsInf"))
_ufunc(np.isfinite, lambda x: ~(np.isnan(x) | np.isinf(x)))
for _angle in (np.deg2rad, np.radians, np.rad2deg, np.degrees):
    _ufunc(_angle, _at_least(np.float32, _scaled_like(_angle)))
implements(np.divmod)(lambda a, b: (a // b, a % b))
implements(np.copy, np.real)(lambda a: a)
implements(np.asarray, np.array)(lambda data, dtype=None: traced(data, dtype))


@implements(np.astype)
def astype(x: Traced, dtype: Any, copy: bool = True) -> Traced:
    return traced(x, np.dtype(dtype))


@implements(np.where)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return np.nonzero(condition)
    chosen = promoted(x, y)
    if chosen[0].dtype == np.bool_:  # few runtimes have Where on bools
        return (traced(condition, bool) & chosen[0]) | (~traced(condition, bool) & chosen[1])
    return operate("Where", traced(condition, bool), *chosen)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    *choices, result = promoted(*choicelist, default)
    pairs = reversed(list(zip(condlist, choices, strict=True)))
    return functools.reduce(lambda rest, pair: where(*pair, rest), pairs, result)


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = (a_min if min is None else min), (a_max if max is None else max)
    a = a if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


@implements(np.round, np.around)
def round_to(a: Any, decimals: int = 0) -> Any:
    if decimals < 0:
        return (np.rint(a / 10**-decimals) * 10**-decimals).astype(a.dtype)
    if a.dtype.kind != "f":
        return a
    return np.rint(a * 10**decimals) / 10**decimals if decimals else np.rint(a)


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind != "f":
        return x
    largest = np.finfo(x.dtype).max
    x = np.where(x == math.inf, largest if posinf is None else posinf, np.where(np.isnan(x), nan, x))
    return np.where(x == -math.inf, -largest if neginf is None else neginf, x)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return isclose(a, b, rtol, atol).all()
