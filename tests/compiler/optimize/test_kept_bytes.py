"""Quantised layers that pass bytes to each other. Scales are powers of two, so that every rounding is exact."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import kernels_of, parse, with_constants

import bbrt


class Network:
    def __init__(self, dtype):
        self.dtype, self.lines, self.constants, self.random = dtype, [], {}, np.random.default_rng(0)

    def constant(self, array):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(array)
        return name

    def add(self, operator, *inputs):
        self.lines.append(f"v{len(self.lines)} = {operator}({', '.join(inputs)})")
        return f"v{len(self.lines) - 1}"

    def rounded(self, x, step=2**-4):
        zero = self.dtype(np.iinfo(self.dtype).min + self.random.integers(90, 160))
        grid = self.constant(np.float32(step)), self.constant(zero)
        return self.add("DequantizeLinear", self.add("QuantizeLinear", x, *grid), *grid)

    def convolved(self, x, inputs, filters, size=1, stride=1, dilation=1, group=1):
        levels = self.random.integers(-128, 128, (filters, inputs // group, size, size), np.int8)
        scales = np.float32(2.0 ** self.random.integers(-10, -7, filters))
        weights = self.add("DequantizeLinear<axis = 0>", self.constant(levels), self.constant(scales))
        window = f"pads = {[size // 2] * 4}, strides = {[stride] * 2}, dilations = {[dilation] * 2}, group = {group}"
        bias = np.float32(self.random.integers(-64, 64, filters) / 64)
        return self.add(f"Conv<{window}>", x, weights, self.constant(bias))

    def kernels_after_check(self, y, shape):
        self.lines.append(f"y = Identity({y})")
        text = f"(float[n, {shape[1]}, h, w] x) => (y) {{ {' '.join(self.lines)} }}"
        model = with_constants(parse(text), **self.constants)
        feed = {"x": self.random.normal(0, 3, shape).astype(np.float32)}
        compiled = bbrt.load(model.SerializeToString())
        expected = ReferenceEvaluator(model).run(None, feed)[0]
        assert len(np.unique(expected)) > 10
        np.testing.assert_array_equal(compiled.run(feed)["y"], expected)
        return kernels_of(compiled)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("channels", [4, 28, 136])
def test_residual_blocks(dtype, channels):
    network = Network(dtype)
    x = network.rounded(network.convolved(network.rounded("x"), 3, channels, 3))
    for size in (1, 3):
        y = network.rounded(network.add("Relu", network.convolved(x, channels, 20)))
        y = network.rounded(network.convolved(y, 20, channels, size), 2**-5)
        if size == 1:
            x = network.rounded(network.convolved(x, channels, channels))
        x = network.rounded(network.add("Relu", network.add("Add", x, y)), 2**-3)
    y = network.add("Concat<axis = 1>", network.convolved(x, channels, 5), x)
    kernels = network.kernels_after_check(y, (2, 3, 13, 19))
    assert sum(name.startswith("requantized.") and name.endswith("_bytes") for name in kernels) == 6
    assert (kernels.count("low_precision_rows.quantize"), kernels.count("requantized.steps")) == (1, 1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("channels", "size", "stride", "dilation"), [(16, 3, 1, 1), (18, 3, 2, 1), (20, 5, 1, 1), (140, 3, 3, 2)]
)
def test_depthwise_layers(dtype, channels, size, stride, dilation):
    network = Network(dtype)
    y = network.convolved(network.rounded("x"), channels, channels, size, stride, dilation, channels)
    y = network.add("Clip", y, network.constant(np.float32(-0.3)), network.constant(np.float32(6)))
    y = network.convolved(network.rounded(y), channels, channels, 3, group=channels)
    kernels = network.kernels_after_check(network.add("Abs", y), (2, channels, 17, 33))
    assert kernels.count("byte_depthwise.convolve") == 2
    assert kernels.count("low_precision_rows.quantize") == (2 if channels % 4 else 1)


def test_depthwise_integer_sums_are_exact_at_their_largest():
    model = parse("(uint8[1, 16, 16, 17] x) => (y) { y = ConvInteger<group = 16>(x, w, x_zero, w_zero) }")
    with_constants(model, w=np.zeros((16, 1, 16, 16), np.uint8), x_zero=np.uint8(0), w_zero=np.uint8(255))
    x = np.full((1, 16, 16, 17), 255, np.uint8)
    x[..., 0, 0] = 254
    compiled = bbrt.load(model.SerializeToString())
    assert (compiled.run({"x": x})["y"] == [255 - 256 * 255**2, -256 * 255**2]).all()
    assert "byte_depthwise.convolve" in kernels_of(compiled)
