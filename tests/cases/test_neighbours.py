"""The kinds of `cases.jsonl` at other ranks, types and attributes. Random graphs cover the rewrites of float32."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from sketches import sketch
from support import check, normal, single

import bbrt

INTEGERS = [np.int8, np.int16, np.int32, np.int64]
FLOATS = [np.float16, np.float32, np.float64]
LARGEST = 2**63 - 1


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("stride", [1, -1, 3, -3, LARGEST, -LARGEST])
def test_slices_clamp_their_bounds(stride, is_open):
    x, bounds = np.arange(5, dtype="f"), [-LARGEST - 1, -6, -5, -1, 0, 2, 5, LARGEST]
    for start, end in itertools.product(bounds, bounds):
        first, last = (bound + len(x) * (bound < 0) for bound in (start, end))
        first = min(max(first, 0), len(x) - (stride < 0))
        last = min(max(last, -(stride < 0)), len(x) - (stride < 0))
        operands = [x, [start], [end], [0], [stride]]
        for constants in ([1, 2, 3, 4], [3, 4]):
            model, feed = single("Slice", operands, constants)
            found = bbrt.compile(model, shapes={"x0": [None]} if is_open else None).run(feed)["y0"]
            assert found.tolist() == list(range(first, last, stride)), (start, end, constants)


@pytest.mark.parametrize("middle", [*INTEGERS, np.uint8, np.float16, bool])
@pytest.mark.parametrize("last", [bool, np.float32, np.int64])
def test_a_cast_through_a_narrower_type_loses_what_it_should(middle, last):
    x = np.array([0, 1e-9, 0.9, 1.5, 100.03], "f")
    first, second = (onnx.helper.np_dtype_to_tensor_dtype(np.dtype(each)) for each in (middle, last))
    model = sketch("float[n] x", f"t = Cast<to={first}>(x) y = Cast<to={second}>(t)")
    check(model, {"x": x}, expected=[x.astype(middle).astype(last)], tolerance=0)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("divisor", [2, -2, 4, 3, -1, 1])
@pytest.mark.parametrize("constants", [[], [1], [0, 1]])
def test_integer_division_truncates(dtype, divisor, constants):
    x = np.arange(-20, 21, dtype=dtype)
    check(*single("Div", [x, dtype(divisor)], constants), expected=[np.trunc(x / divisor).astype(dtype)])


def test_sizes_divide_as_tensors_do():
    body = "n = Shape(x) short = Sub(n, nine) a = Div(short, two) b = Mod(short, two) c = Mod<fmod=1>(short, two)"
    model = sketch("float[n] x", body + " y = Concat<axis=0>(a, b, c)", {"nine": [9], "two": [2]})
    check(model, {"x": normal(4)}, expected=[np.array([-2, 1, -1])])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["ReduceMax", "ReduceMin"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("length", [3, 17, 70])
def test_extremes_keep_nan_wherever_it_stands(dtype, name, axis, length):
    x = normal(length + 1, length + 1, dtype=dtype)
    x[np.arange(length), np.arange(length)] = np.nan
    expected = (np.max if name == "ReduceMax" else np.min)(x, axis, keepdims=True)
    check(*single(name, [x, [axis]], [1]), expected=[expected], tolerance=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("axis", [0, 1])
def test_log_sum_exp_of_infinities(dtype, axis):
    x = np.array([[-np.inf, -np.inf], [-np.inf, 2], [np.inf, 1], [np.inf, -np.inf], [1000, -1000]], dtype)
    expected = np.array([-np.inf, 2, np.inf, np.inf, 1000], dtype)
    check(*single("ReduceLogSumExp", [x if axis else x.T, [axis]], [1], keepdims=0), expected=[expected])


@pytest.mark.parametrize("open_axes", [False, True])
@pytest.mark.parametrize(
    "name, nothing",
    [("Sum", 0), ("Prod", 1), ("Max", -np.inf), ("Min", np.inf), ("L1", 0), ("L2", 0), ("LogSumExp", -np.inf)],
)
def test_reductions_of_nothing(name, nothing, open_axes):
    model, feed = single(f"Reduce{name}", [normal(3, 0, 20), [1]], [1], open_axes=open_axes, keepdims=0)
    check(model, feed, expected=[np.full((3, 20), nothing, "f")])


@pytest.mark.parametrize("dtype", [*FLOATS, np.int32, np.int64])
@pytest.mark.parametrize("constants", [[], [0], [1]])
def test_products_over_an_empty_depth(dtype, constants):
    operands = [np.zeros((2, 5, 0), dtype), np.zeros((0, 19), dtype)]
    check(*single("MatMul", operands, constants, open_axes=True), expected=[np.zeros((2, 5, 19), dtype)])


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": -2}])
def test_softmax_flattens_before_opset_13(name, opset, axis):
    check(*single(name, [normal(2, 3, 4, 5)], opset=opset, open_axes=True, **axis))


@pytest.mark.parametrize(
    "body",
    [
        "y = LayerNormalization(x, ones)",
        "y = InstanceNormalization(x, one, zero)",
        "y = GroupNormalization<num_groups=1>(x, one, zero)",
        "m = ReduceMean(x, last) d = Sub(x, m) q = Mul(d, d) v = ReduceMean(q, last) s = Sqrt(v) y = Div(d, s)",
    ],
)
def test_normalization_far_from_zero(body):
    offsets = np.arange(64, dtype="f").reshape(1, 1, 64) - 31.5
    constants = {"ones": np.ones(64, "f"), "one": np.ones(1, "f"), "zero": np.zeros(1, "f"), "last": [-1]}
    check(sketch("float[n,1,64] x", body, constants), {"x": 50_000 + offsets}, expected=[offsets / offsets.std()])


@pytest.mark.parametrize("left", [np.uint8, np.int8])
@pytest.mark.parametrize("right", [np.uint8, np.int8])
@pytest.mark.parametrize("constants", [[], [1]])
def test_byte_products_never_saturate(left, right, constants):
    a, b = (np.repeat([[np.iinfo(each).min], [np.iinfo(each).max]], 300, 1).astype(each) for each in (left, right))
    check(*single("MatMulInteger", [a, b.T], constants), expected=[a.astype(np.int32) @ b.T.astype(np.int32)])


@pytest.mark.parametrize("body", ["y = Identity(x)", "y = Reshape(x, flat)", "y = Identity(w)", "y = Shape(w)"])
def test_outputs_belong_to_the_caller(body):
    proto = sketch("float[3] x", body + " z = Identity(y)", {"w": normal(3), "flat": [-1]})
    proto.graph.output.add(name="y")
    model, x = bbrt.compile(proto), normal(3)
    z, y = model(x)
    expected = y.copy()
    z += 1
    for found in (y, *model(x)):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "body",
    [
        "t = MatMul(x, w) y = Mul(t, scale)",
        "t = MatMul(x, w) y = Div(t, scale)",
        "t = Mul(x, scale) u = Add(t, scale) y = MatMul(u, w)",
        "t = Sub(x, x) y = Mul(t, scale)",
        "t = Div(x, x) y = Add(t, scale)",
        "t = Mul(x, scale) u = Relu(t) y = Neg(u)",
        "t = MatMul(x, w) u = Max(t, scale) y = Min(u, scale)",
    ],
)
@pytest.mark.parametrize("scale", [0, 1, -1, np.inf, np.nan])
def test_rewrites_keep_infinity_and_nan(body, scale):
    x = np.array([[1, 2], [0, 0], [np.inf, 1], [np.nan, 1], [3, -np.inf]], "f")
    model = sketch("float[n,2] x", body, {"w": np.array([[1, -2], [-3, 4]], "f"), "scale": np.full(2, scale, "f")})
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, {"x": x})
    check(model, {"x": x}, expected=expected)
