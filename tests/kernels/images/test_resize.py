import numpy as np
import pytest
from guarded import run_guarded, step

from bbrt.chain_functions import Function
from bbrt.errors import RunError
from bbrt.kernels.images.resize import MODES, ROUNDINGS, TRANSFORMS


def taps(length, count, mode, transform="half_pixel", rounding="floor", factor=None):
    shape = (count, 1 << MODES[mode])
    numerator, denominator = (count, length) if factor is None else (1, 1)
    return run_guarded(
        "resize.taps",
        {"indices": np.empty(shape, np.int64), "weights": np.empty(shape), "outside": np.empty(count, bool)},
        factor=np.array(1 if factor is None else factor, np.float32),
        crop=np.array([0.0, 1.0]),
        length=length,
        numerator=numerator,
        denominator=denominator,
        mode=MODES[mode],
        transform=TRANSFORMS[transform],
        rounding=ROUNDINGS[rounding],
        antialias=0,
        exclude_outside=0,
        cubic_a=-0.75,
    )[:2]


def resize(like, x, down, across, has_channels=True, **chain):
    tables = dict(down_indices=down[0], down_weights=down[1], across_indices=across[0], across_weights=across[1])
    return run_guarded("resize.images", like, x=x, **tables, has_channels=has_channels, **chain)


def apply(x, axis, indices, weights):
    return np.moveaxis((np.moveaxis(x, axis, -1)[..., indices] * weights).sum(-1), -1, axis)


def with_gaps(array, gap):
    wide = np.zeros((*array.shape[:-1], array.shape[-1] + gap), array.dtype)[..., : array.shape[-1]]
    wide[...] = array
    return wide


def test_linear_taps_blend_the_two_neighbours():
    x = np.array([0.0, 4.0, 8.0])
    assert apply(x, 0, *taps(3, 6, "linear")).tolist() == [0, 1, 3, 5, 7, 8]
    assert apply(x, 0, *taps(3, 5, "linear", "align_corners")).tolist() == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [("round_prefer_ceil", [1, 5, 8, 11, 15, 18]), ("round_prefer_floor", [1, 4, 8, 11, 14, 18])],
)
def test_exact_ties_round_as_asked(rounding, expected):
    assert taps(20, 6, "nearest", rounding=rounding)[0].ravel().tolist() == expected


def test_a_rounded_third_picks_every_third_pixel():
    assert taps(30, 10, "nearest", "asymmetric", factor=1 / 3)[0].ravel().tolist() == list(range(0, 30, 3))


@pytest.mark.parametrize("factor", [0, -1, np.nan])
def test_scales_must_be_positive(factor):
    with pytest.raises(RunError, match="greater than 0"):
        taps(4, 4, "linear", factor=factor)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("channels", [1, 3, 8, 16, 37])
def test_images_match_the_tables(dtype, channels):
    random = np.random.default_rng(channels)
    for _ in range(25):
        height, rows = random.integers(1, 12, 2)
        width, columns = random.choice([1, 2, 7, 16, 31, 32, 33, 70, 150], 2)
        down, across = taps(height, rows, random.choice(list(MODES))), taps(width, columns, random.choice(list(MODES)))
        x = with_gaps(random.normal(size=(2, height, width, channels)).astype(dtype), random.choice([0, 0, 2]))
        like = with_gaps(np.zeros((2, rows, columns, channels), dtype), random.choice([0, 0, 5]))
        y = resize(like, x, down, across)
        expected = apply(apply(x, 1, *down), 2, *across)
        np.testing.assert_allclose(y, expected, atol=20 * np.finfo(dtype).eps)
        if channels == 1:
            planes = resize(with_gaps(y[..., 0], 1), with_gaps(x[..., 0], 3), down, across, has_channels=False)
            np.testing.assert_array_equal(planes, y[..., 0])


@pytest.mark.parametrize("channels", [1, 24])
def test_nearest_moves_special_values_unchanged(channels):
    x = np.array([np.inf, -0.0, np.nan, 1e-42], np.float32).reshape(2, 2, 1).repeat(channels, 2)
    table = taps(2, 4, "nearest", "asymmetric")
    y = resize(np.empty((4, 4, channels), np.float32), x, table, table)
    assert y.tobytes() == x.repeat(2, 0).repeat(2, 1).tobytes()


def test_the_epilogue_sees_every_task():
    random = np.random.default_rng(0)
    x, addend = random.normal(size=(20, 30, 16)).astype("f"), random.normal(size=(40, 60, 16)).astype("f")
    down, across = taps(20, 40, "linear"), taps(30, 60, "linear")
    y = resize(addend, x, down, across, chain_inputs=[addend], chain_steps=[step(Function.ADD, np.float32, 1, 0, 1)])
    np.testing.assert_allclose(y, apply(apply(x, 0, *down), 1, *across) + addend, atol=1e-5)


@pytest.mark.parametrize("channels", [1, 16])
def test_indices_outside_the_image_are_clamped(channels):
    x = np.arange(4, dtype=np.float32).reshape(2, 2, 1).repeat(channels, 2)
    table = [np.array([[-5], [2**40]]), np.ones((2, 1))]
    np.testing.assert_array_equal(resize(x, x, table, table), x)
