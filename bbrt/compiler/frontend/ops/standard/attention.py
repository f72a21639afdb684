"""Attention, its flexible and linear relatives, and rotary embeddings."""

from __future__ import annotations

import math
from collections.abc import Callable

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, require_broadcast, same_shape, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import BOOL, FLOAT32, FLOATS, computed
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.attention import (
    SWAP_HEADS,
    Masks,
    Scoring,
    check_operands,
    merge_heads,
    pack_heads,
    split_heads,
    unpack_heads,
)
from bbrt.compiler.primitives.attention_scores import attend, repeat_heads, scaled_scores, with_default_scale
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.elementwise import cast, exp, widened
from bbrt.compiler.primitives.indexing import gather
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.products import matmul
from bbrt.compiler.primitives.reductions import softmax
from bbrt.compiler.primitives.views import (
    broadcast_to,
    concatenate,
    full,
    reshape,
    slice_axis,
    stack,
    transpose,
    with_rank,
)

Modifier = Callable[[Value], list[Value]]


def after_past(k: Value, v: Value, past_key: Value | None, past_value: Value | None) -> tuple[Value, Value]:
    require((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    if past_key is None or past_value is None:
        return k, v
    return concatenate(past_key, k, axis=2), concatenate(past_value, v, axis=2)


def _padded_mask(mask: Value, keys: dims.Dim, element: int) -> Masks:
    """A mask that is shorter than the keys hides the rest of them."""
    mask = with_rank(mask if mask.element == BOOL else cast(mask, computed(element)), 1)
    missing = keys - mask.shape[-1]
    require(dims.at_most(0, missing), "the mask covers {0} keys, but there are only {1}", mask.shape[-1], keys)
    padding = full((*mask.shape[:-1], dims.maximum(missing, 0)), 0 if mask.element == BOOL else -math.inf, mask.element)
    mask = reshape(concatenate(mask, padding, axis=mask.rank - 1), (*mask.shape[:-1], keys))
    return Masks(select=mask) if mask.element == BOOL else Masks(bias=mask)


@operator
def Attention(
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    outputs: int,
) -> list[Value]:
    require(0 <= qk_matmul_output_mode <= 3, "qk_matmul_output_mode must be 0 to 3, not {0}", qk_matmul_output_mode)
    require(min(left_window_size, right_window_size) >= -1, "a window's size must be -1 or more")
    require(softmax_precision in (None, *FLOATS), "softmax_precision must be a float type, not {0}", softmax_precision)
    require(not (past_key and nonpad_kv_seqlen), "nonpad_kv_seqlen cannot be given with a past")
    element, packed = q.element, q.rank == 3
    if packed:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    require(q.rank == k.rank == v.rank == 4, "expected inputs all of rank 3 or all of rank 4, found {0}", [q, k, v])
    for x, heads in ((q, q_num_heads), (k, kv_num_heads)):
        same_size(x.shape[1], heads or x.shape[1], "an input's heads and the attribute that counts them")
    k, v = after_past(k, v, past_key, past_value)
    masks = _padded_mask(attn_mask, k.shape[2], element) if attn_mask else Masks()
    if nonpad_kv_seqlen:
        masks = masks._replace(lengths=nonpad_kv_seqlen, positions=nonpad_kv_seqlen - tensor_of(q.shape[2]))
    q, scale = with_default_scale(q, scale)
    scoring = Scoring(
        scale,
        max(softcap, 0.0),
        left=left_window_size,
        right=0 if is_causal else right_window_size,
        position=past_key.shape[2] if past_key else 0,
    )
    y, stages = attend(q, k, v, masks, scoring, None if softmax_precision == element else softmax_precision)
    scores = [cast(stages()[qk_matmul_output_mode], element)] if outputs > 3 else []
    return [cast(merge_heads(y) if packed else y, element), k, v, *scores]


def _modified(x: Value, modifier: Modifier | None) -> Value:
    results = modifier(x) if modifier else [x]
    fits = len(results) == 1 and results[0].element == x.element
    require(fits, "a modifier must turn {0} into one value of that type, but gives {1}", x, results)
    same_shape(x.shape, results[0].shape, "the shapes before and after a modifier")
    return results[0]


@operator(domain="ai.onnx.preview")
def FlexAttention(
    q: Value,
    k: Value,
    v: Value,
    *,
    scale: float | None = None,
    score_mod: Modifier | None = None,
    prob_mod: Modifier | None = None,
    softmax_precision: int | None = None,
) -> Value:
    """Spelled out, so that the modifiers see whole matrices. Where they only mask or cap, a pattern tiles it again."""
    check_operands(q, k, v, Masks())
    q, scale = with_default_scale(q, scale)
    scores = scaled_scores(q, k, scale)
    scores = _modified(cast(scores, softmax_precision or scores.element), score_mod)
    weights = widened(_modified(softmax(scores, axis=3), prob_mod))
    return cast(matmul(weights, repeat_heads(cast(v, weights.element), q.shape[1])), v.element)


def _decay_factors(decay: Value, shape: tuple[dims.Dim, ...]) -> Value:
    decay = unpack_heads(decay, shape[2])  # type: ignore[arg-type]
    same_shape(decay.shape[:2], shape[:2], "the batch and tokens of decay and query")
    return broadcast_to(exp(cast(decay, FLOAT32)), shape)


@operator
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
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,  # a hint, which the specification says never changes the result
    outputs: int,
) -> list[Value]:
    rule = {(False, False): "linear", (True, False): "gated", (False, True): "delta", (True, True): "gated_delta"}
    given = rule[decay is not None, beta is not None]
    require(update_rule == given, "update_rule is {0}, but decay and beta are given as for {1}", update_rule, given)
    heads, output_heads = v_num_heads or kv_num_heads, v_num_heads or q_num_heads
    q, k, v = unpack_heads(query, q_num_heads), unpack_heads(key, kv_num_heads), unpack_heads(value, heads)
    grouped = output_heads % kv_num_heads == 0 and (not v_num_heads or q_num_heads == kv_num_heads)
    require(grouped, "{0} query, {1} key and {2} value heads do not form groups", q_num_heads, kv_num_heads, heads)
    for other in (k, v):
        batch, tokens = same_shape(q.shape[:2], other.shape[:2], "the batch and tokens of query, key and value")
    depth, width = same_size(q.shape[3], k.shape[3], "the head sizes of query and key"), v.shape[3]
    if past_state:
        same_shape(past_state.shape, (batch, heads, depth, width), "the shape of past_state and that of the state")
    q, factor = with_default_scale(q, scale or None)
    decay = decay and _decay_factors(decay, (batch, tokens, heads, depth))
    beta = beta and broadcast_to(cast(beta, FLOAT32), (batch, tokens, heads))
    operands = dict(queries=q, keys=k, values=v, state=past_state, decay=decay, rates=beta)
    inputs = {name: cast(x, FLOAT32) if x else constant(0, FLOAT32) for name, x in operands.items()}
    results = {
        "y": Type(FLOAT32, (batch, tokens, output_heads, width)),
        "state": Type(FLOAT32, (batch, heads, depth, width)),
        "states": Type(FLOAT32, (batch, tokens if outputs > 2 else 0, heads, depth, width)),
    }
    y, *states = kernel("linear_attention.sequence", results, **inputs, scale=factor)
    return [cast(pack_heads(y), query.element), *(cast(state, (past_state or query).element) for state in states)]


def rotate(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Rotates the start of each head of [batch, tokens, heads, size], by angles given as [batch, tokens, pairs]."""
    require(cos.rank == 3, "expected angles of shape [batch, tokens, pairs], found {0}", cos)
    *leading, pairs = same_shape(cos.shape, sin.shape, "the shapes of the cosines and sines")
    for size, target in zip(leading, x.shape):
        require_broadcast(size, target)
    rest = x.shape[3] - 2 * pairs
    require(dims.at_most(0, rest), "{0} pairs do not fit in a head of size {1}", pairs, x.shape[3])
    element, x = x.element, widened(x)
    cos, sin = (
        broadcast_to(reshape(widened(each), (*leading, 1, pairs)), (*x.shape[:3], pairs)) for each in (cos, sin)
    )
    starts, step = ((0, 1), 2) if interleaved else ((0, pairs), 1)
    real, imaginary = (slice_axis(x, 3, start, pairs, step) for start in starts)
    parts = [cos * real - sin * imaginary, sin * real + cos * imaginary]
    if interleaved:
        parts = [reshape(stack(parts, 4), (*x.shape[:3], 2 * pairs))]
    whole = concatenate(*parts, slice_axis(x, 3, 2 * pairs, dims.maximum(rest, 0)), axis=3)
    return cast(reshape(whole, x.shape), element)


@operator
def RotaryEmbedding(
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = transpose(x, SWAP_HEADS) if x.rank == 4 else unpack_heads(x, num_heads)
    require(cos_cache.rank > 0, "expected a table of cosines, found {0}", cos_cache)
    same_size(2 * cos_cache.shape[-1], rotary_embedding_dim or heads.shape[3], "twice the angles and the rotated size")
    if position_ids:
        cos_cache, sin_cache = (gather(cache, position_ids, axis=0) for cache in (cos_cache, sin_cache))
    y = rotate(heads, cos_cache, sin_cache, interleaved)
    return transpose(y, SWAP_HEADS) if x.rank == 4 else pack_heads(y)
