"""Where NumPy's result is exact, or is rounded by a simple rule, a traced function gives the same bits."""

import numpy as np
import pytest
from tracing_support import check_gradient, check_vmap, like_numpy

import bbrt

each_float = pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])


def assert_same_bits(function, *arrays, expected=None):
    np.testing.assert_array_equal(
        bbrt.jit(function)(*arrays), function(*arrays) if expected is None else expected, strict=True
    )


@each_float
def test_logarithms_of_powers(dtype):
    limits = np.finfo(dtype)
    exponents = np.arange(limits.minexp - limits.nmant, limits.maxexp).astype(dtype)
    assert_same_bits(np.log2, np.exp2(exponents), expected=exponents)
    assert_same_bits(np.exp2, exponents)
    exponents = np.arange(int(np.log10(limits.tiny)), int(np.log10(limits.max)) + 1)
    powers = np.array([float(f"1e{exponent}") for exponent in exponents], dtype)
    assert_same_bits(np.log10, powers, expected=exponents.astype(dtype))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
@pytest.mark.parametrize("logarithm", [np.log2, np.log10])
def test_counting_digits(logarithm, dtype):
    numbers = np.arange(1, 1_000_001).astype(dtype)
    assert_same_bits(lambda x: np.stack([np.floor(logarithm(x)), np.ceil(logarithm(x))]), numbers)


@each_float
def test_roots_of_exact_cubes_and_sums_of_squares(dtype):
    largest = int(2 ** ((np.finfo(dtype).nmant + 1) / 3))
    roots = np.arange(-largest, largest + 1).astype(dtype)
    assert_same_bits(
        np.cbrt, np.stack([roots * roots * roots, roots * roots * roots / 512]), expected=np.stack([roots, roots / 8])
    )
    m, n = np.arange(1, 30)[:, None], np.arange(1, 30)
    a, b, c = (side.astype(dtype) for side in (m * m - n * n, 2 * m * n, m * m + n * n))
    for scale in 1, np.finfo(dtype).tiny, dtype(2) ** (np.finfo(dtype).maxexp - 12):
        assert_same_bits(np.hypot, a * scale, b * scale, expected=c * scale)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_accuracy_over_the_whole_range(dtype):
    largest = np.finfo(dtype).maxexp
    x = np.exp2(np.random.default_rng(0).uniform([[-2], [-largest]], [[2], [largest - 1]], (2, 20_000))).astype(dtype)
    for function in np.log2, np.log10, np.cbrt:
        np.testing.assert_array_max_ulp(bbrt.jit(function)(x), function(x.astype(np.longdouble)).astype(dtype), 3)


@each_float
def test_angles(dtype):
    angles = np.arange(361).astype(dtype)
    assert_same_bits(lambda x: np.stack([np.radians(x), np.degrees(np.deg2rad(x))]), angles)


@pytest.mark.parametrize("dtype", [np.int64, np.float32, np.float64])
@pytest.mark.parametrize(
    "options",
    [{"num": 11}, {"num": 101, "axis": -1}, {"num": 7, "endpoint": False}, {"num": 1}, {"num": 0}, {"dtype": int}],
)
def test_linspace(dtype, options):
    starts, stops = np.array([0, -3, 1.7, 10], dtype), np.array([[10], [100], [0.3]], dtype)
    for ends in (starts, stops), (starts[1], stops[1, 0]), (starts, stops + 7):
        assert_same_bits(lambda start, stop: np.linspace(start, stop, **options), *ends)


def test_other_spacings():
    assert_same_bits(lambda start, stop: np.linspace(start, stop, 6, retstep=True)[1], 0.0, 1.0)
    assert_same_bits(lambda start, stop: np.logspace(start, stop, 7), 0.0, 6.0)
    assert_same_bits(lambda stop, base: np.logspace(0, stop, 4, base=base, axis=1), 3.0, np.array([2.0, 3]))
    assert_same_bits(lambda start, stop: np.geomspace(start, stop, 4), np.float32([1, -1000]), np.float32([1000, -1]))
    assert_same_bits(lambda start, stop: np.geomspace(start, stop, 3)[::2], 3.0, 7.0)
    for ends in (1.0, 2.0, 0.1), (0.0, 1.0, 0.1), (-0.3, -4.0, -0.7):
        assert_same_bits(lambda *ends: np.arange(*ends, like=bbrt.asarray(0)), *ends)


def test_they_are_standard_onnx_with_gradients_at_the_exact_points():
    def function(x):
        return np.log2(x), np.log10(x), np.cbrt(-x), np.hypot(x, 6), np.linspace(x, 9, 4), np.geomspace(x, 9, 4)

    x = np.array([0.3, 1, 8, 10, 1000])
    like_numpy(function, x.astype(np.float32))
    check_gradient(function, x)
    check_vmap(function, x)
