import numpy as np
import pytest
from support import check, kernels_of, normal, single

import bbrt


def microsoft(name, inputs, **options):
    return single(name, inputs, domain="com.microsoft", **options)


def compare(name, inputs, unused=(), **options):
    """With fixed and with open sizes. ONNX Runtime does not write the `unused` outputs."""
    for open_axes in (False, True):
        model, feed = microsoft(name, inputs, open_axes=open_axes, **options)
        for index in reversed(unused):
            model.graph.node[0].output[index] = ""
            del model.graph.output[index]
        compiled = check(model, feed)
    return kernels_of(compiled)


def integers(*rows):
    return np.array(rows, np.int32)


@pytest.mark.parametrize(
    ("name", "count"), [("Gelu", 1), ("BiasGelu", 2), ("FastGelu", 1), ("FastGelu", 2), ("QuickGelu", 1)]
)
def test_gelu_family(name, count):
    assert compare(name, [normal(2, 3, 7), normal(7)][:count]) == ["elementwise.chain"]


def test_skip_normalizations():
    x, skip, vectors = normal(2, 3, 20), normal(1, 3, 20), [normal(20, seed=seed) for seed in range(3)]
    compare("SkipLayerNormalization", [x, skip, *vectors], outputs=4, unused=[1, 2], epsilon=0.1)
    compare("SkipLayerNormalization", [x, skip, vectors[0]])
    compare("SkipSimplifiedLayerNormalization", [x, skip, *vectors[:2]], outputs=4, unused=[1, 2])
    check(*single("SimplifiedLayerNormalization", [x, vectors[0]], outputs=2, epsilon=0.1))


@pytest.mark.parametrize("complete", [False, True])
def test_embed_normalization(complete):
    ids, flags = integers([4, 0, 2], [1, 1, 3]), integers([1, 1, 0], [1, 0, 0])
    inputs = [ids, flags, normal(5, 8), normal(6, 8), normal(2, 8), normal(8), normal(8, seed=1), flags, ids[:1]]
    inputs = [x if complete or index in (0, 2, 3, 5, 6) else None for index, x in enumerate(inputs)]
    compare("EmbedLayerNormalization", inputs, constants=range(2, 7), outputs=3)


def test_fused_products():
    compare("FusedMatMul", [normal(2, 4, 3), normal(5, 4)], transA=1, transB=1, alpha=0.5)
    compare("FusedMatMul", [normal(3, 2, 6, 4), normal(5, 2, 6, 4)], transBatchA=1, transBatchB=1, transB=1)
    inputs = [normal(3, 4), normal(5, 4), normal(5)]
    compare("FusedGemm", inputs, transB=1, alpha=2.0, activation="LeakyRelu", activation_alpha=0.3)
    assert compare("FusedGemm", inputs, constants=[1, 2], transB=1, activation="Relu") == ["dense.product"]


