"""Recurrent layers, gates and hyper-connections."""

import numpy as np
import pytest
from microsoft_support import compare, microsoft
from support import assert_close, normal, session

import bbrt


def converse(name, inputs, state, **options):
    """A prompt, some steps and a second turn, with each runtime keeping its own state. That is the fourth input."""
    model, feed = microsoft(name, inputs(1, state), outputs=2, **options)
    for port in model.graph.input:
        for size, other in zip(port.type.tensor_type.shape.dim, inputs(2, state)[int(port.name[1:])].shape):
            if size.dim_value != other:
                size.dim_param = "tokens"
    runner, compiled, theirs, ours = session(model), bbrt.compile(model), state, state
    for tokens in (7, 1, 1, 2, 5, 1):
        feeds = [{key: inputs(tokens, each)[int(key[1:])] for key in feed} for each in (theirs, ours)]
        (expected, theirs), (found, ours) = runner.run(None, feeds[0]), compiled.run(feeds[1]).values()
        assert_close(found, expected)
        assert_close(ours, theirs)


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize("heads", [(2, 2, 2), (4, 2, 2), (2, 2, 4), (4, 1, 2), (1, 2, 4), (2, 1, 4)])
def test_linear_attention(heads, rule):
    queries, keys, values = heads

    def inputs(tokens, state):
        q, k, v = (normal(2, tokens, size, seed=seed) for seed, size in enumerate([queries * 8, keys * 8, values * 5]))
        decay = -np.abs(normal(2, tokens, values * 8 if rule == "gated" else values))
        return [q, k / 4, v, state, decay, np.abs(normal(2, tokens, 1 if rule == "delta" else values)) / 2]

    converse(
        "LinearAttention", inputs, normal(2, values, 8, 5), q_num_heads=queries, kv_num_heads=values, update_rule=rule
    )


def test_linear_attention_with_open_sizes_and_no_state():
    compare("LinearAttention", normal(3, 2, 3, 8), outputs=2, q_num_heads=2, kv_num_heads=2, update_rule="linear")


@pytest.mark.parametrize("attributes", [{}, {"activation": "silu"}, {"dilation": 2}, {"channels_last": 1}])
@pytest.mark.parametrize("taps", [1, 4])
def test_causal_convolution(taps, attributes):
    def signal(tokens):
        return normal(2, tokens, 4, 5) if "channels_last" in attributes else normal(2, 20, tokens)

    def inputs(tokens, state):
        return [signal(tokens), normal(20, 1, taps), normal(20), state]

    history = (taps - 1) * attributes.get("dilation", 1)
    converse("CausalConvWithState", inputs, signal(history), constants=[1, 2], **attributes)
    compare("CausalConvWithState", inputs(3, None)[:2], constants=[1], outputs=2, **attributes)


def test_gates():
    x, y = normal(2, 2, 3, 24) * 4
    compare("LinearAttentionGate", [x * 10, *normal(2, 24), y], outputs=2)
    compare("LinearAttentionGate", [x, *normal(2, 24)])
    compare("GatedAdd", [x, y, normal(2, 3, 1)])
    compare("ScaledSiLU", [x], alpha=0.3)
    compare("ScaledSiLU", [x, np.float32(0.7)], alpha=0.3)
    compare("EngramGate", [*normal(2, 2, 3, 4, 24), x, *normal(3, 4, 24)], outputs=2)


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize("size", [8, 24])
def test_gated_normalization(size, activation):
    inputs = [normal(2, 3, 24), normal(size), normal(2, 3, 24, seed=1)]
    compare("GatedRMSNorm", inputs, activation=activation, epsilon=0.1)
    compare("GatedRMSNorm", [x.astype(np.float16) for x in inputs], constants=[1], tolerance=1e-3)


@pytest.mark.parametrize("flat", [False, True])
def test_hyper_connections(flat):
    streams, options = (normal(2, 3, 20), {"num_branches": 4}) if flat else (normal(2, 3, 4, 5), {})
    for scale in (None, normal(5), normal(20), normal(4, 5)):
        compare("BranchwiseRMSNorm", [streams, scale], **options)
    for mix in (normal(2, 3, 4), normal(2, 3, 4, 1), normal(2, 3, 4, 5, seed=1)):
        compare("HyperConnectionPreMix", [streams, mix], reduction_scale=0.25, **options)
        compare("HyperConnectionPostMix", [streams, normal(2, 3, 5), mix], **options)
    compare("HyperConnectionPreMix", [streams, streams + 1], **options)
    compare("HyperConnectionPostMix", [streams, normal(2, 3, 5), mix, normal(2, 3, 4, 4)], **options)
