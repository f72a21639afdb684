import ml_dtypes
import numpy as np
import pytest
from guarded import run_chain, step

from bbrt.chain_functions import Function
from bbrt.program import BFLOAT16, ELEMENT_NAMES

SMALL_FLOATS = [np.float16] + [
    getattr(ml_dtypes, name) for name in ELEMENT_NAMES[BFLOAT16:] if "float" in name and "e8m0" not in name
]


def cast(x, dtype):
    return run_chain(np.empty(x.shape, dtype), [x], step(Function.CAST, dtype, 1, 0))


def every_value(dtype):
    return np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)


def assert_identical(actual, expected):
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", [*SMALL_FLOATS, ml_dtypes.float8_e8m0fnu])
def test_every_small_float_widens_exactly(dtype):
    x = every_value(dtype)[:-1], every_value(dtype)[-1:]
    for part in x:
        assert_identical(cast(part, np.float32), part)


@pytest.mark.parametrize("dtype", SMALL_FLOATS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_narrowing_rounds_to_even_on_each_side_of_every_tie(dtype):
    values = np.unique(every_value(dtype).astype(np.float64))
    values = values[np.isfinite(values)]
    beyond = 2 * values[-1] - values[-2]
    values = np.concatenate([[-beyond], values, [beyond]])
    ties = ((values[1:] + values[:-1]) / 2).astype(np.float32)
    special = np.float32([np.nan, np.inf, -np.inf, -0.0, 1e-45, -1e-45, 3.4e38, -3.4e38])
    x = np.concatenate(
        [values.astype(np.float32), ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), special]
    )
    assert_identical(cast(x, dtype), x.astype(dtype))


@pytest.mark.parametrize("dtype", SMALL_FLOATS)
def test_float64_is_rounded_once(dtype):
    eps = float(ml_dtypes.finfo(dtype).eps)
    x = np.tile([1 + eps / 2 + 1e-12, 1 + eps / 2, 1 + 1.5 * eps - 1e-12, -1 - eps / 2 - 1e-12, 1e-300], 61)
    np.testing.assert_array_equal(cast(x, dtype).astype(float), np.tile([1 + eps, 1, 1 + eps, -1 - eps, 0], 61))


def test_powers_of_two_round_down_and_have_no_zero():
    x = np.array([1, 1.999, 2, 0.3, 2.0**-127, 2.0**-126 - 2.0**-170, 3e38, 2.0**-128, 0, np.inf, np.nan])
    expected = [1, 1, 2, 0.25, 2.0**-127, 2.0**-127, 2.0**127] + [np.nan] * 4
    np.testing.assert_array_equal(cast(x, ml_dtypes.float8_e8m0fnu).astype(float), expected)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2])
def test_small_integers_wrap(dtype):
    x = np.arange(-40, 41, dtype=np.int32)
    assert cast(x, dtype).tobytes() == x.astype(dtype).tobytes()
    np.testing.assert_array_equal(cast(x.astype(dtype), np.int32), x.astype(dtype).astype(np.int32))
