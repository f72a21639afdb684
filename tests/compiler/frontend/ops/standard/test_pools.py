import numpy as np
import pytest
from support import check, kernels_of, normal, parse, single

import bbrt

GEOMETRIES = [
    {"kernel_shape": [3], "strides": [2], "ceil_mode": 1},
    {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 2, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "dilations": [2, 2], "pads": [1, 1, 1, 1]},
    {"kernel_shape": [2, 4], "strides": [2, 1], "auto_pad": "SAME_LOWER"},
    {"kernel_shape": [2, 3, 2], "strides": [1, 2, 2], "auto_pad": "SAME_UPPER"},
]


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MaxPool", {"outputs": 2}),
        ("MaxPool", {"outputs": 2, "storage_order": 1}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": 3}),
    ],
)
def test_windows(name, options, geometry):
    rank = len(geometry["kernel_shape"])
    model, feed = single(name, [normal(2, 3, *(8, 7, 6)[:rank])], open_axes=True, **options, **geometry)
    check(model, feed, {"x0": normal(1, 17, *(5, 10, 3)[:rank])})


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float16, np.float64])
def test_max_pool_of_other_types(dtype):
    x = (normal(1, 2, 6, 6) * 30).astype(np.int8).astype(dtype)
    expected = x.reshape(1, 2, 3, 2, 3, 2).max((3, 5))
    check(*single("MaxPool", [x], kernel_shape=[2, 2], strides=[2, 2]), expected=[expected])


def test_four_spatial_axes():
    x = normal(1, 2, 4, 4, 4, 4)
    expected = x.reshape(1, 2, *[2] * 8).mean((3, 5, 7, 9))
    check(*single("AveragePool", [x], kernel_shape=[2] * 4, strides=[2] * 4), expected=[expected])


@pytest.mark.parametrize("name", ["GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"])
def test_global_pools(name):
    check(*single(name, [normal(2, 19, 7, 7)], open_axes=True))


@pytest.mark.parametrize(("permutation", "stages"), [([0, 3, 1, 2], 1), ([0, 2, 3, 1], 2), ([0, 1, 3, 2], 1)])
def test_pooling_needs_no_copy_in_any_layout(permutation, stages):
    model = parse(f"""(float[n, 8, 9, 10] x) => (y) {{
        t = Transpose<perm = {permutation}>(x)
        p = MaxPool<kernel_shape = [3, 2], strides = [2, 1]>(t)
        r = Relu(p)
        y = Transpose<perm = {np.argsort(permutation).tolist()}>(r) }}""")
    assert kernels_of(check(model, {"x": normal(2, 8, 9, 10)})) == ["pooling.pool"] * stages


def test_unpooling_undoes_pooling():
    model = parse("""(float[n, 2, h, w] x) => (y) {
        p, i = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        y = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(p, i) }""")
    check(model, {"x": normal(2, 2, 4, 6)})


@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_shape": [3, 2], "strides": [3, 2]},
        {"kernel_shape": [4, 3], "strides": [3, 2], "pads": [1, 0, 0, 0]},
        {"kernel_shape": [3, 3], "strides": [2, 3], "ceil_mode": 1},
        {"kernel_shape": [3, 2], "strides": [3, 2], "auto_pad": "VALID"},
        {"kernel_shape": [3, 2], "strides": [3, 2], "auto_pad": "VALID", "ceil_mode": 1},
        {"kernel_shape": [2, 2], "strides": [3, 2], "dilations": [2, 2]},
    ],
)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MaxPool", {"outputs": 2}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("AveragePool", {"count_include_pad": 1, "opset": 11}),
        ("LpPool", {}),
    ],
)
def test_window_longer_than_its_axis(name, options, geometry):
    if "opset" in options:
        geometry = {key: value for key, value in geometry.items() if key != "dilations"}
    model, feed = single(name, [normal(2, 3, 2, 7)], open_axes=True, **options, **geometry)
    check(model, feed, *({"x0": normal(1, 17, *lengths)} for lengths in [(1, 1), (2, 2), (5, 1), (7, 8)]))
    check(*single(name, [normal(2, 3, 2, 7)], **options, **geometry))


def test_bad_windows_are_named():
    with pytest.raises(bbrt.ModelError, match="must suit 2 spatial axes"):
        bbrt.compile(single("MaxPool", [normal(1, 1, 4, 4)], kernel_shape=[2])[0])
    with pytest.raises(bbrt.Error, match="a window of 9 does not fit an axis of 4"):
        model, feed = single("MaxPool", [normal(1, 1, 4)], open_axes=True, kernel_shape=[9])
        bbrt.compile(model).run(feed)
