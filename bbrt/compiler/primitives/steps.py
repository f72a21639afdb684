"""The steps of element-wise chains, which every element-wise function comes down to."""

from __future__ import annotations

import numpy as np

from bbrt.chain_functions import Function
from bbrt.compiler.ir.building import primitive
from bbrt.compiler.ir.checks import broadcast_shapes
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import BOOL, FLOAT64, FLOATS, computed
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.chains import Step, chain


def step_type(*operands: Value, function: Function, element: int) -> Type:
    return Type(element, broadcast_shapes(*[operand.shape for operand in operands]))


@primitive(step_type, follows_layout=True, final=True)
def step(*operands: Value, function: Function, element: int) -> Value | None:
    """One step of a chain, on types that the kernel computes in. Fusion gathers these."""
    if any(operand.constant is None for operand in operands):
        return None
    only = Step(function, element, tuple(range(len(operands))))
    return chain(operands, [only], step_type(*operands, function=function, element=element))


def cast_steps(x: Value, element: int) -> Value:
    if x.element == element:
        return x
    if element == BOOL:
        wide = cast_steps(x, computed(x.element))
        return step(wide, constant(np.zeros((1,) * x.rank), wide.element), function=Function.NOT_EQUAL, element=BOOL)
    # A float64 goes straight to a narrow float, so that it is rounded once.
    between = FLOAT64 if x.element == FLOAT64 and element in FLOATS else computed(element)
    for stop in (computed(x.element), between, element):
        if stop != x.element:
            x = step(x, function=Function.CAST, element=stop)
    return x
