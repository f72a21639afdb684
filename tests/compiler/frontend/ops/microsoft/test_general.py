"""The operators of com.microsoft that converters write for models of every kind."""

import numpy as np
import pytest
from microsoft_support import compare, integers, microsoft
from support import assert_close, check, normal

import bbrt


def test_aliases():
    x = normal(2, 3, 4, 5)
    compare("GridSample", [x, normal(2, 3, 2, 2)])
    compare("GridSample", [x, normal(2, 3, 2, 2)], mode="bicubic", padding_mode="reflection", align_corners=1)
    compare("Trilu", [x])
    compare("Trilu", [x, np.int64(-1)], upper=0)
    compare("GatherND", [x, integers([1, 2], [0, -1])], constants=[1])
    compare("Pad", [x, np.array([[0, 0, 1, 2, 0, 1, -1, 0]]), np.float32([3])], constants=[1])
    compare("Pad", [x, np.array([0, 0, 1, 2, 0, 0, 2, 0])], constants=[1], mode="reflect")
    compare("SampleOp", [x])
    compare("TransposeMatMul", [x, normal(6, 5)], transB=1, alpha=0.5)
    compare("Unique", [np.float32([2, 1, 1, 3, 4, 3])], outputs=3)


@pytest.mark.parametrize("axis", [0, 2, -1, -3])
def test_expand_dims(axis):
    compare("ExpandDims", [normal(2, 3), np.int32(axis)])
    compare("ExpandDims", [normal(2, 3), integers(axis)], constants=[1])


@pytest.mark.parametrize("dtype", [np.int16, np.int64, np.float32])
def test_range(dtype):
    compare("Range", [dtype(2), dtype(7)])
    check(*microsoft("Range", np.array([[9], [-2], [-3]], dtype)))


def test_products_of_16_bit_integers():
    compare("MatMulInteger16", [(normal(2, 3, 40) * 3000).astype(np.int16), (normal(40, 5) * 3000).astype(np.int16)])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_channels_last_pool(dtype):
    x = np.random.default_rng(0).integers(256, size=(2, 7, 8, 5)).astype(dtype)
    compare("NhwcMaxPool", [x], kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1])


def test_transposed_convolution_with_pads_as_an_input():
    inputs = [normal(1, 4, 5, 3), normal(4, 3, 3, 3), np.array([1, 0, 2, 1]), normal(3)]
    check(*microsoft("ConvTransposeWithDynamicPads", inputs, strides=[2, 2], output_padding=[1, 1]))
    compare("ConvTransposeWithDynamicPads", inputs[:3], constants=[1, 2], group=2)


@pytest.mark.parametrize("attributes", [{"size": 3}, {"size": 2, "dim": 1, "step": 3}, {"size": 2, "dim": 0}])
def test_unfold(attributes):
    compare("UnfoldTensor", [normal(2, 9, 4)], **attributes)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
def test_distances(metric, dtype):
    inputs = [normal(7, 20, dtype=dtype), normal(300, 20, dtype=dtype)]
    compare("CDist", inputs, metric=metric)
    assert "host" not in compare("CDist", inputs, constants=[1], metric=metric)


def test_the_distance_from_a_point_to_itself_is_a_number():
    points = normal(50, 20)
    model, feed = microsoft("CDist", [points, points], metric="euclidean")
    assert np.all(np.diag(bbrt.compile(model)(**feed)) < 0.01)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-2), (np.float32, 1e-5), (np.float64, 1e-12)])
def test_inverse(dtype, tolerance):
    compare("Inverse", [(normal(2, 3, 4, 4) + 4 * np.eye(4)).astype(dtype)], tolerance=tolerance)


def test_a_singular_matrix_spoils_only_its_own_inverse():
    model, feed = microsoft("Inverse", [np.float32([[[1, 2], [2, 4]], [[2, 0], [0, 4]]])])
    assert_close(bbrt.compile(model)(**feed), np.float32([np.full((2, 2), np.nan), [[0.5, 0], [0, 0.25]]]))
    assert np.isnan(bbrt.compile(microsoft("Inverse", [normal(2, 2)])[0])(np.zeros((2, 2), np.float32))).all()


@pytest.mark.parametrize("size", [(1, 1), (3, 1), (7, 14)])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_crop_and_resize(mode, size):
    boxes = np.float32([[0, 0, 1, 1], [0.1, 0.23, 0.77, 1], [0.9, 0.8, 0.21, 0.1], [-0.3, 0.4, 0.61, 1.4]])
    inputs = [normal(2, 5, 12, 9), boxes, integers(1, 0, 0, 1), integers(*size)]
    check(*microsoft("CropAndResize", inputs, mode=mode))
    assert "host" not in compare("CropAndResize", inputs, constants=[3], mode=mode, extrapolation_value=-2.0)


def test_a_crop_of_an_image_that_is_not_there():
    model, feed = microsoft("CropAndResize", [normal(2, 1, 3, 3), normal(1, 4), integers(2), integers(2, 2)])
    with pytest.raises(bbrt.RunError, match="out of range"):
        bbrt.compile(model).run(feed)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("tokens", [1, 2, 30])
def test_repeats_are_blocked(tokens, size):
    ids = np.random.default_rng(0).integers(3, size=(4, tokens))
    compare("NGramRepeatBlock", [ids, normal(4, 5)], ngram_size=size)


@pytest.mark.parametrize("costs", [normal(1, 9, 40), normal(12, 5), normal(1, 4), np.round(normal(8, 8))])
def test_time_warping(costs):
    compare("DynamicTimeWarping", [costs])
