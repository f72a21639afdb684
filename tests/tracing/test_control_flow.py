import functools

import numpy as np
import pytest
from support import assert_close, normal
from tracing_support import like_numpy, same

import bbrt
from bbrt import cond, f32, scan, while_loop

X, V = normal(6, 5), normal(5)


@pytest.mark.parametrize("sign", [1, -1])
def test_cond_with_bundles_and_closures(sign):
    def function(x, v):
        return cond(v[0] > 0, lambda a: {"y": a * v, "z": 0}, lambda a: {"z": v.sum(), "y": x}, x + 1)

    v = np.abs(V) * sign
    like_numpy(function, X, v, expected={"y": (X + 1) * v, "z": np.float32(0)} if sign > 0 else {"y": X, "z": v.sum()})


def test_scan_and_while_loop():
    def function(x, v):
        last, sums = scan(lambda total, row: (total + row @ v, {"before": total}), 0, x)
        _, backwards = scan(lambda total, row: (total + row, total + row), v * 0, x, reverse=True)
        count, power = while_loop(lambda s: s[1].max() < 100, lambda s: (s[0] + 1, s[1] * 2), (0, abs(v)))
        return last, sums["before"], backwards, count, power, scan(lambda a, _: (a * 2, None), v, length=3)[0]

    totals, count = np.cumsum(X @ V), int(np.ceil(np.log2(100 / abs(V).max())))
    expected = totals[-1], totals - X @ V, X[::-1].cumsum(0)[::-1], count, abs(V) * 2**count, V * 8
    like_numpy(function, X, V, expected=expected)


@pytest.mark.parametrize("length", [50, 53])
def test_long_scans_of_small_values_are_unrolled(length):
    def step(carry, pair):
        (a, b), (row, number) = carry, pair
        return (b, np.tanh(a @ X[:5] / 4 + 2 * row)), (a, number, row[number % 5], V)

    def function(x, v):
        last, ys = scan(step, (v, -v), (x, np.arange(length)))
        return last, ys, bbrt.grad(lambda x: scan(lambda c, row: (c * row,) * 2, v, x)[1].sum())(x)

    x = normal(length, 5)
    unrolled, plain = (bbrt.jit(function, optimize=optimize) for optimize in (True, False))
    same(unrolled(x, V), plain(x, V))
    assert unrolled.model(x, V).explain().count("tanh") >= 25


def test_loops_that_never_run():
    model = bbrt.compile(bbrt.trace(lambda x: scan(lambda c, row: (c + row, c), V, x), f32["n", 5]))
    same(model(X[:0]), (V, X[:0]))
    assert while_loop(lambda n: n < 0, lambda n: n + 1, 5) == 5


def test_deep_closures_are_traced_once():
    calls = []

    def nested(depth, x, outer):
        calls.append(depth)
        if not depth:
            return x + outer
        if depth % 2:
            return cond(x.sum() < 1e9, lambda: nested(depth - 1, x, outer), lambda: x)
        return scan(lambda carry, _: (nested(depth - 1, carry, outer), None), x, length=1)[0]

    assert_close(bbrt.jit(lambda x, v: nested(20, x, v))(X, V), X + V)
    assert len(calls) == 21


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: cond(x > 0, lambda: x, lambda: x), "one bool"),
        (lambda x: cond(x[0] > 0, lambda: (x, x), lambda: {"a": x}), "bundle like"),
        (lambda x: cond(x[0] > 0, lambda: x, lambda: x > 0), "branches"),
        (lambda x: while_loop(lambda y: y[0] > 0, lambda y: y[1:], x), "keep its type"),
        (lambda x: scan(lambda c, y: c, x, x), r"\(carry, y\)"),
        (lambda x: scan(lambda c, y: (c, y), x, (x, x[1:])), "one length"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(bbrt.TraceError, match=message):
        bbrt.trace(function, V)


def test_reduce():
    def larger(a, b):
        return np.where(b[0] > a[0], b[0], a[0]), np.where(b[0] > a[0], b[1], a[1])

    def function(x, v):
        return (
            bbrt.reduce(np.add, x, 1, (0, 1)),
            bbrt.reduce(np.maximum, x, 0, 0),
            bbrt.reduce(lambda a, b: a * v[0] + b, x, 0, [1]),
            bbrt.reduce(larger, (x, np.arange(5)), (-np.inf, -1), -1)[1],
        )

    like_numpy(function, X, V, expected=(X.sum() + 1, X.max(0, initial=0), np.polyval(X.T, V[0]), X.argmax(1)))
    positive = bbrt.reduce(lambda a, b: cond(b > 0, lambda: a + b, lambda: a), X, 0, 1)
    assert_close(positive, np.maximum(X, 0).sum(1))


@pytest.mark.parametrize("length", [1, 2, 7, 16, 37])
def test_sort_is_stable(length):
    x = np.random.default_rng(length).integers(-20, 20, (length, 2))

    def function(x, divisor):
        return (
            bbrt.sort(x, 0),
            bbrt.sort(x, 0, key=lambda a: a % divisor),
            bbrt.sort(x, 0, key=lambda a: (a % divisor, -a)),
            bbrt.sort(x, 0, less=lambda a, b: a // divisor > b // divisor),
        )

    keys = [None, lambda a: a % 3, lambda a: (a % 3, -a), functools.cmp_to_key(lambda a, b: b // 3 - a // 3)]
    expected = [np.array([sorted(column, key=key) for column in x.T]).T for key in keys]
    like_numpy(function, x, np.int64(3), expected=expected)


@pytest.mark.parametrize("size", [0, 1, 9, 200])
def test_cholesky_and_solves(size):
    roots, b = normal(2, size, size + 9, dtype=np.float64), normal(size, 70, dtype=np.float64)
    a = roots @ roots.mT

    def function(a, b):
        factor = np.linalg.cholesky(a)
        half = bbrt.solve_triangular(factor, b)
        return factor, bbrt.solve_triangular(factor.mT, half, lower=False), bbrt.solve_triangular(factor, b[:, 0])

    factor = np.linalg.cholesky(a)
    expected = factor, np.linalg.solve(a, b), np.linalg.solve(factor, b[:, 0])
    like_numpy(function, a, b, expected=expected, with_peer=False, tolerance=1e-10)


def test_matrices_that_cannot_be_factored():
    with pytest.raises(bbrt.RunError, match=r"not positive definite \(number 1"):
        bbrt.jit(np.linalg.cholesky)(np.stack([np.eye(2), np.ones((2, 2))]))
    with pytest.raises(bbrt.RunError, match="singular"):
        bbrt.solve_triangular(np.zeros((2, 2)), np.ones(2))


def test_random_numbers():
    def function(key):
        x, key = bbrt.random.normal(key, (400, 500))
        y, key = bbrt.random.uniform(key, x.shape, bbrt.f64)
        return x, y, scan(lambda key, _: bbrt.random.normal(key)[::-1], key, length=50)[1]

    key = bbrt.random.key(0)
    x, y, walk = bbrt.jit(function, threads=1)(key)
    same(bbrt.jit(function, threads=2)(key), (x, y, walk), 0)
    assert_close(bbrt.random.normal(key, (400, 500))[0], x, 0)
    np.testing.assert_allclose([x.mean(), x.std(), y.mean(), (x * y).mean()], [0, 1, 0.5, 0], atol=0.01)
    assert len(set(walk)) == 50
    assert len(set(bbrt.vmap(lambda key: bbrt.random.uniform(key)[0])(bbrt.random.split(key, 9)))) == 9
