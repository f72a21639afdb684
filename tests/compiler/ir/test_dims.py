"""The formula algebra, and the integer program made from it, against plain evaluation."""

import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bbrt.compiler.ir import dims
from bbrt.compiler.schedule.registers import Registers
from bbrt.runtime.arena import STEP_OPERATIONS

SYMBOLS = [dims.Symbol(name, high=40) for name in "abc"]
# Each is (on formulas, on integers).
BINARY = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.less, lambda a, b: int(a < b)),
    (dims.equal, lambda a, b: int(a == b)),
    (lambda a, b: dims.select(a, b, a - b), lambda a, b: b if a else a - b),
    (lambda a, b: dims.floor_divide(a, dims.maximum(b, 1)), lambda a, b: a // max(b, 1)),
    (lambda a, b: (a + b) // 3, lambda a, b: (a + b) // 3),
    (lambda a, b: (2 * a - b) // -4, lambda a, b: (2 * a - b) // -4),
    (lambda a, b: a % 2 + b, lambda a, b: a % 2 + b),
    (lambda a, b: dims.floor_divide(a * b, b * b + 1), lambda a, b: a * b // (b * b + 1)),
]
trees = st.recursive(
    st.integers(-5, 9) | st.sampled_from(SYMBOLS),
    lambda parts: st.tuples(st.sampled_from(BINARY), parts, parts),
    max_leaves=7,
)
values = st.fixed_dictionaries({symbol: st.integers(0, 3) | st.integers(0, 40) for symbol in SYMBOLS})
seeded = settings(max_examples=600, deadline=None, derandomize=True)


def build(tree, numbers=None):
    if isinstance(tree, tuple):
        return tree[0][numbers is not None](build(tree[1], numbers), build(tree[2], numbers))
    if isinstance(tree, int):
        return tree
    return tree.size if numbers is None else numbers[tree]


def run_steps(formula, numbers):
    registers = Registers()
    result = registers.of(formula)
    for symbol, number in numbers.items():
        index = registers.symbol(symbol)
        registers.values[index] = number
    functions = {
        "add": operator.add,
        "multiply": operator.mul,
        "floor_divide": operator.floordiv,
        "min": min,
        "max": max,
    }
    for operation, target, *sources in registers.steps:
        a, b, c = (registers.values[source] for source in sources)
        [name] = [name for name, code in STEP_OPERATIONS.items() if code == operation]
        registers.values[target] = (b if a else c) if name == "select" else functions[name](a, b)
    return registers.values[result]


@seeded
@given(trees, values)
def test_formulas_mean_what_was_written(tree, numbers):
    formula, expected = build(tree), build(tree, numbers)
    low, high = dims.bounds(formula)
    assert low <= expected <= high
    assert dims.substitute(formula, numbers) == expected == run_steps(formula, numbers)
    names = {symbol.name: number for symbol, number in numbers.items()} | {"select": lambda a, b, c: b if a else c}
    assert eval(dims.describe(formula, levels=99), names) == expected


@seeded
@given(trees, trees, values)
def test_proofs_hold(first, second, numbers):
    if dims.is_at_most(build(first), build(second)):
        assert build(first, numbers) <= build(second, numbers)


def test_normal_forms():
    a, b, c = (symbol.size for symbol in SYMBOLS)
    assert (a + b) * (a - b) == a * a - b * b
    assert (12 * a * b) // (4 * a) == 3 * b
    assert ((a - 1) // 2 + 1 - 1) // 2 + 1 == (a + 3) // 4
    assert dims.broadcast(dims.broadcast(a, b), 1, c, a) == dims.broadcast(c, b, a)
    assert dims.is_at_most(dims.minimum(a, 7), a) and dims.is_at_most(a // 2, a) and not dims.is_at_most(a, b)


def test_fractional_scale_is_worked_out_in_float32():
    a = SYMBOLS[0]
    for length in range(41):
        assert dims.substitute(dims.scale(a.size, 0.7), {a: length}) == int(np.float32(length) * np.float32(0.7))
