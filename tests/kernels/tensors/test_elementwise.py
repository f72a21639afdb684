import itertools
import math

import numpy as np
import pytest
from guarded import run_chain, scattered, step

from bbrt.chain_functions import Function
from bbrt.errors import RunError

FLOATS, INTEGERS = [np.float32, np.float64], [np.int32, np.int64, np.uint64]
SIZES = [0, 1, 1, 2, 3, 5, 8, 15, 16, 17, 33, 64, 130, 257, 513, 700]
ARITHMETIC = {
    "EQUAL": np.equal, "NOT_EQUAL": np.not_equal, "LESS": np.less, "LESS_EQUAL": np.less_equal, "ADD": np.add,
    "SUBTRACT": np.subtract, "MULTIPLY": np.multiply, "MAXIMUM": np.maximum, "MINIMUM": np.minimum,
    "NEGATIVE": np.negative, "ABSOLUTE": np.abs,
}  # fmt: skip
ON_DOUBLES = {
    "SQRT": np.sqrt, "FLOOR": np.floor, "CEIL": np.ceil, "ROUND": np.rint, "EXP": np.exp, "LOG": np.log,
    "TANH": np.tanh, "ERF": np.vectorize(math.erf), "EXPM1": np.expm1, "LOG1P": np.log1p, "SIN": np.sin, "COS": np.cos,
    "TAN": np.tan, "ASIN": np.arcsin, "ACOS": np.arccos, "ATAN": np.arctan, "SINH": np.sinh, "COSH": np.cosh,
    "ASINH": np.arcsinh, "ACOSH": np.arccosh, "ATANH": np.arctanh,
    "SIGMOID": lambda x: 1 / (1 + np.exp(-x)),
    "SWISH": lambda x: x / (1 + np.exp(-x)),
    "HARD_SWISH": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "GELU_BY_TANH": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}  # fmt: skip


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def edge_values(dtype):
    if dtype in FLOATS:
        return np.array([0, -0.0, 1, -1, 2.5, -7, 3, 1e30, np.inf, -np.inf, np.nan], dtype)
    limits = np.iinfo(dtype)
    return np.array([0, 1, 2, 7, limits.max, limits.max - 1, limits.min, *([-1, -2, -7] if limits.min else [])], dtype)


def all_pairs(dtype):
    return [axis.ravel() for axis in np.meshgrid(edge_values(dtype), edge_values(dtype))]


