import numpy as np
import pytest
from guarded import run_guarded, step

from bbrt.chain_functions import Function
from bbrt.errors import RunError

TOLERANCES = {np.float32: 3e-6, np.float64: 1e-13}
ROWS = [(70, length) for length in (1, 2, 3, 7, 15, 16, 17, 63, 64, 65, 200)] + [(2, 4097), (1, 100_003), (0, 3)]


def softmax(x, first_axis, end_axis, logarithmic=False, like=None, **chain):
    parameters = dict(first_axis=first_axis, end_axis=end_axis, logarithmic=logarithmic)
    return run_guarded("normalize.softmax", x if like is None else like, x=x, **parameters, **chain)


def layer(x, scale, bias, first_axis=1, centred=True, epsilon=0.0, **chain):
    parameters = dict(first_axis=first_axis, centred=centred, epsilon=epsilon)
    return run_guarded("normalize.layer", x, x=x, scale=scale, bias=bias, **parameters, **chain)


def log_softmax(x, axes):
    shifted = x.astype(np.longdouble) - x.max(axes, keepdims=True)
    return (shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))).astype(float)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [*ROWS, (2, 5, 3), (3, 21, 17), (1, 2, 700), (1, 30_000, 2), (2, 3, 0)])
def test_softmax(dtype, shape):
    x = (np.random.default_rng(0).normal(size=shape) * 2 - 500).astype(dtype)
    expected, tolerance = log_softmax(x, 1), TOLERANCES[dtype]
    np.testing.assert_allclose(softmax(x, 1, 2), np.exp(expected), tolerance)
    np.testing.assert_allclose(softmax(x, 1, 2, logarithmic=True), expected, tolerance, tolerance)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_softmax_of_special_values(dtype):
    x = np.array([[0, -np.inf, 0], [3e38, -3e38, 0], [1, np.nan, 2], [-np.inf] * 3, [np.inf, 0, 0]], dtype)
    expected = [[0.5, 0, 0.5], [1, 0, 0], *[[np.nan] * 3] * 3]
    np.testing.assert_array_equal(softmax(x, 1, 2), expected)
    np.testing.assert_array_equal(softmax(x.T.copy(), 0, 1).T, expected)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_logarithms_of_probabilities_near_one_keep_their_digits(dtype):
    x = np.array([[0, -50, -50], [-np.inf, 7, 7], [0, np.nan, 0]], dtype)
    expected = [[-2 * np.exp(-50), -50, -50], [-np.inf, -np.log(2), -np.log(2)], [np.nan] * 3]
    np.testing.assert_allclose(softmax(x, 1, 2, logarithmic=True), expected, TOLERANCES[dtype])
    columns = softmax(x.T.copy(), 0, 1, logarithmic=True)
    np.testing.assert_allclose(columns.T, expected, TOLERANCES[dtype])


@pytest.mark.parametrize("axes", [(1, 2), (1,), (2,)])
def test_softmax_with_an_epilogue(axes):
    x, weights = np.random.default_rng(1).normal(size=(2, 3, 5, 300)).astype(np.float32)
    steps = [step(Function.MULTIPLY, np.float32, 1, 1, 0)]
    actual = softmax(x, axes[0], axes[-1] + 1, chain_inputs=[weights[0]], chain_steps=steps)
    np.testing.assert_allclose(actual, np.exp(log_softmax(x, axes)) * weights[0], 3e-6)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", ROWS)
@pytest.mark.parametrize("centred", [False, True])
def test_layer(dtype, shape, centred):
    random = np.random.default_rng(2)
    x, (scale, bias) = random.normal(size=shape).astype(dtype), random.normal(size=(2, shape[1])).astype(dtype)
    offsets = x - x.mean(1, float, keepdims=True) * centred
    expected = offsets / np.sqrt((offsets**2).mean(1, keepdims=True) + 0.01)
    for operands, wanted in [([scale, bias], expected * scale + bias), ([dtype(0), dtype(0)], expected)]:
        actual = layer(x, *operands, centred=centred, epsilon=0.01)
        np.testing.assert_allclose(actual, wanted, TOLERANCES[dtype], TOLERANCES[dtype])


def test_layer_with_a_large_mean_and_an_epilogue():
    x, none = np.tile(np.float32([9999, 10001]), (9, 4, 50)), np.float32(0)
    steps = [step(Function.MAXIMUM, np.float32, 1, 1, 0)]
    np.testing.assert_array_equal(layer(x, none, none, chain_inputs=[none], chain_steps=steps), x > 10000)


def test_refuses_operands_that_disagree():
    x = np.zeros((2, 3), np.float32)
    for call in [
        lambda: softmax(x, 1, 3),
        lambda: softmax(x[:1], 1, 2, like=x),
        lambda: layer(x, x[0], x),
        lambda: layer(x, x[0], x[0], first_axis=-1),
    ]:
        with pytest.raises(RunError, match="do not agree"):
            call()
