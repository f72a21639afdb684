"""Element-wise functions. Operands broadcast, and Python numbers take the type of the values beside them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from bbrt.chain_functions import Function
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import primitive
from bbrt.compiler.ir.checks import broadcast_shapes, require, same_element
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import BOOL, INT32, INT64, computed
from bbrt.compiler.ir.graph import Arithmetic, Value
from bbrt.compiler.primitives.contents import MAX_CONTENTS, symbolic_contents, tensor_of
from bbrt.compiler.primitives.steps import cast_steps, step, step_type
from bbrt.compiler.primitives.views import with_rank
from bbrt.kernels.tensors.elementwise import supports

COMPARISONS = (Function.EQUAL, Function.NOT_EQUAL, Function.LESS, Function.LESS_EQUAL)


def _truncating_divide(a: Dim, b: Dim) -> Dim:
    require(dims.select(b, 1, 0), "an integer was divided by zero")
    return dims.select(dims.less(a * b, 0), -(-a // b), a // b)


_ON_SIZES: dict[Function, Callable[..., Dim]] = {
    Function.ADD: lambda a, b: a + b,
    Function.SUBTRACT: lambda a, b: a - b,
    Function.MULTIPLY: lambda a, b: a * b,
    Function.DIVIDE: _truncating_divide,
    Function.TRUNCATED_REMAINDER: lambda a, b: a - b * _truncating_divide(a, b),
    Function.FLOORED_REMAINDER: lambda a, b: _truncating_divide(0, b) + a - b * dims.floor_divide(a, b),
    Function.NEGATIVE: lambda a: -a,
    Function.ABSOLUTE: lambda a: dims.maximum(a, -a),
    Function.MAXIMUM: dims.maximum,
    Function.MINIMUM: dims.minimum,
    Function.CLIP: lambda a, low, high: dims.minimum(dims.maximum(a, low), high),
    Function.EQUAL: dims.equal,
    Function.NOT_EQUAL: lambda a, b: dims.select(a - b, 1, 0),
    Function.LESS: dims.less,
    Function.LESS_EQUAL: dims.at_most,
    Function.WHERE: dims.select,
}
_ON_CONDITIONS: dict[Function, Callable[..., Dim]] = _ON_SIZES | {
    Function.BITWISE_AND: dims.both,
    Function.BITWISE_OR: dims.either,
    Function.BITWISE_XOR: _ON_SIZES[Function.NOT_EQUAL],
}


@primitive(step_type, follows_layout=True)
def mapped(*operands: Value, function: Function, element: int) -> Value:
    """A function of operands of one rank, of any types. Build it with `apply` or the functions below."""
    if function == Function.CAST:
        return cast_steps(operands[0], element)
    working = operands[-1].element
    if function == Function.WHERE or supports(function, working):
        return step(*operands, function=function, element=element)
    working = computed(working)
    widened = [cast_steps(operand, working) for operand in operands]
    return cast_steps(step(*widened, function=function, element=BOOL if function in COMPARISONS else working), element)


def operands_of(value: Value, function: Function) -> list[Value] | None:
    """The operands from which an element-wise `function` made `value`, if it did."""
    node = value.node
    return node.inputs if node and node.op in (mapped, step) and node.attributes["function"] == function else None


def apply(function: Function, *operands: Any) -> Value:
    numbers = operands[1:] if function == Function.WHERE else operands
    element = same_element(*(operand for operand in numbers if isinstance(operand, Value)))
    values = [operand if isinstance(operand, Value) else constant(operand, element) for operand in operands]
    if function == Function.WHERE:
        require(values[0].element == BOOL, "expected a bool condition, found {0}", values[0])
    elif not supports(function, element):
        usable = supports(function, computed(element))
        require(usable, "{0} is not defined on {1}", function.name.lower(), values[0])
    result = BOOL if function in COMPARISONS else element
    on_sizes = (_ON_CONDITIONS if element == BOOL else _ON_SIZES).get(function)
    if on_sizes and (contents := symbolic_contents(values)):
        shape: Any = broadcast_shapes(*(part.shape for part in contents))
        small = all(abs(size) < 2**40 for part in contents for size in part.flat if isinstance(size, int))
        if dims.product(shape) <= MAX_CONTENTS and (small or function >= Function.MAXIMUM or result == BOOL):  # type: ignore[operator]
            return tensor_of(np.frompyfunc(on_sizes, len(contents), 1)(*contents), result)
    rank = max(value.rank for value in values)
    return mapped(*(with_rank(value, rank) for value in values), function=function, element=result)


def cast(x: Value, element: int) -> Value:
    if x.element == element:
        return x
    if element in (INT64, INT32, BOOL) and (contents := symbolic_contents([x])):
        if element == BOOL:
            return not_equal(x, 0)
        # A size can pass 2**31 only in theory, but a constant beside it, such as the end of a Slice, really does.
        if all(abs(size) < 2**31 for size in contents[0].flat if isinstance(size, int)) or element == INT64:
            return tensor_of(contents[0], element)
    computed(x.element), computed(element)  # both must be numbers
    return mapped(x, function=Function.CAST, element=element)


def widened(x: Value) -> Value:
    """`x` in the type that kernels compute in."""
    return cast(x, computed(x.element))


def _function(function: Function) -> Callable[..., Value]:
    return lambda *operands: apply(function, *operands)


add = _function(Function.ADD)
subtract = _function(Function.SUBTRACT)
multiply = _function(Function.MULTIPLY)
divide = _function(Function.DIVIDE)
power = _function(Function.POWER)
maximum = _function(Function.MAXIMUM)
minimum = _function(Function.MINIMUM)
clip = _function(Function.CLIP)
negative = _function(Function.NEGATIVE)
absolute = _function(Function.ABSOLUTE)
sqrt = _function(Function.SQRT)
floor = _function(Function.FLOOR)
ceil = _function(Function.CEIL)
round_to_even = _function(Function.ROUND)
exp = _function(Function.EXP)
log = _function(Function.LOG)
tanh = _function(Function.TANH)
erf = _function(Function.ERF)
sigmoid = _function(Function.SIGMOID)
where = _function(Function.WHERE)
equal = _function(Function.EQUAL)
not_equal = _function(Function.NOT_EQUAL)
less = _function(Function.LESS)
less_equal = _function(Function.LESS_EQUAL)
logical_and = _function(Function.BITWISE_AND)
logical_or = _function(Function.BITWISE_OR)
logical_xor = _function(Function.BITWISE_XOR)

Value.arithmetic = Arithmetic(add, subtract, multiply, divide, negative)


def logical_not(x: Value) -> Value:
    return logical_xor(x, True)
