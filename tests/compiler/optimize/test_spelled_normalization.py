"""Forms that exporters spell out become one kernel, and forms that only look like them keep their meaning."""

import numpy as np
import pytest
from support import check, copies_of, kernels_of, normal, parse, with_constants

CONSTANTS = {
    "scale": normal(8, seed=1), "bias": normal(8, seed=2), "epsilon": np.float32(0.01), "two": np.float32(2),
    "eighth": np.float32(1 / 8), "zero": np.float32(0), "last": np.int64([-1]), "middle": np.int64([1]),
}  # fmt: skip
VARIANCE = (
    "m = ReduceMean(x, last) d = Sub(x, m) p = Pow(d, two) v = ReduceMean(p, last) e = Add(v, epsilon) s = Sqrt(e)"
)
LAYER = f"{VARIANCE} n = Div(d, s) w = Mul(n, scale) y = Add(w, bias)"
RMS = """p = Mul(x, x) v = ReduceMean(p, last) e = Add(epsilon, v) s = Sqrt(e)
    r = Reciprocal(s) n = Mul(x, r) y = Mul(scale, n)"""
TENSORFLOW = f"""{VARIANCE} r = Reciprocal(s) k = Mul(r, scale)
    a = Mul(x, k) b = Mul(m, k) c = Sub(bias, b) y = Add(a, c)"""
FLAX = """t = ReduceSum<keepdims = 0>(x, last) m = Mul(t, eighth) mm = Mul(m, m)
    xx = Mul(x, x) u = ReduceSum<keepdims = 0>(xx, last) q = Mul(u, eighth) v = Sub(q, mm) c = Max(zero, v)
    shape = Shape(x) cu = Unsqueeze(c, last) ce = Expand(cu, shape) e = Add(ce, epsilon) s = Sqrt(e) r = Reciprocal(s)
    mu = Unsqueeze(m, last) d = Sub(x, mu) k = Mul(r, scale) w = Mul(d, k) y = Add(w, bias)"""
EXPONENTIALS = "m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, last)"
SOFTMAX = f"{EXPONENTIALS} y = Div(e, s)"
LOG_SOFTMAX = f"{EXPONENTIALS} l = Log(s) y = Sub(d, l)"


def kernels(body, outputs="y"):
    model = with_constants(parse(f"(float[batch, 8, 8] x) => ({outputs}) {{ {body} }}"), **CONSTANTS)
    return kernels_of(check(model, {"x": normal(8, 8, 8)}, {"x": normal(1, 8, 8)}))


@pytest.mark.parametrize("body", [LAYER, RMS, TENSORFLOW, FLAX, f"{VARIANCE} w = Mul(scale, d) y = Div(w, s)"])
def test_normalization(body):
    assert kernels(body) == ["normalize.layer"]


@pytest.mark.parametrize("body", [LAYER, RMS, TENSORFLOW, FLAX])
def test_normalization_over_a_middle_axis(body):
    found = kernels(body.replace("last", "middle"))
    assert sum(name.startswith("reduce.") for name in found) == 1 + (body != RMS)


@pytest.mark.parametrize("body", [SOFTMAX, LOG_SOFTMAX])
@pytest.mark.parametrize("axis", ["last", "middle"])
def test_softmax(body, axis):
    assert kernels(body.replace("last", axis)) == ["normalize.softmax"]


def test_what_is_needed_elsewhere_is_kept():
    assert kernels(LAYER, "y, n, m, s").count("normalize.layer") == 1


@pytest.mark.parametrize(
    "body",
    [
        LAYER.replace("Div(d, s)", "Div(x, s)"),
        LAYER.replace("Div(d, s)", "Div(s, d)"),
        LAYER.replace("Add(v, epsilon)", "Mul(v, epsilon)"),
        LAYER.replace("Add(v, epsilon) s = Sqrt(e)", "Sqrt(v) s = Add(e, epsilon)"),
        FLAX.replace("Mul(u, eighth)", "Mul(u, two)"),
        FLAX.replace("Unsqueeze(c, last)", "Unsqueeze(c, middle)"),
        FLAX.replace("Unsqueeze(m, last)", "Unsqueeze(m, middle)"),
        TENSORFLOW.replace("Mul(m, k)", "Mul(m, r)"),
        SOFTMAX.replace("ReduceMax(x, last)", "ReduceMax(x, middle)"),
        SOFTMAX.replace("s = ReduceSum(e, last)", "t = ReduceSum<keepdims = 0>(e, last) s = Unsqueeze(t, middle)"),
    ],
)
def test_lookalikes_are_left_alone(body):
    assert not any(name.startswith("normalize") for name in kernels(body))


def test_a_mean_over_other_axes_is_not_taken_for_the_row_s():
    assert "reduce.fold" in kernels(LAYER.replace("ReduceMean(x, last)", "ReduceMean(x, middle)"))


def test_pytorch_s_group_normalization_stays_channels_last():
    model = parse("""(float[n, h, w, 8] x) => (y) {
        t = Transpose<perm = [0, 3, 1, 2]>(x) g = Reshape(t, grouped) i = InstanceNormalization(g, ones, zeros)
        shape = Shape(t) r = Reshape(i, shape) z = Mul(r, scale) y = Transpose<perm = [0, 2, 3, 1]>(z) }""")
    ones = np.ones(2, np.float32)
    with_constants(model, grouped=np.int64([0, 2, -1]), ones=ones, zeros=ones * 0, scale=normal(8, 1, 1))
    assert copies_of(check(model, {"x": normal(2, 3, 5, 8)})) == ["float32[n, 1, 1, 2, 4]"] * 2  # only the statistics


@pytest.mark.parametrize("terms", ["Mul(x, x)", "Abs(x)"])
def test_squares_and_magnitudes_are_summed_as_they_are_read(terms):
    assert kernels(f"p = {terms} y = ReduceSum(p, middle)") == ["reduce.fold"]
