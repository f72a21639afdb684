import numpy as np
import onnx
import pytest
from support import assert_close, normal, parse, with_constants
from tracing_support import check_gradient, check_vmap, same

import bbrt
from bbrt import cond, f32, grad, op, scan, solve_triangular, vmap, while_loop


def doubles(*shape, seed=0):
    return normal(*shape, seed=seed, dtype=np.float64)


X, V, M = doubles(3, 4, 5), doubles(5), doubles(5, 5)
IMAGE, FILTERS, BIAS = doubles(2, 4, 7, 6), doubles(6, 2, 3, 2), doubles(6)
NAMES = {"np": np, "op": op, "bbrt": bbrt, "K": np.array([[0, 2, 2], [-1, 1, 0]])}

ON_ARRAYS = """
x * v - v / (2 + x * x), abs(x) ** v, np.maximum(x, v), np.minimum(x, 0), x % v, np.where(x > 0, x, v), -x, np.floor(x)
np.exp(x), np.log(x * x), np.sqrt(abs(v)), np.tanh(x), np.sin(x), np.cos(v), np.tan(v / 4), np.sinh(v), np.cosh(v)
np.arcsin(v / 9), np.arccos(v / 9), np.arctan(v), np.arcsinh(v), np.arccosh(2 + v * v), np.arctanh(v / 9), op.Erf(x)
np.log1p(x * x), np.expm1(x), np.logaddexp(x, v), np.hypot(x, v), np.arctan2(x, v), np.clip(x, -1, 1)
op.Sigmoid(x), op.Gelu(x), op.Gelu(x, approximate="tanh"), op.HardSwish(3 * x), op.PRelu(x, v), op.Elu(x), op.Mish(x)
op.Clip(x, v.min() / 2, v.max() / 2), op.Swish(x), op.Softplus(x), op.Softmax(x, axis=1), op.LogSoftmax(x)
x.sum(1), x.mean((0, 2)), x.max(1), x.min(), x.prod(2), x.std(0), x.cumsum(1), x.cumprod(2), np.median(x, 2)
op.ReduceL1(x, [1]), op.ReduceL2(x, [0]), op.ReduceLogSumExp(x, [2]), op.ReduceSumSquare(x)
op.LayerNormalization(x, v, m[0]), op.RMSNormalization(x, v), op.LpNormalization(x), op.MeanVarianceNormalization(x[None])
x.T, x.reshape(-1, 5), np.concatenate([x, 2 * x], 1), x[1:, ::2, -1], x[::-1], np.tile(v, (2, 2)), np.tril(m), np.diag(m)
x[K], x[:, K, K], np.sort(x, 1), x.at[K[0]].set(x * v), x.at[:, K].add(v), m.at[K[1]].max(v), m[v.argmax()]
np.pad(x, 1), np.pad(m, 2, "reflect"), np.pad(v, 3, "edge")
x @ m, m @ v, v @ m, x @ x.mT, m @ x.mT, np.einsum("abc,cd,d->ba", x, m, v), op.Gemm(m, m, v, transA=1)
np.linalg.cholesky(x @ x.mT + np.eye(4)), bbrt.solve_triangular(m + 4 * np.eye(5), x.mT)
np.linalg.cholesky(m / 4 + 3 * np.eye(5)), bbrt.solve_triangular(m + 4 * np.eye(5), v, lower=False)
bbrt.cond(v.sum() > 0, lambda a: a * v, lambda a: np.sin(a) @ m, x), bbrt.cond(v.sum() < 0, lambda: v * v, lambda: m[0])
"""  # noqa: E501
WITH_LOOPS = """
bbrt.scan(lambda c, row: (np.tanh(c @ m + row), c * v), x[0], x), bbrt.scan(lambda c, e: (c * e, c), 1.0, v, reverse=True)
bbrt.scan(lambda c, a: bbrt.scan(lambda d, b: (bbrt.cond(b[0] > 0, np.sin, lambda e: e * v, d + b), d), c, a), v, x)
bbrt.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, np.cos(s[1] @ m) + x[s[0], 0]), (0, v), max_steps=9)
np.pad(m, (1, 2), constant_values=v[0]), bbrt.reduce(lambda a, b: a * v[0] + b, x, 1.0, (0, 2)), bbrt.sort(x, 1, less=lambda a, b: abs(a) < abs(b))
"""  # noqa: E501
ON_IMAGES = """
op.Conv(x, w, b, group=2), op.Conv(x, w, group=2, strides=[2, 3], pads=[1, 0, 2, 1]), op.Conv(x[:, :2], w, dilations=[2, 1])
op.ConvTranspose(x, w[:4], b[:2], strides=[2, 1]), op.Conv(x, w[:4, :1], group=4, pads=[1, 1, 1, 1])
op.MaxPool(x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1), op.GlobalAveragePool(x)
op.AveragePool(x, kernel_shape=[2, 3], strides=[2, 2], pads=[0, 1, 0, 1], ceil_mode=1), op.LpPool(x, kernel_shape=[2, 2])
op.AveragePool(x, kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[3, 2], count_include_pad=1, ceil_mode=1)
op.InstanceNormalization(x, b[:4], b[2:]), op.BatchNormalization(x, b[:4], b[1:5], b[2:], 1 + b[:4] ** 2)
op.Resize(x, None, None, [2, 4, 9, 4], mode="linear"), op.Resize(x, None, [1.0, 1, 2, 2]), op.Attention(x, x, x * b)
"""  # noqa: E501


