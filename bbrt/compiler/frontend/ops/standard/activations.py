"""Activation functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from bbrt.chain_functions import Function
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require
from bbrt.compiler.ir.elements import FLOAT64, FLOATS
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import (
    absolute,
    apply,
    cast,
    clip,
    exp,
    less,
    maximum,
    sigmoid,
    tanh,
    where,
    widened,
)
from bbrt.compiler.primitives.views import along


def activation(function: Callable[..., Value]) -> Any:
    """Registers an operator that takes several steps, and rounds to a narrow type only after the last."""

    @functools.wraps(function)
    def build(x: Value, **attributes: Any) -> Value:
        return cast(function(widened(x) if x.element in FLOATS else cast(x, FLOAT64), **attributes), x.element)

    return operator(build)


@operator
def Relu(x: Value) -> Value:
    return maximum(x, 0)


@operator
def Sigmoid(x: Value) -> Value:
    return sigmoid(x)


@operator
def HardSwish(x: Value) -> Value:
    return apply(Function.HARD_SWISH, x)


@operator
def Gelu(x: Value, *, approximate: str = "none") -> Value:
    require(approximate in ("none", "tanh"), "approximate must be none or tanh, not {0}", approximate)
    return apply(Function.GELU if approximate == "none" else Function.GELU_BY_TANH, x)


@operator
def PRelu(x: Value, slope: Value, *, opset: int) -> Value:
    if opset < 7 and slope.rank == 1 < x.rank:
        slope = along(slope, 1, x.rank)
    return apply(Function.LEAKY_RELU, x, slope) if x.element in FLOATS else where(less(x, 0), x * slope, x)


@activation
def LeakyRelu(x: Value, *, alpha: float) -> Value:
    return apply(Function.LEAKY_RELU, x, alpha)


@activation
def ThresholdedRelu(x: Value, *, alpha: float = 1.0) -> Value:  # ONNX has no schema for it below opset 10
    return where(less(alpha, x), x, 0)


@activation
def Swish(x: Value, *, alpha: float) -> Value:
    return apply(Function.SWISH, x) if alpha == 1 else x * sigmoid(x * alpha)


@activation
def HardSigmoid(x: Value, *, alpha: float, beta: float) -> Value:
    return clip(x * alpha + beta, 0, 1)


@activation
def Elu(x: Value, *, alpha: float) -> Value:
    return where(less(x, 0), apply(Function.EXPM1, x) * alpha, x)


@activation
def Selu(x: Value, *, alpha: float, gamma: float) -> Value:
    return Elu(x, alpha=alpha) * gamma


@activation
def Celu(x: Value, *, alpha: float) -> Value:
    return where(less(x, 0), apply(Function.EXPM1, x / alpha) * alpha, x)


@activation
def Softplus(x: Value) -> Value:
    return maximum(x, 0) + apply(Function.LOG1P, exp(-absolute(x)))


@activation
def Softsign(x: Value) -> Value:
    return x / (absolute(x) + 1)


@activation
def Mish(x: Value) -> Value:
    return x * tanh(Softplus(x))


@activation
def Shrink(x: Value, *, bias: float, lambd: float) -> Value:
    return where(less(x, -lambd), x + bias, where(less(lambd, x), x - bias, 0))
