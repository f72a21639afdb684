"""The derivatives of element-wise functions."""

from __future__ import annotations

import math
from collections.abc import Callable

from bbrt.chain_functions import Function
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import (
    apply,
    equal,
    erf,
    exp,
    less,
    less_equal,
    log,
    logical_and,
    maximum,
    minimum,
    power,
    round_to_even,
    sigmoid,
    sqrt,
    tanh,
    where,
)


def signed(g: Value, x: Value) -> Value:
    """g * sign(x)."""
    return where(less(x, 0), -g, where(less(0, x), g, 0))


def _if_above(g: Value, a: Value, b: Value) -> Value:
    """A tie gives half to each side, which is right where the kinks of two functions cancel, as in Softplus."""
    return where(less(b, a), g, where(equal(a, b), g * 0.5, 0))


def _gelu_by_tanh(g: Value, y: Value, x: Value) -> Value:
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    t = tanh(x * (x * x * (cubic * scale) + scale))
    return g * 0.5 * (1 + t + x * (1 - t * t) * (x * x * (3 * cubic * scale) + scale))


def _swish(g: Value, y: Value, x: Value) -> Value:
    return g * (y + sigmoid(x) * (1 - y))


_REMAINDER = (lambda g, y, a, b: g, lambda g, y, a, b: g * round_to_even((y - a) / b))

# For each operand, its gradient from the result's gradient g, the result y and the operands. None stands for zero.
SLOPES: dict[Function, tuple[Callable[..., Value] | None, ...]] = {
    Function.WHERE: (None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)),
    Function.ADD: (lambda g, y, a, b: g, lambda g, y, a, b: g),
    Function.SUBTRACT: (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    Function.MULTIPLY: (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    Function.DIVIDE: (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y),
    Function.MULTIPLY_ADD: (lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, lambda g, y, a, b, c: g),
    Function.MAXIMUM: (lambda g, y, a, b: _if_above(g, a, b), lambda g, y, a, b: _if_above(g, b, a)),
    Function.MINIMUM: (lambda g, y, a, b: _if_above(g, b, a), lambda g, y, a, b: _if_above(g, a, b)),
    Function.CLIP: (
        lambda g, y, x, low, high: where(logical_and(less_equal(low, x), less_equal(x, high)), g, 0),
        lambda g, y, x, low, high: where(logical_and(less(x, low), less_equal(low, high)), g, 0),
        lambda g, y, x, low, high: where(less(high, maximum(x, low)), g, 0),
    ),
    Function.NEGATIVE: (lambda g, y, x: -g,),
    Function.ABSOLUTE: (lambda g, y, x: signed(g, x),),
    Function.POWER: (
        lambda g, y, a, b: g * b * power(a, where(equal(b, 0), 1, b - 1)),
        lambda g, y, a, b: g * y * log(where(equal(a, 0), 1, a)),
    ),
    Function.TRUNCATED_REMAINDER: _REMAINDER,
    Function.FLOORED_REMAINDER: _REMAINDER,
    Function.SQRT: (lambda g, y, x: g * 0.5 / y,),
    Function.FLOOR: (None,),
    Function.CEIL: (None,),
    Function.ROUND: (None,),
    Function.EXP: (lambda g, y, x: g * y,),
    Function.LOG: (lambda g, y, x: g / x,),
    Function.TANH: (lambda g, y, x: g * (1 - y * y),),
    Function.ERF: (lambda g, y, x: g * exp(-x * x) * (2 / math.sqrt(math.pi)),),
    Function.SIGMOID: (lambda g, y, x: g * y * (1 - y),),
    Function.SWISH: (_swish,),
    Function.HARD_SWISH: (lambda g, y, x: where(less(x, -3), 0, where(less(3, x), g, g * (x / 3 + 0.5))),),
    Function.GELU: (
        lambda g, y, x: g * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5 + x * exp(x * x * -0.5) / math.sqrt(2 * math.pi)),
    ),
    Function.GELU_BY_TANH: (_gelu_by_tanh,),
    Function.LEAKY_RELU: (lambda g, y, x, a: where(less(x, 0), g * a, g), lambda g, y, x, a: g * minimum(x, 0)),
    Function.EXPM1: (lambda g, y, x: g * exp(x),),
    Function.LOG1P: (lambda g, y, x: g / (1 + x),),
    Function.SIN: (lambda g, y, x: g * apply(Function.COS, x),),
    Function.COS: (lambda g, y, x: -g * apply(Function.SIN, x),),
    Function.TAN: (lambda g, y, x: g * (1 + y * y),),
    Function.ASIN: (lambda g, y, x: g / sqrt(1 - x * x),),
    Function.ACOS: (lambda g, y, x: -g / sqrt(1 - x * x),),
    Function.ATAN: (lambda g, y, x: g / (1 + x * x),),
    Function.SINH: (lambda g, y, x: g * apply(Function.COSH, x),),
    Function.COSH: (lambda g, y, x: g * apply(Function.SINH, x),),
    Function.ASINH: (lambda g, y, x: g / sqrt(x * x + 1),),
    Function.ACOSH: (lambda g, y, x: g / sqrt(x * x - 1),),
    Function.ATANH: (lambda g, y, x: g / (1 - x * x),),
}
