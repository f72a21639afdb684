import numpy as np
import pytest
from support import check, kernels_of, normal, parse, with_constants


def test_chain_is_one_instruction():
    model = parse("""(float[n,5] a, float[5] b) => (y) {
        s = Mul(a, b) t = Add(s, a) u = Tanh(t) v = Greater(u, b) y = Where(v, u, s)
    }""")
    compiled = check(model, *({"a": normal(n, 5), "b": normal(5)} for n in (0, 1, 1000)))
    assert kernels_of(compiled) == ["elementwise.chain"]


def test_long_chain_is_split_at_the_limits():
    steps = " ".join(f"t{i + 1} = Add(t{i}, c{i})" for i in range(100))
    model = parse(f"(float[n] t0) => (t100) {{ {steps} }}")
    check(with_constants(model, **{f"c{i}": normal(1, seed=i) for i in range(100)}), {"t0": normal(33)})


def test_bias_residual_and_activation_join_the_product():
    model = parse("""(float[b,n,24] x) => (y) {
        p = MatMul(x, w) q = Add(p, bias) s = Mul(q, scale) r = Add(s, x) t = Relu(r) y = Tanh(t)
    }""")
    with_constants(model, w=normal(24, 24), bias=normal(24), scale=normal(24, seed=1))
    compiled = check(model, *({"x": normal(*shape, 24)} for shape in ((1, 1), (3, 77), (0, 2))))
    assert kernels_of(compiled) == ["dense.product"]


def test_product_with_another_consumer_is_not_overwritten():
    model = parse("(float[n,8] x) => (p, y) { p = MatMul(x, w) y = Relu(p) }")
    check(with_constants(model, w=normal(8, 3)), {"x": normal(5, 8)})


def test_sibling_products_merge():
    model = parse("""(float[n,8] x) => (y) {
        q = MatMul(x, a) k = MatMul(x, b) s = Transpose(q) t = Transpose(k) y = Concat<axis=0>(s, t)
    }""")
    compiled = check(with_constants(model, a=normal(8, 5), b=normal(8, 20)), {"x": normal(7, 8)})
    assert kernels_of(compiled).count("dense.product") == 1


def test_producers_write_straight_into_a_concatenation():
    model = parse("(float[n,20] x) => (y) { a = Relu(x) b = MatMul(x, w) y = Concat<axis=1>(a, b) }")
    compiled = check(with_constants(model, w=normal(20, 7)), {"x": normal(9, 20)})
    assert "movement.copy" not in kernels_of(compiled)


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("gelu", "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"),
        ("gelu", "a = Div(x, root) b = Erf(a) c = Add(one, b) d = Mul(half, x) y = Mul(d, c)"),
        ("swish", "a = Sigmoid(x) y = Mul(a, x)"),
        ("hard_swish", "a = Add(x, three) b = Clip(a, zero, six) c = Mul(x, b) y = Div(c, six)"),
        ("hard_swish", "a = HardSigmoid<alpha=0.16666667, beta=0.5>(x) y = Mul(x, a)"),
        (
            "gelu_by_tanh",
            "h = Mul(x, half) a = Pow(x, three) b = Mul(a, cubic) c = Add(x, b) d = Mul(c, outer) e = Tanh(d)"
            " f = Add(e, one) y = Mul(h, f)",
        ),
    ],
)
def test_spelled_out_activations(name, body):
    numbers = dict(root=2**0.5, one=1, half=0.5, three=3, zero=0, six=6, cubic=0.044715, outer=(2 / np.pi) ** 0.5)
    model = with_constants(parse(f"(float[n] x) => (y) {{ {body} }}"), **{k: np.float32(v) for k, v in numbers.items()})
    assert check(model, {"x": 3 * normal(100)}).program.listing[-1].endswith(f"({name})")


def test_shape_arithmetic_leaves_no_instruction():
    model = parse("""(float[n,m,6] x) => (y) <int64[2] tail = {2, 3}> {
        s = Shape<end=2>(x) t = Concat<axis=0>(s, tail) r = Reshape(x, t) y = Neg(r)
    }""")
    assert kernels_of(check(model, {"x": normal(2, 5, 6)}, {"x": normal(1, 1, 6)})) == ["elementwise.chain"]
