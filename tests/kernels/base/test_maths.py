"""Holds each function of bbrt/kernels/base/maths.pxd to the error bound that it states."""

import math

import numpy as np
import pytest
from guarded import run_chain, step

from bbrt.chain_functions import Function

FLOAT = np.finfo(np.float32)
erf, erfc = np.vectorize(math.erf, otypes=[float]), np.vectorize(math.erfc, otypes=[float])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


RELATIVE_BOUNDS = {
    "EXP": (np.exp, 3e-7),
    "LOG": (np.log, 3e-7),
    "TANH": (np.tanh, 5e-7),
    "ERF": (erf, 5e-7),
    "SIGMOID": (sigmoid, 5e-7),
}
RARE = {name.upper().replace("ARC", "A"): getattr(np, name) for name in (
    "expm1", "log1p", "sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "arcsinh", "arccosh",
    "arctanh",
)}  # fmt: skip
# These multiply x by a gate between 0 and 1, and the bound is on that gate's absolute error.
GATES = {
    "SWISH": sigmoid,
    "GELU": lambda x: erfc(-x / math.sqrt(2)) / 2,
    "GELU_BY_TANH": lambda x: (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "HARD_SWISH": lambda x: np.clip(x / 6 + 0.5, 0, 1),
}
SPECIAL = np.float32([0, -0.0, np.inf, -np.inf, np.nan, -np.nan, FLOAT.max, FLOAT.min])


@pytest.fixture(scope="module")
def samples():
    """Finite floats of every exponent, and many more where the functions bend."""
    random = np.random.default_rng(0)
    everywhere = random.integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    near = [random.uniform(-reach, reach, 100_000) for reach in (2, 10, 105)] + [random.uniform(0.6, 1.5, 100_000)]
    return np.concatenate([everywhere[np.isfinite(everywhere)], *near]).astype(np.float32)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def apply(name, x):
    return run_chain(x, [x], step(Function[name], np.float32, 1, 0))


def assert_same_floats(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("name", RELATIVE_BOUNDS)
def test_relative_error(name, samples):
    reference, bound = RELATIVE_BOUNDS[name]
    actual, expected = apply(name, samples), reference(samples.astype(float))
    normal = (FLOAT.tiny <= abs(expected)) & (abs(expected) <= FLOAT.max)
    assert abs(actual[normal] / expected[normal] - 1).max() < bound
    np.testing.assert_allclose(actual[~normal], expected[~normal].astype(np.float32), rtol=0, atol=FLOAT.tiny)


@pytest.mark.parametrize("name", RELATIVE_BOUNDS)
def test_special_values(name):
    actual, expected = apply(name, SPECIAL), RELATIVE_BOUNDS[name][0](SPECIAL.astype(float)).astype(np.float32)
    exact = ~np.isfinite(expected) | (abs(expected) <= 1)
    assert_same_floats(actual[exact], expected[exact])


@pytest.mark.parametrize("name", GATES)
def test_gated_functions(name, samples):
    x = samples.astype(float)
    assert (abs(apply(name, samples) - x * GATES[name](x)) <= 4e-7 * abs(x) + FLOAT.smallest_subnormal).all()
    assert_same_floats(apply(name, np.float32([0, np.inf, np.nan])), np.float32([0, np.inf, np.nan]))


@pytest.mark.parametrize(("name", "low"), [("TANH", -1), ("ERF", -1), ("SIGMOID", 0)])
def test_saturating_functions_stay_in_range(name, low, samples):
    actual = apply(name, samples)
    assert (actual.min(), actual.max()) == (low, 1)


def test_exp_reaches_the_denormals():
    x = np.linspace(-104, -87.5, 1000, dtype=np.float32)
    np.testing.assert_allclose(apply("EXP", x), np.exp(x.astype(float)), rtol=3e-7, atol=FLOAT.smallest_subnormal)


@pytest.mark.parametrize(
    ("name", "reference"),
    [("FLOOR", np.floor), ("CEIL", np.ceil), ("ROUND", np.rint), ("ABSOLUTE", np.abs), ("SQRT", np.sqrt)],
)
def test_exact_functions(name, reference, samples):
    halves = np.arange(-8, 9) / 2
    x = np.concatenate([samples, SPECIAL, halves, halves + 2**23, halves - 2**23]).astype(np.float32)
    assert_same_floats(apply(name, x), reference(x))


@pytest.mark.parametrize("name", ["GELU", "GELU_BY_TANH"])
def test_gelu_keeps_its_digits_in_the_negative_tail(name):
    x = np.linspace(-4.2, -1, 1000, dtype=np.float32)
    np.testing.assert_allclose(apply(name, x), x * GATES[name](x.astype(float)), rtol=5e-4)


@pytest.mark.parametrize("name", RARE)
def test_rare_functions(name, samples):
    x = np.concatenate([samples, SPECIAL, np.float32([1, -1, 89, 8191.5, 8193])])
    expected = RARE[name](x.astype(float))
    near_zeros = 1e-7 * (abs(x) > 1) * (1 + expected**2) if name in ("SIN", "COS", "TAN") else 0
    actual, rounded = apply(name, x), expected.astype(np.float32)
    finite = np.isfinite(rounded)
    assert (abs(actual - expected) <= 1e-6 * abs(expected) + near_zeros + FLOAT.tiny)[finite].all()
    assert_same_floats(actual[~finite | (x == 0)], rounded[~finite | (x == 0)])