def apply(name, *operands, dtype=None):
    result = np.zeros(np.broadcast(*operands).shape, dtype or operands[-1].dtype)
    return run_chain(result, operands, step(Function[name], result.dtype, len(operands), *range(len(operands))))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_arithmetic_on_edge_values(dtype):
    for name, reference in ARITHMETIC.items():
        operands = all_pairs(dtype)[: reference.nin]
        expected = reference(*operands)
        np.testing.assert_array_equal(apply(name, *operands, dtype=expected.dtype), expected, err_msg=name)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_clip_and_multiply_add(dtype):
    x = edge_values(dtype)
    for low, high in [(1, 5), (5, 1)]:
        np.testing.assert_array_equal(apply("CLIP", x, dtype(low), dtype(high)), np.minimum(np.maximum(x, low), high))
    np.testing.assert_array_equal(apply("MULTIPLY_ADD", x, dtype(2), dtype(3)), x * 2 + 3)


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_division_and_powers(dtype):
    a, b = all_pairs(dtype)
    references = {"DIVIDE": np.divide, "TRUNCATED_REMAINDER": np.fmod, "FLOORED_REMAINDER": np.mod, "POWER": np.power}
    for name, reference in references.items():
        np.testing.assert_allclose(apply(name, a, b), reference(a, b), rtol=2 * np.finfo(dtype).eps, err_msg=name)
    np.testing.assert_array_equal(apply("LEAKY_RELU", a, dtype(0.25)), np.where(a < 0, a / 4, a))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_division_truncates_and_wraps(dtype):
    a, b = all_pairs(dtype)
    with pytest.raises(RunError, match="divided by zero"):
        apply("DIVIDE", a, b)
    a, b = a[b != 0], b[b != 0]
    np.testing.assert_array_equal(apply("DIVIDE", a, b), (a - np.fmod(a, b)) // b)
    np.testing.assert_array_equal(apply("TRUNCATED_REMAINDER", a, b), np.fmod(a, b))
    np.testing.assert_array_equal(apply("FLOORED_REMAINDER", a, b), np.mod(a, b))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_powers_and_bits(dtype):
    a, b = all_pairs(dtype)
    np.testing.assert_array_equal(apply("POWER", a[b >= 0], b[b >= 0]), a[b >= 0] ** b[b >= 0])
    for name in ("BITWISE_AND", "BITWISE_OR", "BITWISE_XOR"):
        np.testing.assert_array_equal(apply(name, a, b), getattr(np, name.lower())(a, b))
        np.testing.assert_array_equal(apply(name, a > 1, b > 1), getattr(np, name.lower())(a > 1, b > 1))
    distances = np.array([0, 1, 31, 32, 63, 64, 100], dtype)[:, None]
    np.testing.assert_array_equal(apply("SHIFT_LEFT", a, distances), a << distances)
    np.testing.assert_array_equal(apply("SHIFT_RIGHT", a, distances), a >> distances)


def test_negative_integer_powers():
    assert apply("POWER", np.int32([1, -1, -1, 2, -3]), np.int32([-5, -3, -2, -1, -1])).tolist() == [1, -1, 1, 0, 0]


@pytest.mark.parametrize("name", ON_DOUBLES)
def test_functions_of_doubles(name):
    x = np.linspace(-4, 4, 81)
    np.testing.assert_allclose(apply(name, x), ON_DOUBLES[name](x), rtol=1e-14, atol=1e-15)


def test_casts():
    narrow = [(dtype, np.int32) for dtype in (np.int8, np.uint8, np.int16, np.uint16)] + [(np.uint32, np.int64)]
    for source, target in [*itertools.product(FLOATS + INTEGERS, repeat=2), *narrow, *[pair[::-1] for pair in narrow]]:
        x = np.array([0, 1.9, 2.5, 1e9], source) if source in FLOATS else edge_values(source)
        np.testing.assert_array_equal(apply("CAST", x, dtype=target), x.astype(target))
    assert apply("CAST", np.array([True, False]), dtype=np.int32).tolist() == [1, 0]


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
def test_where(dtype):
    condition, x = np.arange(37) % 3 == 0, np.arange(74).reshape(2, 37).astype(dtype)
    np.testing.assert_array_equal(apply("WHERE", condition, x, dtype(9)), np.where(condition, x, 9))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_chains_over_random_strides_and_broadcasts(dtype):
    random = np.random.default_rng(1)
    steps = [
        step(Function.MULTIPLY, dtype, 4, 0, 1),
        step(Function.LESS, bool, 5, 4, 2),
        step(Function.SUBTRACT, dtype, 4, 4, 2),
        step(Function.WHERE, dtype, 3, 5, 4, 0),
    ]
    for _ in range(300):
        shape = tuple(random.choice(SIZES, random.integers(0, 5)))
        if np.prod(shape) > 30_000:
            continue
        shapes = [[1 if random.random() < 0.3 else size for size in shape][random.choice([0, 0, 1]) :] for _ in "abc"]
        arrays = [np.asarray(random.integers(-99, 99, own), dtype) for own in [*shapes, shape]]
        a, b, c, y = (scattered(array, random) if random.random() < 0.5 else array for array in arrays)
        expected = np.broadcast_to(np.where(a * b < c, a * b - c, a), shape)
        np.testing.assert_array_equal(run_chain(y, [a, b, c], *steps), expected)


@pytest.mark.parametrize("count", [*range(1, 35), 127, 129, 511, 512, 513, 4095, 4097, 9001])
def test_every_tail(count):
    x = np.arange(count, dtype=np.float32)
    np.testing.assert_array_equal(apply("ADD", x, np.float32(1)), x + 1)


def test_a_temporary_may_change_its_width_in_place():
    x = np.arange(100, dtype=np.int32)
    steps = [step(Function.ADD, np.int32, 2, 0, 0), step(Function.CAST, np.int64, 2, 2)]
    steps.append(step(Function.NEGATIVE, np.int64, 1, 2))
    np.testing.assert_array_equal(run_chain(x.astype(np.int64), [x], *steps), -2 * x)


@pytest.mark.parametrize(
    "malformed",
    [
        step(Function.ADD, np.float32, 1, 0, 5),  # a register that nothing wrote
        step(Function.ADD, np.float32, 1, 0, 99),
        step(Function.ADD, np.float32, 0, 0, 0),  # overwrites an input
        step(Function.ADD, np.float32, 2, 0, 0),  # never writes the output
        step(Function.ADD, np.float64, 1, 0, 0),
        step(Function.LESS, np.float32, 1, 0, 0),  # a comparison gives bool
        step(Function.BITWISE_OR, np.float32, 1, 0, 0),
        step(Function.FUNCTION_COUNT, np.float32, 1, 0, 0),
        step(Function.WHERE, np.float32, 1, 0, 0, 0),
    ],
)
def test_refuses_malformed_steps(malformed):
    with pytest.raises(RunError, match="do not agree"):
        run_chain(np.zeros(4, np.float32), [np.zeros(4, np.float32)], malformed)
