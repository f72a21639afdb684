"""The attention operators of com.microsoft."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bbrt.compiler.frontend.ops.microsoft.fused import DOMAIN
from bbrt.compiler.frontend.ops.standard.attention import RotaryEmbedding, after_past, rotate
from bbrt.compiler.frontend.ops.standard.indexing import TensorScatter
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import BOOL, FLOAT32, INT64
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.attention import (
    SWAP_HEADS,
    Masks,
    Scoring,
    merge_heads,
    split_heads,
    unpack_heads,
)
from bbrt.compiler.primitives.attention_scores import Stages, attend, with_default_scale
from bbrt.compiler.primitives.elementwise import cast, less, less_equal, logical_and, where
from bbrt.compiler.primitives.indexing import arange, gather
from bbrt.compiler.primitives.products import matmul
from bbrt.compiler.primitives.sizes import checked_size, size_of, tensor_of
from bbrt.compiler.primitives.views import along, concatenate, full, reshape, slice_axis, split, stack, transpose
from bbrt.errors import ModelError

MASK_FILTER_VALUE = -10000.0


def _unstack(x: Value, axis: int, count: int) -> list[Value]:
    same_size(x.shape[axis], count, f"axis {axis} of {x} and the number of tensors packed in it")
    return [reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in split(x, axis, [1] * count)]


def _visible_keys(mask: Value, batch: Dim, keys: Dim) -> Value:
    """A mask is flags for each key or each pair; or each row's end, perhaps followed by each row's start."""
    require(1 <= mask.rank <= 3, "expected a mask of rank 1 to 3, found {0}", mask)
    if mask.rank > 1:
        return reshape(less(0, mask), (mask.shape[0], 1, dims.product(mask.shape[1:-1]), mask.shape[-1]))
    count = mask.shape[0]
    has_starts = dims.equal(count, 2 * batch)
    valid = dims.either(dims.equal(count, batch), has_starts)
    require(valid, "a mask of rank 1 needs one or two entries for each of {0} rows, but has {1}", batch, count)
    key, bounds = arange(0, keys, 1), cast(mask, INT64)
    ends, starts = (along(slice_axis(bounds, 0, first, batch), 0, 4) for first in (0, has_starts * batch))
    return logical_and(less(key, ends), less_equal(starts * tensor_of(has_starts), key))


def _masked_attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    past: Dim,
    scale: float,
    mask_filter_value: float,
    unidirectional: int,
) -> tuple[Value, Callable[[], Stages]]:
    if mask:
        padding = where(_visible_keys(mask, q.shape[0], k.shape[2]), constant(0, FLOAT32), mask_filter_value)
        bias = padding + cast(bias, FLOAT32) if bias else padding
    element = q.element
    q, scale = with_default_scale(q, scale or None)
    position = dims.select(dims.equal(q.shape[2], 1), k.shape[2], past)  # a lone query sees every key
    y, stages = attend(q, k, v, Masks(bias=bias), Scoring(scale, right=0 if unidirectional else -1, position=position))
    return cast(merge_heads(y), element), stages


def attend_projected(
    projected: Value,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    mask_filter_value: float = MASK_FILTER_VALUE,
    unidirectional: int = 0,
) -> list[Value]:
    """What follows the input's projection to queries, keys and values, side by side. Gives the output and present."""
    sizes: Sequence[Dim] = qkv_hidden_sizes or [projected.shape[-1] // 3] * 3
    require(len(sizes) == 3 and all(dims.is_at_most(0, size) for size in sizes), "qkv_hidden_sizes needs three sizes")
    same_size(projected.shape[-1], sum(sizes), "the weights' columns and the hidden sizes together")
    q, k, v = (split_heads(part, num_heads) for part in split(projected, -1, sizes))
    if past:
        k, v = after_past(k, v, *_unstack(past, 0, 2))
    length = past.shape[3] if past else 0
    y, _ = _masked_attention(q, k, v, mask_index, attention_bias, length, scale, mask_filter_value, unidirectional)
    return [y, stack([k, v], 0)] if k.shape == v.shape else [y]


@operator(domain=DOMAIN)
def Attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    mask_filter_value: float = MASK_FILTER_VALUE,
    unidirectional: int = 0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value]:
    require(not do_rotary and not past_present_share_buffer, "do_rotary and past_present_share_buffer must be 0")
    projected = matmul(x, weights)
    return attend_projected(
        projected + bias if bias else projected,
        mask_index,
        past,
        attention_bias,
        num_heads=num_heads,
        qkv_hidden_sizes=qkv_hidden_sizes,
        scale=scale,
        mask_filter_value=mask_filter_value,
        unidirectional=unidirectional,
    )


