"""The multi-head attention operators of com.microsoft."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bbrt.compiler.frontend.ops.microsoft.fused import DOMAIN
from bbrt.compiler.frontend.ops.standard.attention import after_past
from bbrt.compiler.frontend.ops.standard.indexing import TensorScatter
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT32, INT64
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
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.elementwise import cast, less, less_equal, logical_and, where
from bbrt.compiler.primitives.indexing import INDEXED, arange, take
from bbrt.compiler.primitives.products import matmul
from bbrt.compiler.primitives.sizes import checked_size, size_of
from bbrt.compiler.primitives.views import (
    along,
    broadcast_to,
    concatenate,
    reshape,
    slice_axis,
    split,
    stack,
    transpose,
)
from bbrt.errors import ModelError

MASK_FILTER_VALUE = -10000.0


def _unstack(x: Value, axis: int, count: int) -> list[Value]:
    require(axis < x.rank, "expected {0} tensors packed along axis {1}, found {2}", count, axis, x)
    same_size(x.shape[axis], count, f"axis {axis} of {x} and the number of tensors packed in it")
    return [reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in split(x, axis, [1] * count)]


def _visible_keys(mask: Value, batch: Dim, keys: Dim) -> Value:
    """A mask is flags for each key or each pair; or each row's end, perhaps followed by each row's start.

    The ends may instead be followed by two lists of offsets, which only a GPU needs.
    """
    require(1 <= mask.rank <= 3, "expected a mask of rank 1 to 3, found {0}", mask)
    if mask.rank > 1:
        return reshape(less(0, mask), (mask.shape[0], 1, dims.product(mask.shape[1:-1]), mask.shape[-1]))
    count = mask.shape[0]
    has_starts = dims.equal(count, 2 * batch)
    valid = dims.either(dims.either(dims.equal(count, batch), has_starts), dims.equal(count, 3 * batch + 2))
    require(valid, "a mask of rank 1 needs one or two entries for each of {0} rows, but has {1}", batch, count)
    key, bounds = arange(0, keys, 1), cast(mask, INT64)
    ends, starts = (along(slice_axis(bounds, 0, first, batch), 0, 4) for first in (0, has_starts * batch))
    return logical_and(less(key, ends), less_equal(starts * tensor_of(has_starts), key))


class Cache(NamedTuple):
    """The keys and values to give back, and the part of them to attend to, of which `past` tokens are not new."""

    present: Sequence[Value]
    visible: Sequence[Value]
    past: Dim


def _cache(k: Value, v: Value, past_key: Value | None, past_value: Value | None, filled: Value | None) -> Cache:
    """With `filled`, the past is a buffer that holds so many tokens, and keeps its size."""
    if not (filled and past_key and past_value):
        whole = after_past(k, v, past_key, past_value)
        return Cache(whole, whole, past_key.shape[2] if past_key else 0)
    past = checked_size(size_of(filled), "past_sequence_length")
    starts, total = broadcast_to(tensor_of(past), k.shape[:1]), past + k.shape[2]
    present = [TensorScatter(buffer, new, starts) for buffer, new in ((past_key, k), (past_value, v))]
    room = dims.minimum(*(buffer.shape[2] for buffer in present))
    require(dims.at_most(total, room), "a cache of {0} tokens cannot hold {1}", room, total)
    return Cache(present, [slice_axis(buffer, 2, 0, total) for buffer in present], past)


def _through_beams(cache: Cache, beams: Value) -> Cache:
    """`beams` is [search, beam, token]: which beam of that search holds each past token."""
    require(beams.rank == 3, "expected cache_indirection of rank 3, found {0}", beams)
    (searches, width, longest), (batch, _, total, _) = beams.shape, cache.visible[0].shape
    same_size(searches * width, batch, "the counts of beams and of rows")
    require(dims.at_most(cache.past, longest), "cache_indirection covers {0} of {1} tokens", longest, cache.past)
    older = cast(slice_axis(beams, 2, 0, cache.past), INT64) + along(arange(0, searches) * tensor_of(width), 0, 3)
    newer = broadcast_to(along(arange(0, batch), 0, 2), (batch, total - cache.past))
    rows = reshape(concatenate(reshape(older, (batch, cache.past)), newer, axis=1), (batch, 1, total, 1, 1))
    return cache._replace(visible=[take(x, rows, follows=(INDEXED, 1, 2, 3), shape=x.shape) for x in cache.visible])


def _masked_attention(
    q: Value,
    cache: Cache,
    mask: Value | None,
    bias: Value | None,
    scale: float,
    mask_filter_value: float,
    unidirectional: int,
) -> tuple[Value, Callable[[], Stages]]:
    k, v = cache.visible
    if mask:
        padding = where(_visible_keys(mask, q.shape[0], k.shape[2]), constant(0, FLOAT32), mask_filter_value)
        bias = padding + cast(bias, FLOAT32) if bias else padding
    element = q.element
    q, scale = with_default_scale(q, scale or None)
    position = dims.select(dims.equal(q.shape[2], 1), k.shape[2], cache.past)  # a lone query sees every key
    y, stages = attend(q, k, v, Masks(bias=bias), Scoring(scale, right=0 if unidirectional else -1, position=position))
    return cast(merge_heads(y), element), stages


def attend_projected(
    projected: Value,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    mask_filter_value: float = MASK_FILTER_VALUE,
    unidirectional: int = 0,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
) -> list[Value]:
    """What follows the input's projection to queries, keys and values, side by side. Gives the output and present."""
    require(not do_rotary, "do_rotary must be 0, as in ONNX Runtime on a CPU")
    if past and past_present_share_buffer and not past_sequence_length:
        raise ModelError("past_present_share_buffer needs past_sequence_length")
    require(projected.rank == 3, "expected the input's projection to have rank 3, found {0}", projected)
    sizes: Sequence[Dim] = qkv_hidden_sizes or [projected.shape[-1] // 3] * 3
    require(len(sizes) == 3 and all(dims.is_at_most(0, size) for size in sizes), "qkv_hidden_sizes needs three sizes")
    same_size(projected.shape[-1], sum(sizes), "the weights' columns and the hidden sizes together")
    q, k, v = (split_heads(part, num_heads) for part in split(projected, -1, sizes))
    past_key, past_value = _unstack(past, 0, 2) if past else (None, None)
    cache = _cache(k, v, past_key, past_value, past_sequence_length if past_present_share_buffer else None)
    y, _ = _masked_attention(q, cache, mask_index, attention_bias, scale, mask_filter_value, unidirectional)
    return [y, stack(cache.present, 0)] if k.shape == v.shape else [y]


@operator(domain=DOMAIN)
def Attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> list[Value]:
    projected = matmul(x, weights) + bias if bias else matmul(x, weights)
    return attend_projected(
        projected, mask_index, past, attention_bias, past_sequence_length, num_heads=num_heads, **attributes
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
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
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
    cache = _cache(k, v, past_key, past_value, past_sequence_length)
    if cache_indirection and past_key:
        cache = _through_beams(cache, cache_indirection)
    y, stages = _masked_attention(q, cache, key_padding_mask, attention_bias, scale, mask_filter_value, unidirectional)
    return [y, *cache.present, cast(stages().masked, y.element)] if outputs > 3 else [y, *cache.present]


@operator(domain=DOMAIN)
def DecoderMaskedMultiHeadAttention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    mask_index: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    beam_width: Value | None = None,  # cache_indirection has it as a size
    cache_indirection: Value | None = None,
    bias: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = MASK_FILTER_VALUE,
    past_present_share_buffer: int = 0,
    output_qk: int = 0,
    outputs: int,
) -> list[Value]:
    """MultiHeadAttention for one token, with its inputs in another order."""
    if key is None:
        query, key, value = _unstack(unpack_heads(query, 3), 2, 3)
    return MultiHeadAttention(
        query,
        key,
        value,
        bias,
        mask_index,
        attention_bias,
        past_key,
        past_value,
        past_sequence_length if past_present_share_buffer else None,
        cache_indirection,
        num_heads=num_heads,
        scale=scale,
        mask_filter_value=mask_filter_value,
        outputs=outputs,
    )
