"""An output of a convolution depends on nothing outside its window, however the convolution is arranged."""

import numpy as np
import pytest
from support import kernels_of, normal, parse, peer, single, with_constants

import bbrt

WINOGRAD = {
    "square": ((3, 3), (30, 37), {"pads": [1, 1, 1, 1]}),
    "dilated square": ((3, 3), (41, 50), {"dilations": [2, 3]}),
    "vertical": ((3, 1), (71, 13), {}),
    "strided across": ((3, 5), (20, 55), {"strides": [2, 1], "pads": [1, 2, 1, 2]}),
    "volume": ((3, 3, 3), (4, 22, 23), {"pads": [1] * 6}),
    "two taps": ((2,), (900,), {"pads": [1, 0]}),
    "causal": ((3,), (900,), {"dilations": [2], "pads": [4, 0]}),
    "in pieces": ((7,), (701,), {"pads": [6, 0]}),
}
FILLS = [-100, 1000, -9999, 1e9, 3e37, np.inf, np.nan]
BOUND = 1e-7 * 256 * 3  # what winograd_outputs.pyx lets through where a pixel's greatest output is 3


def filters(*shape):
    """Weights that give outputs of size 1."""
    return normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


def holes(x, channels=slice(None)):
    """Single pixels and a whole corner."""
    where = np.zeros(x.shape, bool)
    where[:, channels] = np.random.default_rng(0).random(x.shape[2:]) < 0.01
    where[:, channels, *(slice(length * 2 // 3, None) for length in x.shape[2:])] = True
    return where


def assert_sealed(model, compiled, feed, where, fill, tolerance=BOUND):
    """The outputs that ONNX Runtime keeps a NaN out of are the same whatever stands in its place."""
    x = feed["x0"]
    [expected] = peer(model, feed | {"x0": np.where(where, np.float32(np.nan), x)})
    [found] = compiled.run(feed | {"x0": np.where(where, np.float32(fill), x)}).values()
    clear = ~np.isnan(expected)
    assert clear.any() and not clear.all()
    np.testing.assert_allclose(found[clear], expected[clear], rtol=0, atol=tolerance)
    if np.isnan(fill):
        assert np.isnan(found[~clear]).all()


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("form", WINOGRAD)
def test_winograd_beside_a_fill(form, stored):
    kernel, lengths, attributes = WINOGRAD[form]
    x = normal(1, 40, *lengths)
    model, feed = single("Conv", [x, filters(70, 40, *kernel), normal(70)], (1, 2) * stored, **attributes)
    compiled = bbrt.compile(model)
    assert "winograd.convolve" in kernels_of(compiled)
    for fill in FILLS:
        assert_sealed(model, compiled, feed, holes(x), fill)
        assert_sealed(model, compiled, feed, holes(x, 5), fill)


@pytest.mark.parametrize("form", WINOGRAD)
def test_holes_stay_zero(form):
    kernel, lengths, attributes = WINOGRAD[form]
    x = normal(1, 40, *lengths)
    model, feed = single("Conv", [x * holes(x), filters(70, 40, *kernel)], [1], **attributes)
    np.testing.assert_array_equal(bbrt.compile(model)(**feed) == 0, peer(model, feed)[0] == 0)


@pytest.mark.parametrize(("size", "weight_size"), [(1e37, 1), (1e-41, 1), (1e-20, 1e-21), (1e30, 1e-40)])
def test_winograd_at_the_ends_of_the_range(size, weight_size):
    x, weights = normal(1, 32, 30, 30) * np.float32(size), filters(32, 32, 3, 3) * np.float32(weight_size)
    model, feed = single("Conv", [x, weights], [1])
    patches = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (2, 3))
    rounding = weights[0].size ** 0.5 * 2 * float(np.finfo("f").smallest_subnormal)
    expected = np.einsum("nchwij,ocij->nohw", patches, weights.astype(float), optimize=True)
    np.testing.assert_allclose(bbrt.compile(model)(**feed), expected, rtol=0, atol=5e-5 * size * weight_size + rounding)


def test_direct_tiles_take_the_epilogue_at_any_thread_count():
    model = parse("""(float[1, 70, 30, 37] x) => (y) {
        a = Conv<pads=[1,1,1,1]>(x, v) c = Conv<pads=[1,1,1,1]>(x, w, b) s = Add(c, a) r = Relu(s) y = Neg(r) }""")
    with_constants(model, v=filters(70, 70, 3, 3)[::-1], w=filters(70, 70, 3, 3), b=normal(70))
    x = normal(1, 70, 30, 37)
    x[holes(x)] = -9999
    first, *others = (bbrt.compile(model, threads=threads)(x) for threads in (1, 2, 3, 7))
    for other in others:
        np.testing.assert_array_equal(other, first)
    [expected] = peer(model, {"x": x})
    [clear] = peer(model, {"x": np.where(holes(x), np.float32(1e30), x)}) == expected[None]
    clear &= expected != 0
    np.testing.assert_allclose(first[clear], expected[clear], rtol=0, atol=5e-5)
    np.testing.assert_allclose(first, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_ordinary_data_keeps_to_winograd():
    """A tile that is summed directly has the bits of the plain program."""
    model, feed = single("Conv", [np.maximum(normal(1, 64, 80, 80), 0), filters(64, 64, 3, 3)], [1], pads=[1] * 4)
    same = bbrt.compile(model)(**feed) == bbrt.compile(model, optimize=False)(**feed)
    assert same.all(axis=1).mean() < 0.01
    feed["x0"][..., ::8, ::8] = 1e9
    same = bbrt.compile(model)(**feed) == bbrt.compile(model, optimize=False)(**feed)
    assert same.all(axis=1).mean() > 0.2


@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel", "attributes"),
    [
        (8, 8, (3, 3, 3), {"pads": [1] * 6}),
        (11, 19, (3, 3, 3), {"dilations": [2, 1, 2]}),
        (16, 16, (5, 3, 3), {"strides": [2, 1, 1], "pads": [3, 0, 1, 1, 1, 0]}),
        (16, 16, (1, 3, 3), {"pads": [1] * 6}),
        (32, 32, (1, 1, 5), {"strides": [2, 1, 1]}),
        (1, 8, (3, 3, 3), {"pads": [1] * 6}),
        (3, 5, (3, 3, 3), {}),
        (32, 1, (3, 3, 3), {"pads": [1] * 6}),
    ],
)
def test_volumes(inputs, outputs, kernel, attributes):
    x = normal(2, inputs, 7, 41, 50)
    operands = [x, filters(outputs, inputs, *kernel), normal(outputs)]
    model, feed = single("Conv", operands, [1, 2], open_axes=True, **attributes)
    compiled = bbrt.compile(model, threads=1)
    for fill in (-9999, np.nan):
        assert_sealed(model, compiled, feed, holes(x), fill)
    np.testing.assert_array_equal(bbrt.compile(model, threads=7)(x), compiled(x))


def test_counts_are_exact():
    mask = (normal(1, 32, 30, 30) > -2.5).astype(np.float32)
    model, feed = single("Conv", [mask, np.ones((32, 32, 3, 3), np.float32)], [1])
    np.testing.assert_array_equal(bbrt.compile(model)(**feed), peer(model, feed)[0])


@pytest.mark.parametrize("stored", [True, False])
def test_masked_weights_hide_the_future(stored):
    weights = filters(32, 32, 3, 3)
    weights[:, :, 2] = weights[:, :, 1, 1:] = 0
    model, feed = single("Conv", [normal(1, 32, 24, 24), weights], [1] * stored, pads=[1] * 4)
    compiled = bbrt.compile(model)
    expected = compiled(**feed).reshape(32, -1)
    for now in range(24 * 8, 24 * 12, 3):
        x = feed["x0"].copy()
        x.reshape(32, -1)[:, now:] = 1e9
        found = compiled(**feed | {"x0": x}).reshape(32, -1)
        np.testing.assert_allclose(found[:, : now + 1], expected[:, : now + 1], rtol=0, atol=0 if stored else 5e-5)


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize(
    ("groups", "inputs", "outputs"), [(24, 4, 4), (2, 8, 8), (11, 8, 8), (2, 40, 1), (1, 33, 1), (1, 17, 3), (1, 3, 16)]
)
def test_joined_groups_and_few_filters(groups, inputs, outputs, precision):
    x, weights = normal(2, groups * inputs, 19, 43), filters(groups * outputs, inputs, 3, 3)
    weights[0, 1] = weights[-1, :, 0, 0] = 0  # the model's own zeros do pass a NaN on
    model, feed = single("Conv", [x, weights], [1], group=groups, pads=[1] * 4)
    compiled = bbrt.compile(model, precision=precision)
    for fill in (1e9, np.inf, np.nan):
        for channels in (1, slice(None)):
            assert_sealed(model, compiled, feed, holes(x, channels), fill, 0.05 if precision == "bf16" else 5e-5)


@pytest.mark.parametrize(
    "attributes",
    [
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]},
        {"kernel_shape": [4, 4], "strides": [2, 2]},
        {"kernel_shape": [1, 2], "strides": [2, 3]},
        {"kernel_shape": [3, 5], "strides": [2, 3], "dilations": [3, 2]},
        {"kernel_shape": [2, 3], "strides": [1, 2], "dilations": [2, 2]},
    ],
)
@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(1, 32, 32), (1, 40, 1), (1, 5, 3), (8, 1, 1), (4, 3, 2)])
def test_transposed_convolution(groups, inputs, outputs, attributes):
    x, weights = normal(1, groups * inputs, 19, 23), normal(groups * inputs, outputs, *attributes["kernel_shape"]) / 8
    weights[0, :, 0, 0] = 0
    for stored in (True, False):
        model, feed = single(
            "ConvTranspose", [x, weights, normal(groups * outputs)], [1] * stored, group=groups, **attributes
        )
        compiled = bbrt.compile(model)
        for fill in (-9999, np.inf, np.nan):
            assert_sealed(model, compiled, feed, holes(x, 0), fill)
