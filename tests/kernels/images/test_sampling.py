"""The grid, regions, suppression and patches families."""

import itertools

import numpy as np
import pytest
from guarded import run_guarded, scattered
from onnx import helper
from onnx.reference import ReferenceEvaluator

from bbrt.errors import RunError
from bbrt.kernels.images.grid import MODES, PADDINGS, UNITS

WILD = [np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9]


def reference(operator, *inputs, **attributes):
    feed = {f"x{index}": value for index, value in enumerate(inputs)}
    return ReferenceEvaluator(helper.make_node(operator, list(feed), ["y"], **attributes)).run(None, feed)[0]


def channels_last(x):
    return np.ascontiguousarray(np.moveaxis(x, 1, -1))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(("sizes", "dtype"), [((5,), "f"), ((4, 6), "f"), ((6, 3), "d"), ((2, 3, 2), "f")])
def test_grid_sample(mode, padding, sizes, dtype):
    random = np.random.default_rng(len(sizes))
    x = random.normal(size=(2, 1, *sizes)).astype(dtype)
    points = random.normal(size=(2, 15, len(sizes))).astype(dtype)
    for corners, channels in ((0, 1), (1, 19)):
        gains = np.linspace(1, 2, channels, dtype=dtype)
        inputs = dict(x=scattered(channels_last(x) * gains, random, 1), points=scattered(points, random))
        parameters = dict(mode=MODES[mode], padding=PADDINGS[padding], unit=UNITS["centers" if corners else "edges"])
        y = run_guarded("grid.sample", np.empty((2, 15, channels), dtype), **inputs, **parameters)
        grid = points.reshape(2, *[1] * (len(sizes) - 1), 15, -1)
        image = x
        if (mode, padding) == ("cubic", "border"):  # the reference moves points onto the border, so that is widened
            spans = np.array(sizes[::-1]) - corners
            image, grid = np.pad(x, [(0, 0)] * 2 + [(3, 3)] * len(sizes), "edge"), grid * spans / (spans + 6)
        expected = reference("GridSample", image, grid, mode=mode, padding_mode=padding, align_corners=corners)
        np.testing.assert_allclose(y, expected.reshape(2, 15, 1) * gains, atol=2e-5)


@pytest.mark.parametrize("size", [1, 3])
def test_wild_points_stay_inside_the_image(size):
    points = np.array([list(itertools.product(WILD, WILD))], "f")
    x = np.ones((1, size, size, 2), "f")
    for mode, padding, unit in itertools.product(MODES.values(), PADDINGS.values(), UNITS.values()):
        y = run_guarded("grid.sample", points, x=x, points=points, mode=mode, padding=padding, unit=unit)
        if padding != PADDINGS["zeros"]:
            np.testing.assert_allclose(y, 1, atol=1e-6)
        elif size > 1:
            assert not y.any()


def align(like, x, boxes, images, scale=1.0, samples=0, half_pixel=False, takes_maximum=False):
    parameters = dict(scale=scale, samples=samples, half_pixel=half_pixel, takes_maximum=takes_maximum)
    return run_guarded("regions.align", like, x=x, boxes=boxes, images=images, **parameters)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("samples", "half_pixel", "dtype"), [(0, 0, "f"), (0, 1, "d"), (2, 1, "f"), (3, 0, "d")])
def test_roi_align(mode, samples, half_pixel, dtype):
    random = np.random.default_rng(samples)
    x = random.normal(size=(2, 1, 7, 9)).astype(dtype)
    boxes = np.concatenate([random.uniform(-6, 12, (8, 2)), random.uniform(5, 26, (8, 2))], 1).astype(dtype)
    boxes[0] = [-50.3, -40.1, 70.2, 90.7]
    images = random.integers(0, 2, 8)
    gains = np.linspace(1, 2, 21, dtype=dtype)
    y = align(
        np.empty((8, 2, 3, 21), dtype), channels_last(x) * gains, boxes, images, 0.5, samples, half_pixel, mode == "max"
    )
    expected = reference(
        "RoiAlign", x, boxes, images, mode=mode, output_height=2, output_width=3, sampling_ratio=samples,
        spatial_scale=0.5, coordinate_transformation_mode="half_pixel" if half_pixel else "output_half_pixel",
    )  # fmt: skip
    np.testing.assert_allclose(y, channels_last(expected) * gains, atol=2e-5)