@pytest.mark.parametrize(("name", "parameters"), [("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.1, 0.4]), ("Tanh", None)])
def test_fused_convolution(name, parameters):
    inputs = [normal(1, 3, 5, 5), normal(4, 3, 3, 3) / 3, normal(4), normal(1, 4, 5, 5)]
    compare("FusedConv", inputs, constants=[1, 2], pads=[1] * 4, activation=name, activation_params=parameters)


MASKS = [
    None,
    integers(5, 2),
    integers(5, 4, 0, 2),
    integers([1, 1, 1, 0, 1], [1, 1, 0, 0, 0]),
    (normal(2, 5, 5) > -1).astype(np.int32),
]


@pytest.mark.parametrize("mask", MASKS)
def test_attention(mask):
    inputs = [normal(2, 5, 12), normal(12, 44) / 3, normal(44), mask, None, normal(1, 2, 5, 5)]
    kernels = compare("Attention", inputs, constants=[1, 2], num_heads=2, qkv_hidden_sizes=[16, 16, 12])
    assert kernels[-1] == "attention.softmax"


@pytest.mark.parametrize("tokens", [1, 3])
def test_attention_with_a_past(tokens):
    mask = np.ones((2, 4 + tokens), np.int32)
    mask[1, :2] = 0
    inputs = [normal(2, tokens, 12), normal(12, 36) / 3, normal(36), mask, normal(2, 2, 3, 4, 4)]
    compare("Attention", inputs, outputs=2, num_heads=3, unidirectional=1, scale=0.3, mask_filter_value=-5.0)


@pytest.mark.parametrize("mask", [MASKS[0], MASKS[1], MASKS[3]])
def test_multi_head_attention(mask):
    q, bias = normal(2, 3, 16), normal(48)
    compare("MultiHeadAttention", [q, normal(2, 5, 16), normal(2, 5, 12), bias[:44], mask], num_heads=2)
    compare("MultiHeadAttention", [q, normal(2, 2, 5, 8), normal(2, 2, 5, 8, seed=1), bias, mask], num_heads=2)
    k, v, past = normal(2, 3, 16, seed=1), normal(2, 3, 16, seed=2), normal(2, 2, 2, 2, 8)
    inputs = [q, k, v, bias, mask, normal(2, 1, 3, 5), *past]
    compare("MultiHeadAttention", inputs, outputs=3, num_heads=2, unidirectional=1)


def test_packed_multi_head_attention():
    packed, bias = normal(2, 3, 2, 3, 4), normal(24)
    q, k, v = (packed[:, :, :, index].reshape(2, 3, 8) for index in range(3))
    model, feed = microsoft("MultiHeadAttention", [q, k, v, bias], num_heads=2)
    expected = [check(model, feed)(**feed)]
    for inputs in ([packed, None, None, bias], [q, packed[:, :, :, 1:], None, bias]):
        check(*microsoft("MultiHeadAttention", inputs, num_heads=2), expected=expected)


@pytest.mark.parametrize("positions", [np.array([2]), np.array([[0, 4, 1], [7, 7, 3]])])
def test_rotary_embedding(positions):
    caches = [normal(8, 4), normal(8, 4, seed=1)]
    check(*microsoft("RotaryEmbedding", [normal(2, 3, 16), positions, *caches], interleaved=1))
    compare("RotaryEmbedding", [normal(2, 2, 3, 12), positions, *caches], num_heads=2, rotary_embedding_dim=8)


@pytest.mark.parametrize(("tokens", "past", "lengths"), [(5, 0, [5, 5]), (1, 6, [7, 7]), (3, 4, [7]), (1, 6, [7, 4])])
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"do_rotary": 1, "softcap": 2.0},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3},
        {"smooth_softmax": 1},
    ],
)
def test_group_query_attention(tokens, past, lengths, attributes):
    batch, caches = len(lengths), normal(2, len(lengths), 2, past, 16)
    for row, length in enumerate(lengths):
        caches[:, row, :, length - tokens :] = 0
    parts = [normal(batch, tokens, size, seed=seed) for seed, size in enumerate([64, 32, 32])]
    others = [*caches, integers(*lengths) - 1, np.int32(past + tokens), *normal(2, 9, 8)]
    attributes = attributes | {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    assert "attention.softmax" in compare("GroupQueryAttention", parts + others, **attributes)
    check(*microsoft("GroupQueryAttention", [np.concatenate(parts, 2), None, None, *others], **attributes))


def test_group_query_attention_with_positions_a_bias_and_sinks():
    parts = [normal(2, 1, size, seed=seed) for seed, size in enumerate([64, 32, 32])]
    inputs = [*parts, *normal(2, 2, 2, 4, 16), integers(4, 4), np.int32(5), *normal(2, 9, 8)]
    inputs += [np.array([[7], [2]]), normal(2, 1, 1, 5), normal(4)]
    compare("GroupQueryAttention", inputs, outputs=3, num_heads=4, kv_num_heads=2, do_rotary=1)


def test_what_is_not_implemented_is_refused():
    model, _ = microsoft("Attention", [normal(1, 2, 4), normal(4, 12)], num_heads=2, past_present_share_buffer=1)
    with pytest.raises(bbrt.ModelError, match="past_present_share_buffer"):
        bbrt.compile(model)
