import numpy as np
import pytest
from support import check, copies_of, kernels_of, normal, parse, single, with_constants

import bbrt


def standardized(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("constants", [(), (1, 2)])
def test_layer_normalization_is_one_kernel(axis, constants):
    x = normal(2, 3, 20)
    inputs = [x, normal(*x.shape[axis:], seed=1), normal(*x.shape[axis:], seed=2)]
    assert kernels_of(check(*single("LayerNormalization", inputs, constants, axis=axis))) == ["normalize.layer"]
    check(*single("LayerNormalization", inputs, constants, outputs=3, open_axes=True, axis=axis))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (np.float64, 1e-12)])
def test_layer_normalization_broadcasts_its_scale_and_bias(dtype, tolerance):
    x, scale, bias = normal(2, 3, 8, dtype=dtype), normal(3, 1, dtype=dtype), normal(2, 1, 8, dtype=dtype)
    expected = (standardized(x.astype(float), -1, 0.5) * scale + bias).astype(dtype)
    check(*single("LayerNormalization", [x, scale, bias], epsilon=0.5), expected=[expected], tolerance=tolerance)


def test_rms_normalization_gives_the_scale_s_type():
    x, scale = normal(3, 8, dtype=np.float16), normal(8)
    expected = x / np.sqrt((x.astype(np.float32) ** 2).mean(-1, keepdims=True) + 1e-5) * scale
    check(*single("RMSNormalization", [x, scale], opset=23), expected=[expected])


@pytest.mark.parametrize(
    "call", ["InstanceNormalization", "GroupNormalization<num_groups = 4>", "GroupNormalization<num_groups = 1>"]
)
def test_channel_normalization_needs_no_copy_in_either_layout(call):
    weights = {"scale": normal(12, seed=1), "bias": normal(12, seed=2)}
    planar = parse(f"(float[n, 12, h, w] x) => (y) {{ y = {call}(x, scale, bias) }}")
    assert kernels_of(check(with_constants(planar, **weights), {"x": normal(2, 12, 5, 7)})) == ["normalize.layer"]
    interleaved = parse(f"""(float[n, h, w, 12] x) => (y) {{
        t = Transpose<perm = [0, 3, 1, 2]>(x) z = {call}(t, scale, bias) y = Transpose<perm = [0, 2, 3, 1]>(z) }}""")
    statistics = ["float32[n, 1, 1, 4, 3]"] * 2 if "= 4" in call else []  # each group's, spread over its channels
    assert copies_of(check(with_constants(interleaved, **weights), {"x": normal(2, 5, 7, 12)})) == statistics


def test_group_normalization_once_scaled_whole_groups():
    x, scale, bias = normal(2, 6, 5), normal(3, seed=1), normal(3, seed=2)
    expected = (standardized(x.reshape(2, 3, 10), 2) * scale[:, None] + bias[:, None]).reshape(x.shape)
    check(*single("GroupNormalization", [x, scale, bias], opset=18, num_groups=3), expected=[expected])


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("MeanVarianceNormalization", {}),
        ("MeanVarianceNormalization", {"axes": [1, 3]}),
        ("LpNormalization", {"p": 1, "axis": 1}),
        ("LpNormalization", {}),
        ("LRN", {"size": 5, "alpha": 0.5}),
    ],
)
def test_the_others(name, attributes):
    check(*single(name, [normal(2, 7, 4, 5)], open_axes=True, **attributes))


def test_lrn_of_even_size_and_lp_normalization_of_zeros():
    x = np.float32([1, 2, 2]).reshape(1, 3, 1)
    check(*single("LRN", [x], size=2, alpha=2.0, beta=1.0, bias=0.0), expected=[x / np.float32([[5], [8], [4]])])
    check(*single("LpNormalization", [np.float32([[0, 0], [3, 4]])]), expected=[np.float32([[0, 0], [0.6, 0.8]])])


def batch_inputs(x, *shape):
    return [x, *(normal(*shape, seed=seed) for seed in (1, 2, 3)), abs(normal(*shape, seed=4))]


def test_batch_normalization():
    compiled = check(*single("BatchNormalization", batch_inputs(normal(2, 3, 4, 5), 3), constants=[1, 2, 3, 4]))
    assert kernels_of(compiled) == ["elementwise.chain"]
    check(*single("BatchNormalization", batch_inputs(normal(2, 3, 4), 3, 4), opset=7, spatial=0))
    check(*single("BatchNormalization", batch_inputs(normal(5), 1), open_axes=True))
    check(*single("BatchNormalization", batch_inputs(normal(4, 3, 5), 3), outputs=3, training_mode=1, open_axes=True))


@pytest.mark.parametrize(
    ("name", "shapes", "attributes", "message"),
    [
        ("LayerNormalization", [(2, 1), (3,)], {}, "3 does not broadcast to 1"),
        ("InstanceNormalization", [(2, 3, 4), (1,), (3,)], {}, "per-channel input"),
        ("GroupNormalization", [(2, 3, 4), (3,), (3,)], {"num_groups": 2}, "do not divide into 2 groups"),
        ("LpNormalization", [(2, 3)], {"p": 3}, "p must be 1 or 2"),
    ],
)
def test_bad_nodes_are_named(name, shapes, attributes, message):
    with pytest.raises(bbrt.ModelError, match=message):
        bbrt.compile(single(name, [normal(*shape) for shape in shapes], **attributes)[0])