def functions(text, parameters="x, v, m"):
    cases = [
        pytest.param(eval(f"lambda {parameters}: ({line})", NAMES), id=line[:24]) for line in text.split("\n") if line
    ]
    return pytest.mark.parametrize("function", cases)


@functions(ON_ARRAYS + WITH_LOOPS)
def test_gradients(function):
    check_gradient(function, X, V, M)
    check_gradient(function, X, V, M, open_axes=True)


@functions(ON_ARRAYS)
def test_batches_need_no_loop(function):
    check_vmap(
        function,
        X,
        V,
        M,
    )


@functions(WITH_LOOPS)
def test_batches_of_loops(function):
    check_vmap(function, X, V, M, looped=True)


@functions(ON_IMAGES, "x, w, b")
def test_image_operators(function):
    check_gradient(function, IMAGE, FILTERS, BIAS)
    singles = [each.astype(np.float32) for each in (IMAGE, FILTERS, BIAS)]
    check_vmap(lambda x: function(x, *singles[1:]), singles[0], tolerance=1e-4)

    def gradients(*arrays):
        return grad(lambda inputs: sum(np.sin(y).sum() for y in bbrt.tracing.bundles.leaves(function(*inputs))))(arrays)

    same(gradients(*singles), [each.astype(np.float32) for each in gradients(IMAGE, FILTERS, BIAS)], 1e-4)


def recurrence(m, x):
    def step(carry, row):
        carry = cond(row[0] > 0, np.tanh, np.sin, carry @ m + row)
        return carry, carry.sum()

    factor = np.linalg.cholesky(m @ m.T + np.eye(5))
    return (scan(step, solve_triangular(factor, x[0]), x)[1] ** 2).sum()


def test_transforms_nest_in_any_order():
    check_gradient(grad(recurrence, (0, 1)), M, X[0], tolerance=1e-5)
    check_gradient(vmap(recurrence, (None, 0)), M, X)
    check_vmap(grad(recurrence, (0, 1)), M, X[0], looped=True)
    check_vmap(vmap(lambda a, b: a * b.sum(), (1, None), 1), X, V)
    assert_close(grad(grad(grad(lambda x: x**4)))(2.0), np.float64(48))
    assert_close(grad(lambda x: x * grad(lambda y: x * y + y)(1.0))(3.0), np.float64(7))


def test_entries_may_take_their_own_paths():
    def steps(n):
        return while_loop(
            lambda s: s[0] > 1, lambda s: (np.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1), (n, 0)
        )[1]

    assert vmap(steps)(np.array([1, 6, 27])).tolist() == [0, 8, 111]
    guarded = vmap(lambda i: cond(i < 5, lambda: bbrt.asarray(V)[i], lambda: 0.0))
    assert bbrt.jit(guarded)(np.array([1, 7])).tolist() == [V[1], 0]


