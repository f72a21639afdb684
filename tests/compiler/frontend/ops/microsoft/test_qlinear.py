import numpy as np
import onnx
import pytest
from support import check, peer, single

import bbrt

SCALE, OTHER_SCALE = np.float32(0.031), np.float32(0.047)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("name", "operands", "attributes"),
    [
        ("Add", "xvy", {}),
        ("Mul", "xvy", {}),
        ("Where", "cxvy", {}),
        ("Concat", "yxx", {"axis": 1}),
        ("Sigmoid", "xp", {}),
        ("LeakyRelu", "xy", {"alpha": 0.2}),
        ("Softmax", "xp", {"axis": 1, "opset": 13}),
        ("Softmax", "xp", {"axis": 2, "opset": 11}),
        ("AveragePool", "xy", {"kernel_shape": [3, 2], "pads": [1, 0, 1, 0], "strides": [2, 1]}),
        ("AveragePool", "xy", {"kernel_shape": [2, 2], "channels_last": 1}),
        ("GlobalAveragePool", "xy", {}),
        ("GlobalAveragePool", "xy", {"channels_last": 1}),
    ],
)
def test_qlinear_operators_agree_to_one_level(name, operands, attributes, dtype):
    random = np.random.default_rng(0)
    lowest = np.iinfo(dtype).min
    x, vector = (random.integers(0, 256, shape).astype(dtype) for shape in [(2, 3, 5, 6), 6])
    groups = {
        "c": [random.random(x.shape) < 0.5],
        "x": [x, SCALE, dtype(lowest + 120)],
        "v": [vector, OTHER_SCALE, dtype(lowest + 99)],
        "y": [OTHER_SCALE, dtype(lowest + 131)],
        "p": [np.float32(1 / 256), dtype(lowest)],
    }
    inputs = [array for letter in operands for array in groups[letter]]
    scalars = [index for index, array in enumerate(inputs) if array.ndim == 0]
    model, feed = single(f"QLinear{name}", inputs, scalars, domain="com.microsoft")
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*item) for item in attributes.items())
    found, (expected,) = bbrt.compile(model)(**feed), peer(model, feed)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    # ONNX Runtime orders its arithmetic differently, which can tip a value that is near a tie.
    assert np.abs(found.astype(int) - expected).max() <= 1
    assert np.mean(found != expected) < 0.05


@pytest.mark.parametrize("name", ["QLinearSigmoid", "QLinearLeakyRelu"])
def test_zero_points_may_be_left_out(name):
    x, zero = np.int8([30, -120]), np.int8(0)
    expected = peer(*single(name, [x, SCALE, zero, OTHER_SCALE, zero], domain="com.microsoft"))
    check(*single(name, [x, SCALE, None, OTHER_SCALE], domain="com.microsoft"), expected=expected)


def test_reduce_mean():
    inputs = [np.uint8([[10, 20, 33], [0, 0, 3]]), np.float32(2), np.uint8(10), np.float32(1), np.uint8(100)]
    model, feed = single("QLinearReduceMean", inputs, range(1, 5), domain="com.microsoft", axes=[1], keepdims=0)
    assert bbrt.compile(model)(**feed).tolist() == [122, 82]


def test_a_zero_point_must_have_its_tensors_type():
    model, _ = single("QLinearSigmoid", [np.uint8([1]), SCALE, np.int8(-1), SCALE], domain="com.microsoft")
    with pytest.raises(bbrt.ModelError, match="must have the type of uint8"):
        bbrt.compile(model)
