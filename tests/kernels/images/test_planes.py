import numpy as np
import pytest
from guarded import run_guarded
from support import check, kernels_of, normal, peer, single


@pytest.mark.parametrize("shape", [(2, 3, 9, 11), (1, 2, 131, 173), (1, 5, 7, 7)])
@pytest.mark.parametrize(
    ("kernel", "strides", "dilations", "pads"),
    [
        ((3, 3), (1, 1), (1, 1), (1, 1, 1, 1)),
        ((5, 5), (2, 2), (1, 1), (2, 2, 2, 2)),
        ((1, 7), (1, 3), (1, 1), (0, 0, 0, 0)),
        ((3, 2), (3, 2), (2, 3), (4, 5, 0, 9)),
        ((2, 1), (4, 13), (1, 1), (0, 1, 3, 0)),
    ],
)
def test_a_lone_depthwise_convolution_stays_channels_first(shape, kernel, strides, dilations, pads):
    channels = shape[1]
    x, weights, bias = normal(*shape), normal(channels, 1, *kernel), normal(channels)
    x[:, 0, 3, -1] = x[:, 1, -1, 0] = np.nan
    attributes = dict(group=channels, strides=strides, dilations=dilations, pads=pads)
    model, feed = single("Conv", [x, weights, bias], [1, 2], open_axes=shape[0] > 1, **attributes)
    assert kernels_of(check(model, feed)) == ["planes.convolve"]

    down, across = (
        dict(zip(("size", "stride", "dilation", "before"), each)) for each in zip(kernel, strides, dilations, pads)
    )
    [expected] = peer(model, feed)
    operands = dict(x=x, weights=weights.reshape(channels, -1), bias=bias)
    found = run_guarded("planes.convolve", np.empty_like(expected), **operands, down=down, across=across)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
