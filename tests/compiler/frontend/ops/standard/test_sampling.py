"""Sampling, detection and patch operators."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import check, kernels_of, normal, single

import bbrt


def check_reference(model, feed, **keywords):
    compiled = check(model, feed, expected=ReferenceEvaluator(model).run(None, feed), **keywords)
    assert "host" not in kernels_of(compiled)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("opset", "mode"), [(16, "bilinear"), (16, "bicubic"), (20, "nearest"), (20, "linear")])
def test_grid_sample(padding, opset, mode):
    inputs = [normal(2, 3, 5, 6), normal(2, 3, 4, 2)]
    model, feed = single("GridSample", inputs, opset=opset, mode=mode, padding_mode=padding, open_axes=True)
    (check if (mode, padding) == ("bicubic", "border") else check_reference)(model, feed)


@pytest.mark.parametrize(("image", "grid"), [("d", "f"), ("f", "d"), ("i", "f")])
def test_grid_sample_mixes_types(image, grid):
    inputs = [np.array([[[10, 20, 40]]], image), np.array([[[-1], [-0.5], [0.5]]], grid)]
    check(*single("GridSample", inputs, align_corners=1), expected=[np.array([[[10, 15, 30]]], image)])


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize(("size", "constants"), [([2, 1, 4, 5], [1]), ([2, 1, 3, 2, 4], [])])
def test_affine_grid(corners, size, constants):
    theta = normal(2, len(size) - 2, len(size) - 1, dtype="d")
    model, feed = single("AffineGrid", [theta, np.array(size)], constants, align_corners=corners)
    check_reference(model, feed, tolerance=1e-14)


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize("regions", [0, 3])
def test_roi_align_keeps_each_opsets_default(opset, regions):
    boxes = np.array([[0, 1, 6, 7], [2, 2, 3, 9], [-1, 0, 12, 4]], "f")[:regions]
    inputs = [normal(2, 3, 8, 9), boxes, np.array([1, 0, 1])[:regions]]
    check(*single("RoiAlign", inputs, opset=opset, output_height=2, output_width=3, open_axes=True))


def test_max_roi_pool():
    inputs = [normal(2, 3, 8, 9), np.array([[1, 0, 1, 12, 14], [0, 4, 4, 5, 30], [0, 40, 0, 50, 4]], "f")]
    check(*single("MaxRoiPool", inputs, pooled_shape=[2, 4], spatial_scale=0.5, open_axes=True))


@pytest.mark.parametrize("given", range(4))
@pytest.mark.parametrize("constants", [[], [2, 3, 4]])
def test_non_max_suppression(given, constants):
    settings = [np.array([2**63 - 1 if given == 3 else 4]), np.array([0.3], "f"), np.array([0.2], "f")][:given]
    model, feed = single(
        "NonMaxSuppression", [normal(2, 50, 4), normal(2, 3, 50), *settings], constants, open_axes=True
    )
    check(model, feed, feed | {"x0": normal(1, 7, 4), "x1": normal(1, 2, 7)})


@pytest.mark.parametrize(("group", "offset_group", "dtype"), [(1, 1, "f"), (2, 3, "f"), (3, 2, "d")])
def test_deform_conv(group, offset_group, dtype):
    shapes = [(2, 6, 5, 6), (6, 6 // group, 2, 3), (2, offset_group * 12, 3, 3), (6,), (2, offset_group * 6, 3, 3)]
    attributes = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    inputs = [normal(*shape, dtype=dtype) for shape in shapes]
    check(*single("DeformConv", inputs, [1, 3], group=group, offset_group=offset_group, open_axes=True, **attributes))


@pytest.mark.parametrize("axes", [1, 3])
def test_deform_conv_with_whole_offsets_is_a_shifted_window(axes):
    x, offset = normal(1, 1, *[3, 4, 5][:axes]), np.zeros((1, axes, *[3, 4, 5][:axes]), "f")
    offset[:, 0] = 1
    expected = np.concatenate([x[:, :, 1:], np.zeros_like(x[:, :, :1])], 2)
    check(*single("DeformConv", [x, np.ones([1] * x.ndim, "f"), offset]), expected=[expected])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
@pytest.mark.parametrize("constants", [[], [1, 2]])
def test_col2im(dtype, constants):
    inputs = [(normal(2, 18, 9) * 9).round(), np.array([5, 6]), np.array([2, 3])]
    attributes = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1], "open_axes": bool(constants)}
    model, feed = single("Col2Im", inputs, constants, **attributes)
    expected = ReferenceEvaluator(model).run(None, feed)[0].astype(dtype)
    check(*single("Col2Im", [inputs[0].astype(dtype), *inputs[1:]], constants, **attributes), expected=[expected])


@pytest.mark.parametrize(
    ("operator", "inputs", "message"),
    [
        ("GridSample", [normal(1, 1, 2, 2), normal(1, 2, 2, 3)], "grid's last size"),
        ("AffineGrid", [normal(1, 2, 3), np.array([1, 1, 2, 2, 2])], "theta's shape"),
        ("RoiAlign", [normal(1, 1, 2, 2), normal(2, 4), np.array([0])], "batch_indices"),
        ("NonMaxSuppression", [normal(1, 3, 4), normal(1, 1, 2)], "boxes' shape"),
        ("NonMaxSuppression", [normal(1, 3, 4), normal(1, 1, 3), np.array(1), np.float32(2)], "iou_threshold"),
        ("DeformConv", [normal(1, 1, 3, 3), normal(1, 1, 2, 2), normal(1, 4, 2, 2)], "offset's shape"),
        ("Col2Im", [normal(1, 4, 5), np.array([3, 3]), np.array([2, 2])], "expected 4 blocks, found 5"),
    ],
)
def test_mistakes_are_named(operator, inputs, message):
    model, feed = single(operator, inputs)
    with pytest.raises(bbrt.Error, match=message):
        bbrt.compile(model).run(feed)
