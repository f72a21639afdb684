"""Frames of bytes, and images of few channels."""

import numpy as np
import pytest
from guarded import run_guarded
from support import check, kernels_of, normal, parse, single, with_constants

import bbrt
from bbrt.errors import RunError


def frame(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, dtype=np.uint8)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.int64, np.complex128])
@pytest.mark.parametrize(
    ("size", "channels"), [(3, [2, 1, 0]), (4, [3, 0, 0, 1]), (2, [1, 0]), (4, [2, 1, 0]), (1, [0, 0, 0])]
)
def test_picking_channels(size, channels, dtype):
    for pixels in (0, 1, 2, 11, 12, 13, 23, 24, 34, 5462, 9001):
        x = frame(pixels, size * np.dtype(dtype).itemsize).view(dtype)
        expected = np.ascontiguousarray(x[:, channels])
        found = run_guarded("channels.pick", np.empty_like(expected), x=x, channels=channels)
        assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("channels", [[0, 3], [-1, 0], [0, 1, 2]])
def test_channels_must_exist(channels):
    with pytest.raises(RunError):
        run_guarded("channels.pick", np.empty((5, 2), np.uint8), x=frame(5, 3), channels=channels)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ((2, 90, 161, 3), (2, 37, 64, 3)),
        ((1, 9, 11, 4), (1, 31, 50, 4)),
        ((1, 9, 11, 19), (1, 9, 7, 19)),
        ((2, 3, 40, 53), (2, 3, 17, 90)),
        ((1, 1, 3, 2), (1, 1, 1, 1)),
        ((5, 6, 7, 3), (8, 9, 4, 3)),
    ],
)
def test_bytes_are_resized_as_floats_and_rounded_once(shape, sizes, mode):
    x = frame(*shape)
    for antialias in (0, 1):
        models = (
            single("Resize", [each, None, None, np.array(sizes)], [3], mode=mode, antialias=antialias)[0]
            for each in (x, x.astype(float))
        )
        narrow, wide = map(bbrt.compile, models)
        found = narrow(x)
        assert found.dtype == np.uint8
        np.testing.assert_allclose(found, wide(x.astype(float)).clip(0, 255), rtol=0, atol=0.501)


def test_letterbox():
    model = parse("""(uint8[1, 108, 192, 3] x) => (y) {
        turned = Slice(x, minus_one, far, minus_one, minus_one)
        small = Resize<mode="linear">(turned, , , sizes)
        padded = Pad(small, pads, grey)
        floats = Cast<to=1>(padded)
        y = Transpose<perm=[0, 3, 1, 2]>(floats) }""")
    with_constants(model, minus_one=[-1], far=[-9], sizes=[1, 36, 64, 3], pads=[0, 14, 0, 0] * 2, grey=np.uint8(114))
    assert kernels_of(check(model, {"x": frame(1, 108, 192, 3)}))[:2] == ["resize.images", "channels.pick"]


def test_resized_bytes_take_an_epilogue_and_a_place_among_other_channels():
    model = parse("""(uint8[1, 20, 30, 3] x, uint8[1, 40, 60, 3] other) => (y) {
        large = Resize(x, , , sizes) larger = Max(large, other) y = Concat<axis=3>(other, larger) }""")
    check(with_constants(model, sizes=[1, 40, 60, 3]), {"x": frame(1, 20, 30, 3), "other": frame(1, 40, 60, 3)})


@pytest.mark.parametrize("channels", [1, 3, 8, 21])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_bilinear_samples(channels, padding):
    x, grid = normal(3, channels, 9, 13), 0.7 * normal(3, 23, 31, 2)
    for corners in (0, 1):
        check(*single("GridSample", [x, grid], padding_mode=padding, align_corners=corners))
