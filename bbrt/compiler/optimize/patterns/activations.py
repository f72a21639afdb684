"""Activation functions that exporters spell out."""

from __future__ import annotations

import math

from bbrt.chain_functions import Function
from bbrt.compiler.ir.constants import scalar_of
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Node, Value
from bbrt.compiler.optimize.rewriting import either_order, rule, with_scalar
from bbrt.compiler.primitives.elementwise import apply, mapped, operands_of

MAX_FACTORS = 4
GATED = (Function.SWISH, Function.GELU, Function.GELU_BY_TANH, Function.HARD_SWISH)


def _close(number: float | None, wanted: float) -> bool:
    return number is not None and math.isclose(number, wanted, rel_tol=1e-6)


def _factors(value: Value, depth: int = MAX_FACTORS) -> tuple[list[Value], float]:
    """A product as its factors and a coefficient, in whatever order it was written."""
    x, coefficient = with_scalar(value, Function.MULTIPLY)
    parts = [x] if x else operands_of(value, Function.MULTIPLY)
    if not parts or not depth:
        return [value], 1.0
    factors: list[Value] = []
    coefficient = coefficient if x else 1.0
    for part in parts:
        inner, scale = _factors(part, depth - 1) if part.uses == 1 else ([part], 1.0)
        factors, coefficient = factors + inner, coefficient * scale
    return factors, coefficient


def _scale_of(value: Value, x: Value) -> float | None:
    """c, if `value` is c * x."""
    base, scale = with_scalar(value, Function.MULTIPLY)
    return 1.0 if value is x else scale if base is x else None


def _is_tanh_argument(value: Value, x: Value) -> bool:
    total, scale = with_scalar(value, Function.MULTIPLY)
    for linear, cubic in either_order(total, Function.ADD) if total else ():
        factors, coefficient = _factors(cubic)
        if linear is x and factors == [x, x, x]:
            return _close(coefficient, 0.044715) and _close(scale, math.sqrt(2 / math.pi))
    return False


def _activation(x: Value, gate: Value) -> tuple[Function, float] | None:
    """(f, c) if x * gate is c * f(x)."""
    if operands_of(gate, Function.SIGMOID) == [x]:
        return Function.SWISH, 1
    curve, offset = with_scalar(gate, Function.ADD)
    if curve and offset == 1:
        if (inner := operands_of(curve, Function.ERF)) and _close(_scale_of(inner[0], x), math.sqrt(0.5)):
            return Function.GELU, 2
        if (inner := operands_of(curve, Function.TANH)) and _is_tanh_argument(inner[0], x):
            return Function.GELU_BY_TANH, 2
    if (clipped := operands_of(gate, Function.CLIP)) and scalar_of(clipped[1]) == 0:
        line, offset = with_scalar(clipped[0], Function.ADD)
        top = scalar_of(clipped[2])
        if line and top and top > 0 and _close(offset, top / 2) and _close(_scale_of(line, x), top / 6):
            return Function.HARD_SWISH, top
    return None


@rule(mapped)
def gated_activation(node: Node) -> Value | None:
    if node.output.element != FLOAT32:
        return None
    factors, coefficient = _factors(node.output)
    for x, gate in (factors, factors[::-1]) if len(factors) == 2 else ():
        if x.shape == node.output.shape and (found := _activation(x, gate)):
            y, scale = apply(found[0], x), coefficient * found[1]
            return y if _close(scale, 1) else y * scale
    return None


@rule(mapped, after_layouts=True)
def repeated_scale(node: Node) -> Value | None:
    """(x * a) * b, where the two cancel. Their rounding can show, so x must be an activation that is inexact anyway."""
    inner, outer_scale = with_scalar(node.output, Function.MULTIPLY)
    if inner is None or inner.element != FLOAT32:
        return None
    x, inner_scale = with_scalar(inner, Function.MULTIPLY)
    cancels = x is not None and inner.uses == 1 and _close(inner_scale * outer_scale, 1)
    if x and cancels and any(operands_of(x, function) for function in GATED):
        return x
    return inner if outer_scale == 1 else None
