import numpy as np
import pytest
from sketches import sketch
from support import check, kernels_of, normal, single

import bbrt


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("shape, axis", [((1500,), 0), ((1, 700, 1), 1), ((30, 40), None)])
def test_a_vector_is_filtered_without_listing_positions(dtype, shape, axis):
    x = (10 * normal(*shape)).astype(np.int64).astype(dtype)
    proto, feed = single("Compress", [x, normal(x.size, seed=1) > 0], axis=axis)
    masks = [{}, {"x1": np.zeros(x.size, bool)}, {"x1": np.ones(x.size, bool)}]
    kernels = kernels_of(check(proto, *(feed | mask for mask in masks)))
    assert "positions.filter" in kernels and "positions.nonzero" not in kernels


def test_a_strided_vector_and_a_mask_of_another_length():
    body = "s = Slice(x, zero, end, zero, two) y = Compress<axis=0>(s, mask)"
    constants = {"zero": np.int64([0]), "end": np.int64([2**62]), "two": np.int64([2])}
    proto = sketch("float[n] x, bool[m] mask", body, constants)
    model = check(proto, *({"x": normal(20), "mask": np.arange(length) % 12 < 3} for length in (4, 10, 12)))
    with pytest.raises(bbrt.RunError, match="index 10 is out of range for an axis of size 10"):
        model(normal(20), np.ones(11, bool))


@pytest.mark.parametrize("shape", [(9, 3), (2, 9)])
def test_rows_and_columns_are_gathered(shape):
    proto, feed = single("Compress", [normal(*shape), normal(9) > 0], axis=shape.index(9))
    assert "positions.filter" not in kernels_of(check(proto, feed))
