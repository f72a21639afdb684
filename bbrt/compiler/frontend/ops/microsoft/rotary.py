"""The rotary embeddings of com.microsoft."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bbrt.compiler.frontend.ops.microsoft.fused import DOMAIN
from bbrt.compiler.frontend.ops.standard import attention
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import fixed_size, require, require_choice, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import BOOL, INT64
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.elementwise import cast, where, widened
from bbrt.compiler.primitives.indexing import INDEXED, arange, gather, take
from bbrt.compiler.primitives.views import along, move_axis, reshape, slice_axis


def counted_from(first: Value, tokens: Dim) -> Value:
    """[rows, tokens] of positions, given the first of each row."""
    return along(cast(first, INT64), 0, 2) + arange(0, tokens, 1)


def token_positions(ids: Value, tokens: Dim, only_first: Dim = 0) -> Value:
    """One number stands for the first token's position."""
    counted = counted_from(slice_axis(along(ids, 0, 1), 0, 0, dims.minimum(ids.size, 1)), tokens)
    if ids.rank < 2:
        same_size(ids.size, 1, "the length of position_ids of rank 1 and one")
        return counted
    return where(tensor_of(dims.either(only_first, dims.equal(ids.size, 1)), BOOL), counted, cast(ids, INT64))


def _used_part(cache: Value, rotary_embedding_dim: int) -> Value:
    require(cache.rank == 2, "expected a table of [positions, pairs], found {0}", cache)
    require(rotary_embedding_dim >= 0, "rotary_embedding_dim must not be negative")
    if not rotary_embedding_dim:
        return cache
    return slice_axis(cache, 1, 0, dims.minimum(rotary_embedding_dim // 2, cache.shape[1]))


@operator(domain=DOMAIN)
def RotaryEmbedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # ONNX Runtime reads it, and never applies it
    is_packed_batching: int = 0,  # only lets there be more tokens than the tables have positions
) -> Value:
    require(x.rank in (3, 4), "expected an input of rank 3 or 4, found {0}", x)
    cos, sin = (_used_part(cache, rotary_embedding_dim) for cache in (cos_cache, sin_cache))
    if x.rank == 3 and not num_heads:
        num_heads = fixed_size(x.shape[2] // dims.maximum(2 * cos_cache.shape[1], 1), "the number of heads")
    return attention.RotaryEmbedding(
        x,
        cos,
        sin,
        token_positions(position_ids, x.shape[-2]),
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _streams(sections: Sequence[int], interleaved: bool) -> np.ndarray:
    """Whether each pair turns by the position in time (0), in height (1) or in width (2)."""
    if not interleaved:
        return np.repeat(range(3), sections)
    streams = np.zeros(sum(sections), np.int64)
    for stream in (1, 2):
        streams[stream : 3 * sections[stream] : 3] = stream
    return streams


@operator(domain=DOMAIN)
def MRotaryEmbedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    require_choice("mrope_layout", mrope_layout, (0, 1))
    require(len(mrope_section) == 3 and min(mrope_section) >= 0, "mrope_section cannot be {0}", mrope_section)
    require(position_ids.rank == 3, "expected position_ids of shape [3, batch, tokens], found {0}", position_ids)
    same_size(position_ids.shape[0], 3, "the first size of position_ids and 3")
    tables = [_used_part(cache, rotary_embedding_dim) for cache in (cos_cache, sin_cache)]
    for table in tables:
        same_size(table.shape[1], sum(mrope_section), "the pairs in a table and in mrope_section")
    places = gather(move_axis(position_ids, 0, 2), constant(_streams(mrope_section, mrope_layout == 1), INT64), axis=2)
    coordinates = reshape(places, (*places.shape, 1))
    cos, sin = (widened(take(table, coordinates, follows=(INDEXED, 2), shape=places.shape)) for table in tables)
    if scale != 1:
        cos, sin = cos * scale, sin * scale
    return attention.RotaryEmbedding(
        x, cos, sin, interleaved=interleaved, num_heads=num_heads, rotary_embedding_dim=rotary_embedding_dim
    )