def test_wild_regions_finish_inside_the_image():
    boxes = np.array([[a, a, b, b] for a in [0, *WILD] for b in [0, *WILD]], "f")
    x, like = np.ones((1, 3, 3, 2), "f"), np.empty((len(boxes), 2, 2, 2), "f")
    for samples, takes_maximum in itertools.product([0, 2], [0, 1]):
        y = align(
            like, x, boxes, np.zeros(len(boxes), int), samples=samples, half_pixel=True, takes_maximum=takes_maximum
        )
        assert ((y >= 0) & (y <= 1.0001)).all()
    assert np.isin(
        run_guarded("regions.max_pool", like, x=x, boxes=np.pad(boxes, ((0, 0), (1, 0))), scale=1), [0, 1]
    ).all()


@pytest.mark.parametrize("image", [-1, 1])
def test_a_region_must_name_an_image(image):
    x = np.ones((1, 1, 1, 1), "f")
    with pytest.raises(RunError, match=f"image {image}, but the batch has 1"):
        align(x, x, np.ones((1, 4), "f"), np.array([image]))
    with pytest.raises(RunError, match=f"image {image}, but the batch has 1"):
        run_guarded("regions.max_pool", x, x=x, boxes=np.full((1, 5), image, "f"), scale=1)


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_max_roi_pool(dtype):
    x = np.random.default_rng(0).normal(size=(2, 5, 6, 19)).astype(dtype)
    boxes = np.array([[1, 2, 0, 8, 4], [0, 8, 8, 14, 8]], dtype)
    y = run_guarded("regions.max_pool", np.empty((2, 2, 2, 19), dtype), x=x, boxes=boxes, scale=0.5)
    for row, column in np.ndindex(2, 2):
        np.testing.assert_array_equal(
            y[0, row, column], x[1, row : row + 2, 1 + 2 * column : 3 + 2 * column].max((0, 1))
        )
        np.testing.assert_array_equal(y[1, row, column], 0 if column else x[0, 4, 4:].max(0))


@pytest.mark.parametrize("centered", [0, 1])
@pytest.mark.parametrize(("count", "limit", "threshold"), [(0, 3, 0), (1, 3, np.nan), (70, 99, np.nan), (53, 5, 0.3)])
def test_suppression(centered, count, limit, threshold):
    random = np.random.default_rng(count)
    boxes, scores = (
        random.uniform(0, 9, (2, count, 4)).astype("f"),
        random.normal(size=(2, 3, count)).round(1).astype("f"),
    )
    settings = [np.array([limit]), np.array([0.4], "f"), np.array([threshold], "f")]
    chosen, counts = run_guarded(
        "suppression.select",
        {"chosen": np.empty((2, 3, min(count, limit)), np.int32), "counts": np.empty(6, np.int64)},
        boxes=scattered(boxes, random),
        scores=scattered(scores, random, 1),
        limit=settings[0],
        overlap=settings[1],
        lowest=settings[2],
        is_centered=centered,
    )
    rows = run_guarded("suppression.list", np.empty((counts.sum(), 3), np.int64), chosen=chosen, counts=counts)
    given = settings[:2] if np.isnan(threshold) else settings
    np.testing.assert_array_equal(
        rows, reference("NonMaxSuppression", boxes, scores, *given, center_point_box=centered)
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_patches_add_up(dtype, axes):
    random = np.random.default_rng(axes)
    for _ in range(6):
        sizes, block, counts, strides, dilations, pads = random.integers(1, [[9], [3], [5], [4], [3], [3]], (6, axes))
        x = random.integers(-9, 9, (2, *block, *counts)).astype(dtype)
        expected = np.zeros((2, *sizes), dtype)
        for index in np.ndindex(x.shape[1:]):
            target = index[:axes] * dilations + index[axes:] * strides - pads
            if ((target >= 0) & (target < sizes)).all():
                expected[:, *target] += x[:, *index]
        windows = [dict(stride=strides[axis], dilation=dilations[axis], before=pads[axis]) for axis in range(axes)]
        np.testing.assert_array_equal(
            run_guarded("patches.add", expected, x=scattered(x, random, 1), windows=windows), expected
        )
