"""The layers of hybrid language models, which keep a state of fixed size in place of a cache."""

from __future__ import annotations

import math

from bbrt.compiler.frontend.ops.microsoft.fused import DOMAIN
from bbrt.compiler.frontend.ops.standard import attention
from bbrt.compiler.frontend.ops.standard.activations import Softplus, Swish
from bbrt.compiler.frontend.ops.standard.convolution import Conv
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import fixed_size, require, require_choice, same_shape
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.ir.guards import decide
from bbrt.compiler.primitives import views
from bbrt.compiler.primitives.attention import divided, merge_heads, split_heads
from bbrt.compiler.primitives.attention_scores import repeat_heads
from bbrt.compiler.primitives.elementwise import cast, sigmoid
from bbrt.compiler.primitives.views import concatenate, full, reshape, slice_axis
from bbrt.errors import ModelError

UPDATE_RULES = ("linear", "gated", "delta", "gated_delta")


def _with_heads(x: Value, own: int, heads: int) -> Value:
    """Repeats each of the `own` heads of [batch, tokens, own * size], so that there are `heads`."""
    require(own > 0 and heads % own == 0, "{0} heads cannot be shared among {1}", own, heads)
    return x if own == heads else merge_heads(repeat_heads(split_heads(x, own), heads))


@operator(domain=DOMAIN)
def LinearAttention(
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> list[Value]:
    """`kv_num_heads` counts the values' heads. The keys may have fewer, and the queries fewer or more."""
    require(state_window == 0, "state_window must be 0, as in ONNX Runtime on a CPU")
    require_choice("update_rule", update_rule, UPDATE_RULES)
    require(query.rank == key.rank == 3, "expected [batch, tokens, hidden size], found {0} and {1}", query, key)
    depth = dims.maximum(divided(query.shape[2], q_num_heads, "a hidden size"), 1)
    key_heads = decide(key.shape[2] // depth, "the number of key heads", guess=min(q_num_heads, kv_num_heads))
    if q_num_heads < kv_num_heads:
        shared = math.lcm(q_num_heads, key_heads)
        query, key = _with_heads(query, q_num_heads, shared), _with_heads(key, key_heads, shared)
        heads = {"q_num_heads": shared, "kv_num_heads": shared, "v_num_heads": kv_num_heads}
    else:
        key = _with_heads(key, key_heads, kv_num_heads)
        heads = {"q_num_heads": q_num_heads, "kv_num_heads": kv_num_heads}
    decay, beta = decay if "gated" in update_rule else None, beta if "delta" in update_rule else None
    return attention.LinearAttention(
        query, key, value, past_state, decay, beta, update_rule=update_rule, scale=scale, outputs=2, **heads
    )[:2]


@operator(domain=DOMAIN)
def LinearAttentionGate(a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None) -> list[Value]:
    for vector in (dt_bias, decay_scale):
        same_shape(vector.shape, a.shape[-1:], "the shapes of a per-head input and of the heads")
    decay = cast(Softplus(cast(a, FLOAT32) + dt_bias) * decay_scale, a.element)
    return [decay, sigmoid(b)] if b else [decay]


@operator(domain=DOMAIN)
def CausalConvWithState(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    channels_last: int = 0,
    ndim: int = 1,
    state_window: int = 0,
    state_update_capacity: int = 0,
    state_channels_last: int = -1,
    state_length: int = 0,
    input_channel_offset: int = 0,
    input_channels: int = 0,
) -> list[Value]:
    extended = (state_window, state_update_capacity, state_length, input_channel_offset, input_channels)
    if ndim != 1 or state_channels_last != -1 or any(extended):
        raise ModelError("of its attributes, only activation, dilation and channels_last are for a CPU")
    require_choice("activation", activation, ("none", "silu", "swish"))
    require(x.rank == 3 or (channels_last and x.rank > 3), "expected an input of rank 3, found {0}", x)
    require(weight.rank == 3 and dilation > 0, "expected weights of rank 3, and a positive dilation")
    time, history = 1 if channels_last else 2, (weight.shape[2] - 1) * dilation
    past = past_state or full(views.replaced(x.shape, time, history), 0, x.element)
    same_shape(past.shape, views.replaced(x.shape, time, history), "the shape of past_state and that of the state")
    whole = concatenate(past, x, axis=time)
    signal = whole
    if channels_last:
        signal = views.channels_first(reshape(whole, (*whole.shape[:2], dims.product(whole.shape[2:]))))
    y = Conv(signal, weight, bias, dilations=[dilation], group=fixed_size(weight.shape[0], "the number of channels"))
    y = y if activation == "none" else Swish(y, alpha=1.0)
    y = reshape(views.channels_last(y) if channels_last else y, x.shape)
    return [y, slice_axis(whole, time, x.shape[time], history)]
