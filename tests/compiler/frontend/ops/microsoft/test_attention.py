import numpy as np
import pytest
from microsoft_support import compare, integers, microsoft, peer_in_place
from support import check, normal, peer, single

import bbrt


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
    compare("FusedGemm", inputs, transB=1, activation="ScaledTanh", activation_alpha=0.3, activation_beta=2.0)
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
    compare("RotaryEmbedding", [normal(2, 3, 16), positions, *caches], interleaved=1)
    compare("RotaryEmbedding", [normal(2, 2, 3, 12), positions, *caches], num_heads=2, rotary_embedding_dim=8)


def test_attributes_of_rotary_embedding_that_change_nothing():
    inputs = [normal(2, 3, 8), np.array([1]), *normal(2, 8, 4)]
    check(*microsoft("RotaryEmbedding", inputs, scale=2.0, is_packed_batching=1))


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize("attributes", [{}, {"interleaved": 1, "scale": 1.5}])
def test_multimodal_rotary_embedding(layout, attributes):
    others = [np.random.default_rng(0).integers(9, size=(3, 2, 5)), *normal(2, 9, 8)]
    attributes = attributes | {"mrope_section": [3, 3, 2], "mrope_layout": layout, "num_heads": 3}
    compare("MRotaryEmbedding", [normal(2, 5, 48), *others], **attributes)
    compare("MRotaryEmbedding", [normal(2, 3, 5, 20), *others], rotary_embedding_dim=16, **attributes)


def test_attributes_of_attention_that_go_unused():
    inputs = [normal(2, 3, 8), normal(8, 24), normal(24), integers(3, 2, 0, 3, 6, 0, 3, 6)]
    compare("Attention", inputs, num_heads=2, rotary_embedding_dim=32, past_present_share_buffer=1, do_rotary=0)


def test_attention_with_a_shared_buffer():
    inputs, buffer = [normal(2, 3, 8), normal(8, 24), normal(24), None], normal(2, 2, 2, 9, 4)
    options = {"outputs": 2, "num_heads": 2, "unidirectional": 1}
    y, present = peer(*microsoft("Attention", [*inputs, buffer[..., :4, :]], **options))
    shared = microsoft("Attention", [*inputs, buffer, None, integers(4)], past_present_share_buffer=1, **options)
    check(*shared, expected=[y, np.concatenate([present, buffer[..., 7:, :]], 3)])


@pytest.mark.parametrize("beams", [False, True])
@pytest.mark.parametrize("name", ["MultiHeadAttention", "DecoderMaskedMultiHeadAttention"])
def test_decoding_into_a_shared_buffer(name, beams):
    """ONNX Runtime sees the past only if it is bound to the present as well."""
    buffers, sources = list(normal(2, 4, 2, 8, 4)), np.random.default_rng(0).integers(2, size=(2, 2, 8), dtype=np.int32)
    for filled, tokens in [(0, 3 if name == "MultiHeadAttention" else 1), (3, 1), (4, 1), (7, 1)]:
        inputs, bias = list(normal(3, 4, tokens, 8, seed=filled)), normal(24)
        indirection = sources if beams and tokens == 1 else None
        if name == "MultiHeadAttention":
            inputs += [bias, None, None, *buffers, np.int32(filled), indirection]
            attributes, names = {"unidirectional": 1}, ["x6", "x7"]
        else:
            inputs += [None, None, *buffers, np.int32(filled), integers(2) if beams else None, indirection, bias]
            attributes, names = {"past_present_share_buffer": 1}, ["x5", "x6"]
        model, feed = microsoft(name, inputs, outputs=3, open_axes=filled > 3, num_heads=2, **attributes)
        expected = peer_in_place(model, feed, names)
        check(model, feed, expected=expected)
        buffers = expected[1:]


def test_a_shared_buffer_that_is_full():
    q, buffer = normal(1, 2, 4), normal(1, 1, 3, 4)
    inputs = [q, q, q, None, None, None, buffer, buffer, integers(2)]
    model, feed = microsoft("MultiHeadAttention", inputs, num_heads=1)
    with pytest.raises(bbrt.Error, match="a cache of 3 tokens cannot hold 4"):
        bbrt.compile(model).run(feed)


def test_a_layout_for_one_cpu_is_refused_with_the_way_out():
    model, _ = single("ReorderInput", [normal(1, 8, 2, 2)], domain="com.microsoft.nchwc")
    with pytest.raises(bbrt.ModelError, match="save at ORT_ENABLE_EXTENDED"):
        bbrt.compile(model)


def test_what_is_not_implemented_is_refused():
    model, _ = microsoft("Attention", [normal(1, 2, 4), normal(4, 12)], num_heads=2, do_rotary=1)
    with pytest.raises(bbrt.ModelError, match="do_rotary"):
        bbrt.compile(model)