def test_entries_may_have_sizes_of_their_own_on_the_way():
    check_vmap(grad(lambda x: while_loop(lambda y: y.sum() < 9, lambda y: y * y + 1, x, 5).sum()), V / 3, looped=True)
    check_gradient(vmap(lambda row: (row[row > 0] ** 2).sum()), M)
    assert_close(bbrt.jit(vmap(lambda i, v: v[i : i + 2], (0, None)))(np.array([3, 0]), V), np.stack([V[3:], V[:2]]))
    with pytest.raises(bbrt.Error, match="size changes"):
        bbrt.jit(vmap(lambda row: row[row > 0]))(np.tri(3))


def test_kinks_and_zeros():
    zero = np.zeros(1)
    assert grad(lambda x: (op.Softplus(x) + np.logaddexp(0, x) + x**2.0 + x**0).sum())(zero) == 1
    assert grad(lambda x: x.prod())(np.array([2.0, 0, 3])).tolist() == [0, 6, 0]
    check_gradient(lambda x: x.cumprod(), np.array([2.0, 0, 3, 0, 5]))
    same(
        bbrt.value_and_grad(lambda p: (p["a"].sum(), "x" in p), has_aux=True)({"a": V, "b": M})[1],
        {"a": V**0, "b": 0 * M},
    )


def test_a_size_that_only_a_run_shows_to_broadcast():
    model = bbrt.compile(bbrt.trace(grad(lambda a, b: (a * b).sum()), f32["n"], f32["m"]))
    assert model([1], [1, 2, 3]).tolist() == [6]
    assert model([1, 1, 1], [1, 2, 3]).tolist() == [1, 2, 3]


def test_an_imported_model_and_its_weights():
    text = "(float[n, 5] x) => (float[n, 5] y) { h = MatMul(x, w) y = Tanh(h) }"
    x, w = normal(3, 5), normal(5, 5)
    net = bbrt.from_onnx(with_constants(parse(text, 13), w=w))
    slope = 1 - np.tanh(x @ w) ** 2
    assert_close(bbrt.jit(grad(lambda x: net(x).sum()))(x), slope @ w.T)
    same(bbrt.jit(grad(lambda weights: net(x, **weights).sum()))(net.weights), {"w": x.T @ slope})


def test_what_has_no_derivative_is_named():
    slot = bbrt.Slot("outside", returns=f32[3])
    model = bbrt.trace(grad(lambda x: slot(x).sum()), f32[3])
    with pytest.raises(bbrt.ModelError, match="no derivative of the Python function in slot 'outside'"):
        bbrt.compile(model, bind={"outside": np.sin})
    assert_close(bbrt.compile(model, bind={"outside": bbrt.module(lambda x: x * x)})([1, 2, 3]), np.float32([2, 4, 6]))
    with pytest.raises(bbrt.ModelError, match="while_loop needs max_steps"):
        grad(lambda x: while_loop(lambda y: y < 9, lambda y: y * y, x))(2.0)
    with pytest.raises(bbrt.ModelError, match="cannot be repeated"):
        grad(lambda x: scan(lambda c, _: (c * op.RandomNormalLike(c), None), x, length=3)[0])(2.0)
    for function, x, message in ((np.sin, V, "float scalar"), (np.sum, np.arange(3), "only floats")):
        with pytest.raises(bbrt.TraceError, match=message):
            grad(function)(x)


def test_the_gradient_operator_takes_other_values_than_the_graphs():
    text = """(float[2] a, float[2] b) => (y, da) {
        t = Mul(a, a)  y = Mul(t, b)
        da = ai.onnx.preview.training.Gradient<xs=["a"], zs=["b"], y="y">(b, t)
    }"""
    model = parse(text)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.preview.training", 1))
    assert [each.tolist() for each in bbrt.compile(model)([1, 2], [3, 4])] == [[3, 16], [6, 32]]
