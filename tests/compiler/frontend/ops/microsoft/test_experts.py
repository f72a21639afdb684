import itertools

import numpy as np
import pytest
from microsoft_support import compare, microsoft
from support import check, kernels_of, normal, peer

import bbrt

SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}


def floats(tokens, experts=6, hidden=32, inner=48, pairs=1):
    """The inputs of MoE."""
    first, second = normal(experts, pairs * inner, hidden) / 4, normal(experts, hidden, inner, seed=1) / 4
    biases = normal(experts, pairs * inner), normal(experts, hidden, seed=1)
    return [normal(*tokens, hidden), normal(np.prod(tokens), experts), first, biases[0], second, biases[1]]


def quantised(tokens, bits, block=0, zeros=False, experts=8, hidden=64, inner=96):
    """The inputs of QMoE, for SwiGLU."""
    random = np.random.default_rng(0)
    x, router, _, first_bias, _, second_bias = floats(tokens, experts, hidden, inner, 2)
    inputs, points = [x, router], []
    for rows, depth, bias in [(2 * inner, hidden, first_bias), (hidden, inner, second_bias)]:
        shape = (experts, rows, depth // block) if block else (experts, rows)
        levels = random.integers(256, size=(experts, rows, depth * bits // 8), dtype=np.uint8)
        inputs += [levels, (1 + random.random(shape, np.float32)) / 2 ** (bits + 1), bias]
        points.append(random.integers(256, size=(*shape[:-1], -(-shape[-1] * bits // 8)), dtype=np.uint8))
    return inputs + [None] * 3 + (points if zeros else [None, None])


def with_open_tokens(name, inputs, **attributes):
    model, feed = microsoft(name, inputs, constants=range(2, 13), **attributes)
    for port in model.graph.input:
        for size in port.type.tensor_type.shape.dim[:-1]:
            size.Clear()
    return model, feed


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity"])
def test_activations_and_routing(activation, normalize):
    attributes = {"k": 2, "activation_type": activation, "normalize_routing_weights": normalize}
    model, feed = with_open_tokens("MoE", floats([2, 9]), **attributes)
    check(model, feed, dict(zip(feed, floats([1, 1]))))


def test_weights_that_are_inputs_or_of_odd_sizes():
    inputs = floats([7], hidden=5, inner=3, pairs=2)
    compare("MoE", inputs, k=3, activation_alpha=1.702, activation_beta=1.0, swiglu_limit=0.7, **SWIGLU)
    compare("MoE", [*inputs[:3], None, inputs[4]], constants=[2, 4], k=6, **SWIGLU)


def test_ties_and_the_older_order_of_axes():
    x, router, first, _, second, _ = floats([5])
    check(*microsoft("MoE", [x, router * 0, first.reshape(6, 32, 48), None, second.reshape(6, 48, 32)], k=2))


def test_no_tokens():
    model, feed = with_open_tokens("MoE", floats([3]))
    check(model, {name: array[:0] for name, array in feed.items()}, expected=[np.zeros((0, 32), np.float32)])


@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [
        (8, 0, False),
        (8, 0, True),
        (4, 0, False),
        (4, 0, True),
        (4, 32, False),
        (4, 16, True),
        (2, 0, False),
        (2, 32, True),
    ],
)
def test_quantised_experts(bits, block, zeros):
    attributes = {"k": 2, "expert_weight_bits": bits, "block_size": block or None, **SWIGLU}
    model, feed = with_open_tokens("QMoE", quantised([50], bits, block, zeros), **attributes)
    compiled = check(model, feed, dict(zip(feed, quantised([1], bits))))
    assert kernels_of(compiled).count("block_quantized.product") == 2


def test_blocks_of_8_bits():
    """ONNX Runtime rounds the activations for these, so the exact answer is that of their floats."""
    inputs = quantised([9], 8, 32)
    first, second = ((inputs[at] - np.float32(128)) * np.repeat(inputs[at + 1], 32, 2) for at in (2, 5))
    attributes = {"k": 2, "normalize_routing_weights": 1, **SWIGLU}
    expected = peer(*microsoft("MoE", [*inputs[:2], first, inputs[4], second, inputs[7]], **attributes))
    check(*with_open_tokens("QMoE", inputs, expert_weight_bits=8, block_size=32, **attributes), expected=expected)


@pytest.mark.parametrize("normalize", [0, 1])
def test_separate_weights_for_mixing(normalize):
    inputs = [*quantised([5], 4), None, np.abs(normal(5, 8, seed=2))]
    compare("QMoE", inputs, constants=range(2, 13), k=3, normalize_routing_weights=normalize, **SWIGLU)


def test_only_the_chosen_experts_are_read():
    inputs = floats([4])
    inputs[1][:, :3] = -50
    expected = peer(*microsoft("MoE", inputs, k=2))
    for weights in inputs[2:]:
        weights[:3] = np.nan
    compiled = check(*with_open_tokens("MoE", inputs, k=2), expected=expected)
    assert kernels_of(compiled).count("dense.product") == 2
    # The sums stay where they are, or each expert would copy those of every token.
    body = itertools.dropwhile(lambda name: name != "loop", kernels_of(compiled))
    assert {"move", "movement.copy"}.isdisjoint(itertools.takewhile(lambda name: name != "jump", body))


def test_float_formats_are_refused():
    with pytest.raises(bbrt.ModelError, match="quant_type must be 'int'"):
        bbrt.compile(microsoft("QMoE", quantised([1], 4), quant_type="fp4", **SWIGLU)[0])


@pytest.mark.parametrize(
    "attributes", [{}, {"n_group": 4, "topk_group": 2}, {"n_group": 8, "topk_group": 3, "group_topk": 5}]
)
def test_group_router(attributes):
    compare("MoEGroupRouter", [normal(2, 3, 16), normal(16) / 4], top_k=3, router_sentinel=-9.0, **attributes)


def test_group_router_with_all_its_scores():
    compare("MoEGroupRouter", [normal(3, 256), normal(16), normal(16, 256) / 16], top_k=3, outputs=3, unused=[0])


def test_float16_experts_stay_small():
    inputs = [x.astype(np.float16) for x in floats([5], experts=8, hidden=64)]
    (expected,) = peer(*microsoft("MoE", [x.astype(np.float32) for x in inputs], k=2))
    compiled = check(*with_open_tokens("MoE", inputs, k=2), expected=[expected.astype(np.float16)], tolerance=1e-3)
    assert kernels_of(compiled).count("block_quantized.product") == 2
