"""Constants move into weights and biases only where that changes no result visibly."""

import numpy as np
import pytest
from support import check, kernels_of, normal, parse, with_constants

ROUNDER = np.float32(1.5 * 2**23)


@pytest.mark.parametrize("rounder", [ROUNDER, ROUNDER / 256])
@pytest.mark.parametrize(
    ("product", "shape"), [("MatMul(x, w)", (8, 8)), ("Conv<pads=[1,1]>(x, w)", (4, 4, 3)), ("Conv(x, w)", (4, 4, 1))]
)
@pytest.mark.parametrize(
    "steps",
    [
        "t = Add(m, c) y = Sub(t, c)",
        "h = Add(m, half) t = Sub(h, c) y = Add(t, c)",
        "h = Add(m, c) t = Add(h, half) y = Sub(t, c)",
    ],
)
def test_a_large_number_rounds_the_whole_sum(product, shape, rounder, steps):
    model = parse(f"(float[2, 4, 8] x) => (y) {{ m = {product} {steps} }}")
    with_constants(model, w=np.round(normal(*shape) * 64) / 64, c=[rounder], half=np.float32([0.5]))
    check(model, {"x": np.round(normal(2, 4, 8) * 64) / 64}, tolerance=0)


@pytest.mark.parametrize(("size", "weight_size", "scale"), [(1e-30, 1e20, 1e25), (1e35, 1e-25, 1e-20)])
@pytest.mark.parametrize("step", ["Mul(m, scale)", "Div(m, inverse)"])
def test_a_scale_does_not_take_weights_out_of_range(size, weight_size, scale, step):
    model = parse(f"(float[3, 8] x) => (y) {{ m = MatMul(x, w) y = {step} }}")
    with_constants(
        model, w=normal(8, 5) * np.float32(weight_size), scale=np.float32([scale]), inverse=np.float32([1 / scale])
    )
    check(model, {"x": normal(3, 8) * np.float32(size)})


def test_a_large_bias_is_added_to_the_whole_sum():
    model = parse("(float[2, 4, 8] x) => (y) { m = Conv(x, w, b) y = Sub(m, c) }")
    weights, x = np.round(normal(4, 4, 3) * 64) / 64, np.round(normal(2, 4, 8) * 64) / 64
    sums = np.einsum("ncit,oct->noi", np.lib.stride_tricks.sliding_window_view(x, 3, 2), weights)
    with_constants(model, w=weights, b=[ROUNDER] * 4, c=[ROUNDER])
    check(model, {"x": x}, expected=[np.rint(sums)], tolerance=0)


def test_ordinary_constants_fold():
    model = parse("(float[3, 8] x) => (y) { m = MatMul(x, w) a = Add(m, b) s = Mul(a, b) y = Sub(s, b) }")
    weights = normal(8, 5)
    weights[:, 2], weights[:, 3] = 0, 1e-40  # dead filters
    compiled = check(with_constants(model, w=weights, b=normal(5)), {"x": normal(3, 8)})
    assert kernels_of(compiled) == ["dense.product"]
    assert not any(name in line for line in compiled.program.listing for name in ("add", "multiply", "subtract"))


def test_scales_that_cancel_still_round():
    model = parse("(float[n] x) => (y) { a = Mul(x, c) y = Div(a, c) }")
    check(with_constants(model, c=np.float32(0.3)), {"x": np.arange(1000, dtype=np.float32)}, tolerance=0)
