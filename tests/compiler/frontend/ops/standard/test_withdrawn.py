import numpy as np
import pytest
from support import check, kernels_of, normal, single

import bbrt

IMAGES = normal(2, 3, 6, 7) * 3


@pytest.mark.parametrize("open_axes", [False, True])
@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("Affine", {}),
        ("Affine", {"alpha": 2.0, "beta": -1.0}),
        ("Scale", {}),
        ("Scale", {"scale": 0.3}),
        ("ScaledTanh", {"alpha": 1.7, "beta": 0.6}),
        ("ParametricSoftplus", {"alpha": 0.2, "beta": 50.0}),
        ("ThresholdedRelu", {}),
        ("ThresholdedRelu", {"alpha": -0.5}),
        ("ImageScaler", {"bias": [1.0, -2.0, 3.0]}),
        ("ImageScaler", {"scale": 1 / 255, "bias": [0.1, 0.2, 0.3]}),
        ("Crop", {"border": [1, 2, 3, 0]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [3, 4]}),
        ("MeanVarianceNormalization", {}),
        ("MeanVarianceNormalization", {"across_channels": 1}),
        ("MeanVarianceNormalization", {"normalize_variance": 0}),
        ("MemcpyToHost", {}),
        ("MemcpyFromHost", {}),
    ],
)
def test_on_images(name, attributes, open_axes):
    assert "host" not in kernels_of(check(*single(name, [IMAGES], opset=7, open_axes=open_axes, **attributes)))


def test_dynamic_slice():
    check(*single("DynamicSlice", [IMAGES, np.array([1, -2]), np.array([1000, 3])], opset=9))
    check(*single("DynamicSlice", [IMAGES, *np.int32([[1, 0], [-1, 2], [3, 1]])], opset=9))


@pytest.mark.parametrize("opset", [7, 11, 16])
def test_layer_normalization_before_it_was_standard(opset):
    check(*single("LayerNormalization", [IMAGES, normal(7), normal(7, seed=1)], opset=opset))
    check(*single("LayerNormalization", [IMAGES, normal(6, 7)], opset=opset, outputs=3, axis=2))


def test_a_crop_that_does_not_fit():
    model, feed = single("Crop", [IMAGES], opset=7, open_axes=True, border=[4, 0, 0, 0], scale=[2, 4])
    with pytest.raises(bbrt.InputError, match="the crop does not fit axis 3, of size 7"):
        bbrt.compile(model).run(feed)
