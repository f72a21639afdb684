"""GroupQueryAttention: attention that also normalises and rotates its queries and keys, and keeps their cache."""

from __future__ import annotations

from bbrt.compiler.frontend.ops.microsoft.caches import evicted, shifted, slid, storage_for, written
from bbrt.compiler.frontend.ops.microsoft.fused import DOMAIN, SimplifiedLayerNormalization
from bbrt.compiler.frontend.ops.microsoft.rotary import counted_from, token_positions
from bbrt.compiler.frontend.ops.standard.attention import rotate
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT32, INT64
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.attention import SWAP_HEADS, Masks, Scoring, merge_heads, unpack_heads
from bbrt.compiler.primitives.attention_scores import attend, with_default_scale
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.elementwise import cast, minimum
from bbrt.compiler.primitives.indexing import gather
from bbrt.compiler.primitives.sizes import checked_size, size_of
from bbrt.compiler.primitives.views import along, broadcast_to, slice_axis, split, transpose, with_rank
from bbrt.errors import ModelError


def _heads(query: Value, key: Value | None, value: Value | None, heads: int, key_heads: int) -> list[Value]:
    """Queries, keys and values as [batch, tokens, heads, size]. A layer that shares another's cache has no new keys."""
    if key and value:
        q, k, v = unpack_heads(query, heads), unpack_heads(key, key_heads), unpack_heads(value, key_heads)
        fits = dims.either(dims.equal(k.shape[1], q.shape[1]), dims.equal(k.shape[1], 0))
        require(fits, "there are {0} queries, but {1} new keys", q.shape[1], k.shape[1])
        return [q, k, v]
    require(min(heads, key_heads) > 0 and not (key or value), "expected heads, and both key and value or none")
    return split(unpack_heads(query, heads + 2 * key_heads), 2, [heads, key_heads, key_heads])


def _normalized(x: Value, weight: Value | None, epsilon: float) -> Value:
    return SimplifiedLayerNormalization(x, weight, epsilon=epsilon, outputs=1)[0] if weight else x


def _rotated(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    cos, sin = (slice_axis(angles, 1, 0, dims.minimum(angles.shape[1], x.shape[1])) for angles in (cos, sin))
    return rotate(x, cos, sin, interleaved)


def _per_row(counts: Value, batch: Dim, name: str) -> Value:
    same_size(counts.size, batch, f"the length of {name} and the batch size")
    return along(cast(counts, INT64), 0, 1)


@operator(domain=DOMAIN)
def GroupQueryAttention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    seqlens_k: Value | None = None,
    total_sequence_length: Value | None = None,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
) -> list[Value]:
    if seqlens_k is None or total_sequence_length is None:
        raise ModelError("it needs seqlens_k and total_sequence_length")
    require(qk_output in (0, 1, 2), "qk_output must be 0 to 2, not {0}", qk_output)
    require(local_window_size == -1 or local_window_size > 0, "local_window_size must be -1 or positive")
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    q = _normalized(q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    k = _normalized(k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)

    (batch, tokens), total = q.shape[:2], checked_size(size_of(total_sequence_length), "total_sequence_length")
    ends = _per_row(seqlens_k, batch, "seqlens_k") + 1
    is_prompt = 0 if query_seqlens else dims.equal(tokens, total)  # then rows start at 0, padded at their ends
    counts = _per_row(query_seqlens, batch, "query_seqlens") if query_seqlens else tensor_of(tokens)
    starts = (ends - counts) * tensor_of(1 - is_prompt)

    if do_rotary:
        if not (cos_cache and sin_cache):
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        places = token_positions(position_ids, tokens, is_prompt) if position_ids else counted_from(starts, tokens)
        if query_seqlens and not position_ids:
            places = minimum(places, along(ends, 0, 2) - 1)  # the padding may lie past the tables' end
        cos, sin = (gather(cache, places, axis=0) for cache in (cos_cache, sin_cache))
        q, k = (_rotated(x, cos, sin, rotary_interleaved) for x in (q, k))
    q, k, v = (transpose(x, SWAP_HEADS) for x in (q, k, v))

    keys = storage_for(k, k_quant_type, k_scale, kv_cache_bit_width)
    values = storage_for(v, v_quant_type, v_scale, kv_cache_bit_width)
    updates = [(keys.stored(k), past_key), (values.stored(v), past_value)]
    if sliding_window_cache:
        if not (past_key and past_value and local_window_size > 0 and not qk_output):
            raise ModelError("sliding_window_cache needs a past and local_window_size, and has no qk_output")
        require(past_key.rank == 4, "expected a cache of rank 4, found {0}", past_key)
        capacity = past_key.shape[2]
        before, after = (evicted(seen, capacity, local_window_size) for seen in (starts, ends))
        starts, ends, total = starts - before, ends - before, capacity + tokens
        caches = [written(new, past, starts, total) for new, past in updates]
        present = [slid(cache, after - before, ends, capacity) for cache in caches]
        if attention_bias:
            attention_bias = with_rank(attention_bias, 4)
            attention_bias = shifted(broadcast_to(attention_bias, (batch, *attention_bias.shape[1:])), 3, before, total)
    else:
        present = [written(new, past, starts, total) for new, past in updates]
        caches = [slice_axis(cache, 2, 0, total) for cache in present]

    q, scale = with_default_scale(q, scale or None)
    sinks = head_sink or (constant([0], FLOAT32) if smooth_softmax == 1 else None)
    masks = Masks(bias=attention_bias, lengths=ends, positions=starts, sinks=sinks)
    scoring = Scoring(scale, max(softcap, 0.0), left=max(local_window_size - 1, -1), right=0 if causal else -1)
    y, stages = attend(q, keys.restored(caches[0]), values.restored(caches[1]), masks, scoring)
    scores = [cast(stages().masked if qk_output == 1 else stages().weights, query.element)] if qk_output else []
    return [cast(merge_heads(y), query.element), *present, *scores]
