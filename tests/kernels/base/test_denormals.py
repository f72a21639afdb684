"""No kernel takes a denormal for zero, or gives zero for one, where a result can show it."""

import numpy as np
import pytest
from support import kernels_of, normal, parse, peer, single, with_constants

import bbrt


def assert_kept(found, expected, rtol=1e-4):
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=rtol * float(np.abs(expected).max()))


@pytest.mark.parametrize(("kind", "dtype", "gap"), [("float", np.float32, 90), ("double", np.float64, 720)])
@pytest.mark.parametrize("axis", [0, 1])
def test_log_of_softmax(kind, dtype, gap, axis):
    compiled = bbrt.compile(parse(f"({kind}[n, m] x) => (y) {{ p = Softmax<axis = {axis}>(x) y = Log(p) }}"))
    x = np.moveaxis(np.array([[0, -gap, -2 * gap, -np.inf]] * 21, dtype), 1, axis)
    np.testing.assert_allclose(compiled(x), np.where(x < -gap, -np.inf, x), rtol=1e-6)


@pytest.mark.parametrize("name", ["Softmax", "Sigmoid"])
def test_probabilities_fade_to_the_last_bit(name):
    x = np.array([0, *np.linspace(-110, -80, 999)], np.float32)
    [found] = bbrt.compile(single(name, [x])[0])(x)[None, 1:]
    np.testing.assert_allclose(found, np.exp(x[1:].astype(float)), rtol=1e-6, atol=1.5e-45)


@pytest.mark.parametrize(("size", "weight_size"), [(1e-39, 1), (1e-39, 1e30), (1e30, 1e-39), (1e-20, 1e-20)])
@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize(
    ("name", "shapes", "attributes"),
    [
        ("MatMul", [(7, 9), (9, 20)], {}),
        ("Conv", [(1, 3, 9, 9), (8, 3, 3, 3)], {}),
        ("Conv", [(1, 8, 9, 9), (8, 1, 3, 3)], {"group": 8}),
        ("Conv", [(1, 16, 9, 9), (32, 2, 3, 3)], {"group": 8}),
    ],
)
def test_products(name, shapes, attributes, stored, size, weight_size):
    x, weights = (normal(*shape) for shape in shapes)
    [expected] = peer(*single(name, [x, weights], **attributes))
    model, feed = single(name, [x * np.float32(size), weights * np.float32(weight_size)], [1] * stored, **attributes)
    assert_kept(bbrt.compile(model)(**feed), expected.astype(float) * size * weight_size)


def test_float64_product():
    a, b = normal(5, 6, dtype=float) * 1e-310, normal(6, 7, dtype=float)
    assert_kept(bbrt.compile(single("MatMul", [a, b])[0])(a, b), a @ b)


def test_bias():
    model, feed = single("Gemm", [normal(3, 4), np.zeros((4, 2), "f"), np.float32([1e-40, 2])], [1, 2])
    np.testing.assert_array_equal(bbrt.compile(model)(**feed), np.float32([[1e-40, 2]] * 3))


def test_epilogue():
    model = parse("(float[1, 2] x) => (y) { m = MatMul(x, w) e = Exp(m) y = Log(e) }")
    compiled = bbrt.compile(with_constants(model, w=np.eye(2, dtype=np.float32)))
    assert kernels_of(compiled) == ["dense.product"]
    assert_kept(compiled(np.array([[-90, -1]], np.float32)), [[-90, -1]])


def test_recurrent_cell():
    x, weights = normal(3, 1, 4) * np.float32(1e-39), normal(1, 5, 4)
    model, feed = single("RNN", [x, weights, np.zeros((1, 5, 5), np.float32)], [1, 2], hidden_size=5)
    assert_kept(bbrt.compile(model)(**feed)[:, 0], x.astype(float) @ weights[0].T)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(("peak_at", "value"), [(0, 1e38), (0, 1), (299, 1e38), (299, 1), (5, 1e12)])
def test_attention_keeps_its_faintest_weights(queries, peak_at, value):
    model = parse(
        "(float[n, 1] q, float[1, m] k, float[m, 3] v) => (y) { s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }"
    )
    compiled = bbrt.compile(model)
    assert "attention.softmax" in kernels_of(compiled)
    k, v = np.full((1, 300), -200, np.float32), np.zeros((300, 3), np.float32)
    k[0, peak_at], k[0, 100], v[100] = 0, -90, value
    assert_kept(compiled(np.ones((queries, 1), np.float32), k, v), np.full((queries, 3), np.exp(-90) * value))
    for size in (1e-39, 1e30):
        v[:] = size
        assert_kept(compiled(np.zeros((queries, 1), np.float32), k, v), np.full((queries, 3), size))