@operator(domain=DOMAIN)
def MultiHeadAttention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = MASK_FILTER_VALUE,
    unidirectional: int = 0,
    outputs: int,
) -> list[Value]:
    cached = key is not None and key.rank == 4  # keys and values of an earlier call, which have had their bias
    if key is None:
        parts = _unstack(query, 3, 3)
    elif value is None:
        parts = [unpack_heads(query, num_heads), *_unstack(key, 3, 2)]
    else:
        others = [transpose(x, SWAP_HEADS) if cached else unpack_heads(x, num_heads) for x in (key, value)]
        parts = [unpack_heads(query, num_heads), *others]
    if bias:
        sizes = [dims.product(part.shape[2:]) for part in parts]
        same_size(bias.size, sum(sizes), "the length of the bias and the hidden sizes together")
        for index, piece in enumerate(split(along(bias, 0, 1), 0, sizes)[: 1 if cached else 3]):
            parts[index] = parts[index] + reshape(piece, parts[index].shape[2:])
    q, k, v = (transpose(part, SWAP_HEADS) for part in parts)
    k, v = after_past(k, v, past_key, past_value)
    past = past_key.shape[2] if past_key else 0
    y, stages = _masked_attention(
        q, k, v, key_padding_mask, attention_bias, past, scale, mask_filter_value, unidirectional
    )
    return [y, k, v, cast(stages().masked, y.element)] if outputs > 3 else [y, k, v]


def _counted_from(first: Value, tokens: Dim) -> Value:
    """[rows, tokens] of positions, given the first of each row."""
    return along(cast(first, INT64), 0, 2) + arange(0, tokens, 1)


def _token_positions(ids: Value, tokens: Dim, only_first: Dim = 0) -> Value:
    """One number stands for the first token's position."""
    counted = _counted_from(slice_axis(along(ids, 0, 1), 0, 0, dims.minimum(ids.size, 1)), tokens)
    if ids.rank < 2:
        same_size(ids.size, 1, "the length of position_ids of rank 1 and one")
        return counted
    return where(tensor_of(dims.either(only_first, dims.equal(ids.size, 1)), BOOL), counted, cast(ids, INT64))


@operator(name="RotaryEmbedding", domain=DOMAIN)
def MicrosoftRotaryEmbedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    require(scale == 1 and not is_packed_batching, "scale must be 1, and is_packed_batching 0")
    if x.rank == 3 and not num_heads:
        num_heads = x.shape[2] // (2 * cos_cache.shape[-1])  # type: ignore[assignment]
    if rotary_embedding_dim:
        pairs = dims.minimum(rotary_embedding_dim // 2, cos_cache.shape[-1], sin_cache.shape[-1])
        cos_cache, sin_cache = (slice_axis(cache, -1, 0, pairs) for cache in (cos_cache, sin_cache))
    positions = _token_positions(position_ids, x.shape[-2])
    return RotaryEmbedding(
        x,
        cos_cache,
        sin_cache,
        positions,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _written_to_cache(new: Value, past: Value | None, starts: Value, total: Dim) -> Value:
    """The past, grown to `total` tokens if it is shorter, with each row's new tokens at its own start."""
    past = past or slice_axis(new, 2, 0, 0)
    batch, heads, length, size = past.shape
    room = full((batch, heads, dims.maximum(total - length, 0), size), 0, past.element)
    return TensorScatter(concatenate(past, room, axis=2), new, starts)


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
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
) -> list[Value]:
    if seqlens_k is None or total_sequence_length is None:
        raise ModelError("it needs seqlens_k and total_sequence_length")
    require(qk_output in (0, 1, 2), "qk_output must be 0 to 2, not {0}", qk_output)
    require(local_window_size == -1 or local_window_size > 0, "local_window_size must be -1 or positive")
    if key and value:
        q, k, v = unpack_heads(query, num_heads), unpack_heads(key, kv_num_heads), unpack_heads(value, kv_num_heads)
    else:
        require(
            min(num_heads, kv_num_heads) > 0 and not (key or value), "expected heads, and both key and value or none"
        )
        q, k, v = split(unpack_heads(query, num_heads + 2 * kv_num_heads), 2, [num_heads, kv_num_heads, kv_num_heads])
    tokens, total = q.shape[1], size_of(total_sequence_length)
    is_prompt = dims.equal(tokens, total)  # then rows start at 0, and short ones are padded at their ends
    lengths = along(cast(seqlens_k, INT64), 0, 1) + 1
    starts = (lengths - tensor_of(tokens)) * tensor_of(1 - is_prompt)
    if do_rotary:
        if not (cos_cache and sin_cache):
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        places = _token_positions(position_ids, tokens, is_prompt) if position_ids else _counted_from(starts, tokens)
        cos, sin = (gather(cache, places, axis=0) for cache in (cos_cache, sin_cache))
        q, k = (rotate(x, cos, sin, rotary_interleaved) for x in (q, k))
    q, k, v = (transpose(x, SWAP_HEADS) for x in (q, k, v))
    present = [_written_to_cache(new, past, starts, total) for new, past in ((k, past_key), (v, past_value))]
    k, v = (slice_axis(cache, 2, 0, checked_size(total, "total_sequence_length")) for cache in present)
    q, scale = with_default_scale(q, scale or None)
    sinks = head_sink or (constant([0], FLOAT32) if smooth_softmax == 1 else None)
    masks = Masks(bias=attention_bias, lengths=lengths, positions=starts, sinks=sinks)
    scoring = Scoring(scale, max(softcap, 0.0), left=max(local_window_size - 1, -1), right=0 if causal else -1)
    y, stages = attend(q, k, v, masks, scoring)
    scores = [cast(stages().masked if qk_output == 1 else stages().weights, query.element)] if qk_output else []
    return [cast(merge_heads(y), query.element), *present, *scores]
