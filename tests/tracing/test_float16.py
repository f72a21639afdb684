"""Traced float16 rounds after each operation, as NumPy's does, though a model's operators do not."""

import numpy as np
import pytest
from support import assert_close, normal, parse
from tracing_support import like_numpy

import bbrt

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
X = np.append(normal(29), [300, 2048, 1e-4]).astype(np.float16).reshape(4, 8)


def lossy(x):
    return np.sqrt(x * x) + ((x + 100) - 100)


@pytest.mark.parametrize(
    "function",
    [
        lossy,
        lambda x: (x * x).T.reshape(-1)[::3] / 7,
        lambda x: (x.astype(np.float32) * 1.001).astype(np.float16) - x,
        lambda x: (x * 1.001).astype(np.float32),
        lambda x: x * 1.0001 == x,
        lambda x: np.where(x > 0, x + 100, x) - 100,
        bbrt.module(lossy),
    ],
)
def test_each_operation_rounds(function):
    like_numpy(function, X, tolerance=0)


def test_bodies_round():
    def scanned(x):
        return bbrt.scan(lambda total, row: (total, lossy(row)), x[0], x)[1]

    like_numpy(scanned, X, expected=lossy(X), tolerance=0)
    like_numpy(lambda x: bbrt.cond(x[0, 0] < 99, lossy, np.negative, x), X, expected=lossy(X), tolerance=0)
    assert_close(bbrt.jit(bbrt.vmap(lossy))(X), lossy(X), 0)


def test_a_gradient_sees_rounded_values():
    gradient = bbrt.jit(bbrt.grad(lambda x: (x * ((x + 100) - 100)).sum()))
    assert_close(gradient(X), ((X + 100) - 100) + X, 0)


def test_an_imported_model_keeps_its_own_rounding():
    root = bbrt.from_onnx(parse("(float16[a, b] x) => (float16[a, b] y) { s = Mul(x, x)  y = Sqrt(s) }"))
    assert_close(bbrt.jit(root)(X), np.abs(X), 0)
