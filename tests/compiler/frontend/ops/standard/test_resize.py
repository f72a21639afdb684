import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import check, kernels_of, normal, parse, single, with_constants

import bbrt

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def check_reference(model, feed, **keywords):
    return check(model, feed, expected=ReferenceEvaluator(model).run(None, feed), **keywords)


def scales(*factors):
    return np.array(factors, np.float32)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("seed", range(20))
def test_random_attributes_axes_and_sizes(mode, seed):
    random = np.random.default_rng(seed)
    x = normal(*random.choice([1, 3, 7, 11], random.integers(1, 6)), dtype=random.choice(["f", "d"]))
    axes = random.permutation(x.ndim)[: random.integers(1, 4)]
    attributes = {
        "mode": mode,
        "axes": axes.tolist(),
        "coordinate_transformation_mode": str(random.choice(TRANSFORMS)),
        "nearest_mode": str(random.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])),
        "antialias": int(mode != "nearest" and random.integers(2)),
        "exclude_outside": int(mode != "nearest" and random.integers(2)),
    }
    if seed % 2:
        inputs = [x, None, None, random.choice([1, 2, 4, 8, 16], len(axes))]
        attributes["keep_aspect_ratio_policy"] = (
            "stretch" if mode == "nearest" else ["not_larger", "not_smaller"][seed % 4 // 2]
        )
    else:
        inputs = [x, None, random.uniform(0.35, 2.5, len(axes)).astype("f")]
    check_reference(*single("Resize", inputs, [2, 3] if seed % 3 else [], open_axes=seed % 5 > 1, **attributes))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("constants", [[], [1, 3]])
def test_crop_fills_what_lies_outside(mode, constants):
    inputs = [normal(2, 3, 6, 7), scales(0, 0, -0.23, 0.1, 1, 1, 0.8, 1.31), None, np.array([2, 3, 6, 9])]
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0, "mode": mode}
    check_reference(*single("Resize", inputs, constants, **attributes))  # ONNX Runtime skips the axis that stays 6


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_older_opsets(mode):
    x = normal(1, 2, 5, 7)
    check(*single("Upsample", [x], opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5]))
    check(*single("Upsample", [x, scales(1, 1, 3, 2)], opset=9, mode=mode))
    check(*single("Resize", [x, scales(1, 1, 0.6, 1.7)], [1], opset=10, mode=mode, open_axes=True))
    check(*single("Resize", [x, scales(), scales(), np.array([1, 2, 9, 3])], [1, 2], opset=11, mode=mode))


def test_half_pixel_for_nearest():
    inputs = [normal(1, 1, 4, 4), scales(), scales(), np.array([1, 1, 3, 2])]
    check(*single("Resize", inputs, [1, 2, 3], opset=11, coordinate_transformation_mode="tf_half_pixel_for_nn"))


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.float16, bool, str])
def test_nearest_takes_any_type(dtype):
    x = np.array([[2**60 + 1, 0], [3, 4]]) if dtype == np.int64 else np.array([[1, 0], [3, 4]]).astype(dtype)
    x = x.astype(object) if dtype is str else x
    check(*single("Resize", [x, None, scales(2, 3)], [2]), expected=[x.repeat(2, 0).repeat(3, 1)])


def test_integers_round_and_saturate():
    x = np.array([[0, 0, 255, 255, 0, 6]], np.uint8)
    check_reference(*single("Resize", [x, None, scales(1, 3)], [2], mode="cubic"))


def test_an_axis_that_keeps_its_size_does_not_mix():
    x = np.array([[1, 2], [np.nan, np.nan]], np.float32)
    expected = np.array([[1, 1.25, 1.75, 2], [np.nan] * 4], np.float32)
    check(*single("Resize", [x, None, scales(1, 2)], mode="linear"), expected=[expected])


def test_an_empty_batch():
    model, feed = single("Resize", [normal(0, 2, 3, 3), None, scales(1, 1, 2, 2)], [2], open_axes=True)
    check(model, feed, expected=[normal(0, 2, 6, 6)])


@pytest.mark.parametrize("order", ["0, 1, 2, 3", "0, 3, 1, 2"])
def test_either_layout_is_one_pass_with_what_follows(order):
    back = "0, 1, 2, 3" if order == "0, 1, 2, 3" else "0, 2, 3, 1"
    text = f"""(float[2, 5, 6, 7] x) => (y) {{
        t = Transpose<perm = [{order}]>(x)
        r = Resize<mode = "linear">(t, "", scales)
        a = Relu(r)
        y = Transpose<perm = [{back}]>(a)
    }}"""
    compiled = check(with_constants(parse(text), scales=scales(1, 1, 2, 2)), {"x": normal(2, 5, 6, 7)})
    assert kernels_of(compiled) == ["resize.images"]


def test_a_pyramid_step_with_open_sizes_is_one_pass():
    text = '(float[1, h, w, 8] x, float[1, ?, ?, 8] side) => (y) { r = Resize(x, "", scales) y = Add(side, r) }'
    feeds = [{"x": normal(1, 2, 3, 8), "side": normal(1, *sizes, 8)} for sizes in [(4, 6), (1, 6), (1, 1)]]
    compiled = check(with_constants(parse(text), scales=scales(1, 2, 2, 1)), *feeds)
    assert kernels_of(compiled) == ["resize.taps", "resize.taps", "resize.images"]
    with pytest.raises(bbrt.InputError, match="does not broadcast"):
        compiled(normal(1, 2, 3, 8), normal(1, 3, 6, 8))


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([None, scales(1, 0)], {}, "greater than 0"),
        ([None, scales(2)], {}, "length of scales"),
        ([None, None, np.array([2, -1])], {}, "negative"),
        ([None, scales(1, 2), np.array([2, 2])], {}, "not both"),
        ([], {}, "needs scales or sizes"),
        ([None, scales(1, 2)], {"mode": "lanczos"}, "mode must be one of"),
    ],
)
def test_mistakes_are_named(inputs, attributes, message):
    with pytest.raises(bbrt.ModelError, match=message):
        bbrt.compile(single("Resize", [normal(2, 2), *inputs], [2, 3], **attributes)[0])
