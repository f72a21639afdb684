"""Work is cut finely enough for many threads, and gives the same bits however it is cut."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import assert_close, normal, peer, single

import bbrt


def convolution(x, weights, **attributes):
    pads = [size // 2 for size in weights[2:]] * 2
    inputs = [normal(*x), normal(*weights, seed=1), normal(weights[0])]
    return single("Conv", inputs, constants=[1, 2], pads=pads, **attributes)


def product(rows, depth, columns):
    return single("MatMul", [normal(rows, depth), normal(depth, columns, seed=1)], constants=[1])


def integer_product(rows, depth, columns):
    inputs = [(normal(rows, depth) * 30 + 128).astype(np.uint8), (normal(depth, columns) * 15).astype(np.int8)]
    return single("MatMulInteger", inputs, constants=[1])


def four_bit_product(rows, depth, columns):
    weights = np.random.default_rng(0).integers(0, 256, (columns, depth // 32, 16), np.uint8)
    inputs = [normal(rows, depth), weights, normal(columns * depth // 32)]
    return single("MatMulNBits", inputs, [1, 2], domain="com.microsoft", K=depth, N=columns, bits=4, block_size=32)


def decoding(queries, keys, hidden=None):
    inputs = [normal(1, 8, queries, 64), normal(1, 2, keys, 64, seed=1), normal(1, 2, keys, 40, seed=2)]
    if hidden:
        inputs.append(np.zeros((queries, keys), np.float32))
        inputs[-1][:, hidden] = -np.inf
    return single("Attention", inputs, opset=23)


CASES = {
    "few rows": lambda: product(49, 512, 500),
    "one row": lambda: product(1, 4096, 500),
    "few columns": lambda: product(1000, 256, 40),
    "int8": lambda: integer_product(49, 1024, 500),
    "four bits": lambda: four_bit_product(3, 8192, 500),
    "four bits, more rows": lambda: four_bit_product(40, 2048, 500),
    "small image": lambda: convolution((1, 128, 7, 7), (256, 128, 3, 3)),
    "groups": lambda: convolution((1, 256, 19, 19), (256, 32, 3, 3), group=8, strides=[2, 2]),
    "Winograd": lambda: convolution((1, 64, 30, 27), (136, 64, 3, 3)),
    "Winograd, dilated": lambda: convolution((3, 40, 24, 23), (56, 40, 3, 3), dilations=[2, 2]),
    "Winograd, a line": lambda: convolution((1, 96, 400), (128, 96, 5)),
    "decoding": lambda: decoding(1, 4000),
    "decoding, packed": lambda: decoding(7, 3000),
    "decoding, masked start": lambda: decoding(1, 4000, slice(700)),
    "decoding, masked end": lambda: decoding(2, 4000, slice(3100, None)),
}


@pytest.mark.parametrize("name", CASES)
def test_one_instruction_has_work_for_many_threads(name):
    proto, feed = CASES[name]()
    alone = bbrt.compile(proto, threads=1)
    (expected,) = alone.run(feed).values()
    assert_close(expected, peer(proto, feed)[0], 1e-4)
    for threads in (2, 3, 7, 16, 32):
        model = alone.with_settings(threads, None, {})
        assert_array_equal(*model.run(feed).values(), expected)
    assert max(map(len, model.rehearse(model.values_of(feed)))) >= 16


@pytest.mark.parametrize("value", [1e30, 1e-30])
@pytest.mark.parametrize("peak", [0, 599])
def test_a_faint_block_of_keys_still_counts(value, peak):
    keys, values = np.full((1, 1, 600, 1), -95, np.float32), np.full((1, 1, 600, 1), value, np.float32)
    keys[0, 0, peak], values[0, 0, peak] = 0, value * 1e-38 if value > 1 else value
    proto, feed = single("Attention", [np.ones((1, 1, 1, 1), np.float32), keys, values], opset=23)
    weights = np.exp(keys.astype(np.float64))
    (found,) = bbrt.compile(proto).run(feed).values()
    assert found.item() == pytest.approx((weights * values).sum() / weights.sum(), rel=1e-4, abs=0)
