"""Activations that move into a product's registers give what the same steps give one by one."""

import numpy as np
import pytest
from support import assert_close, kernels_of, normal, parse, peer, with_constants

import bbrt

PRODUCTS = {
    "dense.product": ("Conv(x, weights)", (70, 20, 1, 1)),
    "convolution.direct": ("Conv<strides=[2,2]>(x, weights)", (70, 20, 3, 3)),
    "winograd.convolve": ("Conv(x, weights)", (70, 20, 3, 3)),
    "depthwise.convolve": ("Conv<group=20>(x, weights)", (20, 1, 5, 5)),
}
# Each body, and whether all of it fits the order of an activation's stages.
BODIES = {
    "h = HardSwish(c) s = Mul(h, scale) y = Add(s, shift)": True,
    "h = HardSwish(c) s = Mul(scale, h) t = Add(shift, s) y = Relu(t)": True,
    "h = LeakyRelu<alpha=0.2>(c) y = Max(h, shift)": True,
    "h = LeakyRelu<alpha=-3.0>(c) y = Mul(h, scale)": True,
    "h = HardSwish(c) s = Add(h, shift) y = Mul(s, scale)": False,
    "h = HardSwish(c) s = Add(h, shift) y = Add(s, shift)": False,
    "h = Max(c, shift) y = HardSwish(h)": False,
    "h = Max(c, shift) y = Mul(h, scale)": False,
    "h = HardSwish(c) y = LeakyRelu<alpha=0.2>(h)": False,
    "h = LeakyRelu<alpha=0.2>(c) y = Add(h, c)": False,
}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("kernel", PRODUCTS)
def test_stages_move_only_in_their_order(kernel, body):
    product, shape = PRODUCTS[kernel]
    constants = dict(weights=normal(*shape) / 4, scale=np.float32(-1.5), shift=np.float32(-0.25))
    whole, sums, steps = (
        with_constants(parse(f"(float[n,{channels},h,w] {port}) => (y) {{ {text} }}"), **constants)
        for port, channels, text in (
            ("x", 20, f"c = {product} {body}"),
            ("x", 20, f"y = {product}"),
            ("c", shape[0], body),
        )
    )
    compiled = bbrt.compile(whole)
    for x in normal(2, 20, 30, 33), normal(1, 20, 5, 5):
        assert_close(compiled(x), peer(steps, {"c": bbrt.compile(sums)(x)})[0], 1e-6)
    assert [name for name in kernels_of(compiled) if name != "movement.copy"] == [kernel]
    (line,) = (line for line in compiled.program.listing if line.startswith(kernel))
    stages = line.rsplit("(", 1)[1].rstrip(")").split()
    assert (set(stages[1:]) <= {"scale", "shift", "clamp"}) == BODIES[body]
