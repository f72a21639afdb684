import ml_dtypes
import numpy as np
import pytest
from support import assert_close, check, kernels_of, normal, peer, single

import bbrt

SHAPES = [
    ((2, 3, 9, 8), (5, 3, 3, 3), {"pads": [1, 2, 0, 1], "strides": [2, 1]}),
    ((1, 20, 6, 7), (17, 20, 3, 3), {"auto_pad": "SAME_UPPER"}),
    ((1, 133, 1, 4), (70, 133, 3, 2), {"pads": [1, 1, 1, 1], "dilations": [1, 2]}),  # some taps see only padding
    ((1, 18, 7, 7), (4, 18, 1, 1), {"strides": [2, 2]}),
    ((2, 6, 11), (4, 3, 4), {"group": 2, "pads": [2, 1]}),
    ((1, 4, 5, 5), (8, 1, 3, 3), {"group": 4, "pads": [1, 1, 1, 1]}),
    ((1, 5, 3, 4, 5), (2, 5, 2, 2, 2), {"pads": [1, 0, 1, 0, 1, 0]}),
]


def float_convolution(x, weights, attributes):
    return peer(*single("Conv", [x.astype(np.float32), weights.astype(np.float32)], **attributes))[0]


@pytest.mark.parametrize(("x_type", "weight_type"), [(np.uint8, np.uint8), (np.int8, np.int8)])
@pytest.mark.parametrize("constants", [(), (1, 3), (1, 2, 3)])
@pytest.mark.parametrize(("x_shape", "weight_shape", "attributes"), SHAPES)
def test_integer_convolutions_are_exact(x_shape, weight_shape, attributes, constants, x_type, weight_type):
    random = np.random.default_rng(0)
    x, weights = (
        random.integers(0, 256, x_shape).astype(x_type),
        random.integers(0, 256, weight_shape).astype(weight_type),
    )
    zeros = random.integers(0, 256, len(weights)).astype(weight_type)
    centred = (weights.T.astype(int) - zeros).T
    # In two parts, so that the oracle's float32 sums are exact.
    high, low = (float_convolution(x - 101.0, part, attributes).astype(np.int32) for part in np.divmod(centred, 16))
    model, feed = single(
        "ConvInteger", [x, weights, x_type(101), zeros], constants, open_axes=bool(constants), **attributes
    )
    check(model, feed, expected=[16 * high + low])


@pytest.mark.parametrize(("x_shape", "weight_shape", "attributes"), SHAPES)
def test_rescaled_convolutions(x_shape, weight_shape, attributes):
    random, filters = np.random.default_rng(0), weight_shape[0]
    x, weights = random.integers(0, 256, x_shape, np.uint8), random.integers(-64, 64, weight_shape, np.int8)
    scales, bias = random.uniform(0.01, 0.02, filters).astype(np.float32), random.integers(-999, 999, filters, np.int32)
    inputs = [
        x,
        np.float32(0.02),
        np.uint8(120),
        weights,
        scales,
        np.zeros(filters, np.int8),
        np.float32(0.2),
        np.uint8(99),
        bias,
    ]
    check(*single("QLinearConv", inputs, range(1, 9), **attributes))


@pytest.mark.parametrize(("x_shape", "weight_shape", "attributes"), SHAPES[1:4])
def test_bf16_convolutions_round_only_their_operands(x_shape, weight_shape, attributes):
    x, weights = normal(*x_shape), normal(*weight_shape)
    compiled = bbrt.compile(single("Conv", [x, weights], (1,), **attributes)[0], precision="bf16")
    rounded = [array.astype(ml_dtypes.bfloat16) for array in (x, weights)]
    assert_close(compiled(x), float_convolution(*rounded, attributes))
    assert any(name.startswith("low_precision.") for name in kernels_of(compiled))
