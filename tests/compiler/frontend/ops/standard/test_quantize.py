import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from support import check, kernels_of, normal, parse, single, with_constants

import bbrt


def run(operator, *inputs, **attributes):
    model, feed = single(operator, inputs, opset=26, **attributes)
    return bbrt.compile(model)(**feed)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((), {}),
        ((1,), {}),
        ((7,), {"axis": 1}),
        ((37,), {"axis": -1}),
        ((2, 7, 5), {"axis": 2, "block_size": 8}),
        ((2, 1, 37), {"axis": 1, "block_size": 7}),
    ],
)
@pytest.mark.parametrize("constants", [(), (1, 2), (0, 1, 2)])
def test_each_granularity_is_exact(dtype, shape, attributes, constants):
    random = np.random.default_rng(1)
    x = (random.integers(-2000, 2000, (2, 7, 37)) / 8).astype(np.float32)
    scale, zero = random.choice(np.float32([0.25, 0.5, 0.37]), shape), random.integers(0, 100, shape, dtype)
    check(*single("QuantizeLinear", [x, scale, zero], constants, open_axes=True, **attributes))
    integers = random.integers(0, 2**16, x.shape).astype(dtype)
    check(*single("DequantizeLinear", [integers, scale, zero], constants, open_axes=True, **attributes), tolerance=0)


def test_ties_round_before_the_zero_point_is_added_and_infinities_saturate():
    x = np.float32([0.5, 1.5, 2.5, -0.5, np.inf, -np.inf, 3e9])
    assert run("QuantizeLinear", x, np.float32(1), np.uint8(1)).tolist() == [1, 3, 3, 1, 255, 0, 255]


def test_precision_decides_the_division():
    x, scale = np.float32([2.5004]), np.float32(1)
    assert run("QuantizeLinear", x, scale).tolist() == [3]
    assert run("QuantizeLinear", x, scale, precision=TensorProto.FLOAT16).tolist() == [2]


@pytest.mark.parametrize("x", [normal(3, 70), np.abs(normal(5)), -np.abs(normal(2, 3, 4)), np.zeros(3, np.float32)])
def test_dynamic_quantization(x):
    check(*single("DynamicQuantizeLinear", [x], outputs=3, open_axes=True), tolerance=0)


def test_a_pair_of_conversions_stays_in_floats_and_a_repeated_pair_goes():
    model = parse("""(float[n, 6] x) => (y) {
        a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)  c = Transpose(b)
        d = QuantizeLinear(c, s, z)  y = DequantizeLinear(d, s, z) }""")
    compiled = check(with_constants(model, s=np.float32(0.01), z=np.int8(-7)), {"x": normal(9, 6)}, tolerance=0)
    assert "cast" not in compiled.explain()
    assert compiled.explain().count("round") == kernels_of(compiled).count("elementwise.chain") == 1


@pytest.mark.parametrize(("scale", "zero"), [(0.03, np.int8(-7)), (0.01, np.int8(90)), (0.01, np.uint8(7))])
def test_quantizing_to_other_levels_is_kept(scale, zero):
    model = parse("(int8[n] x) => (y) { a = DequantizeLinear(x, s, z)  y = QuantizeLinear(a, t, w) }")
    with_constants(model, s=np.float32(0.01), z=np.int8(-7), t=np.float32(scale), w=zero)
    check(model, {"x": np.arange(-128, 128).astype(np.int8)})


@pytest.mark.parametrize(
    ("scale", "attributes", "message"),
    [
        (np.ones(3), {}, "3 does not broadcast to 4"),
        (np.ones((2, 2)), {}, "scalar or a vector"),
        (np.ones((2, 3)), {"block_size": 2}, "scales and the blocks"),
        (np.ones(4), {"axis": 2}, "out of range"),
    ],
)
def test_scales_must_fit(scale, attributes, message):
    with pytest.raises(bbrt.ModelError, match=message):
        run("QuantizeLinear", normal(2, 4), scale.astype(np.float32), **attributes)


@pytest.mark.parametrize(
    ("mode", "expected"), [("up", [1, 2, 2, 2, 2]), ("nearest", [1, 1, 1, 2, 2]), ("down", [1, 1, 1, 1, 1])]
)
def test_round_modes_at_their_thresholds(mode, expected):
    x = np.array([1, np.nextafter(1, 2), np.nextafter(1.5, 0), 1.5, np.nextafter(2, 0), 0, np.inf, np.nan])
    for saturate, ends in [(1, [2.0**-127, 2.0**127, np.nan]), (0, [np.nan] * 3)]:
        y = run("Cast", x, to=TensorProto.FLOAT8E8M0, round_mode=mode, saturate=saturate)
        np.testing.assert_array_equal(y.astype(float), expected + ends)


def test_float64_is_rounded_once():
    assert run("Cast", np.array([1 + 2**-11 + 2**-40]), to=TensorProto.FLOAT16).tolist() == [1 + 2**-10]


def test_bit_cast_needs_equal_widths():
    x = np.array([-1, 3], ml_dtypes.int4)
    assert run("BitCast", x, to=TensorProto.UINT4).astype(int).tolist() == [15, 3]
    with pytest.raises(bbrt.ModelError, match="cannot be read as uint8"):
        run("BitCast", x, to=TensorProto.UINT8)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("shape", [(), (35,)])
@pytest.mark.parametrize("after", ["y = Identity(r)", "y = MatMul(r, w)"])
def test_nan_becomes_the_lowest_integer(dtype, shape, after):
    model = parse(f"(float[n, 35] x) => (y) {{ q = QuantizeLinear(x, s, z)  r = DequantizeLinear(q, s, z)  {after} }}")
    with_constants(model, s=np.full(shape, 0.5, np.float32), z=np.full(shape, 3, dtype), w=normal(35, 4))
    check(model, {"x": np.resize(np.float32([np.nan, 1, -np.nan, np.inf, -np.inf, -1]), (2, 35))})
