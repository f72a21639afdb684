import numpy as np
import pytest
from guarded import run_guarded
from support import kernels_of, normal, single

import bbrt
from bbrt.quantizing.samples import relative_error


@pytest.mark.parametrize("length", [1, 3, 8, 17, 64, 67, 9000])
def test_rows_are_rounded_by_their_own_scales(length):
    x, factors = normal(5, length) * np.float32([[1], [1e-20], [1e20], [0], [3]]), np.exp(normal(length))
    like = {"words": np.zeros((5, -(-length // 4)), np.uint32), "scales": np.zeros((5, 1), np.float32)}
    words, scales = run_guarded("scaled_rows.quantize", like, x=x, factors=factors)

    levels = words.view(np.uint8)[:, :length].astype(int) - 128
    assert np.abs(levels).max(1).tolist() == [127, 127, 127, 0, 127]
    assert np.abs(levels - x * factors / scales).max() < 0.501


@pytest.mark.parametrize("optimize", [True, False])
def test_a_row_does_not_depend_on_its_batch(optimize, tmp_path):
    x, weights, bias = normal(50, 131), normal(131, 45), normal(45)
    x[1] *= 1e4
    x[2, 5], x[3, 130] = np.nan, np.inf
    model, feed = single("Gemm", [x, weights, bias], (1, 2), open_axes=True)
    bbrt.compile(model, precision="int8", optimize=optimize).save(tmp_path / "model.bbrt")
    for compiled in (bbrt.load(tmp_path / "model.bbrt"), bbrt.compile(tmp_path / "model.bbrt")):
        assert "low_precision.dense_bytes" in kernels_of(compiled)
        y = compiled.run(feed)["y0"]
        assert not np.isfinite(y[2:4]).any()
        for row in (0, 1, 49):
            assert relative_error(y[row], x[row] @ weights + bias) < 0.025
            np.testing.assert_array_equal(compiled.run({"x0": x[row : row + 1]})["y0"][0], y[row])


@pytest.mark.parametrize("weights", [normal(16, 64), normal(64, 8), np.full((64, 64), np.inf, np.float32)])
def test_what_would_not_gain_stays_in_float32(weights):
    model, _ = single("MatMul", [normal(4, len(weights)), weights], (1,))
    assert kernels_of(bbrt.compile(model, precision="int8")) == kernels_of(bbrt.compile(model))
