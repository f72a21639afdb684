"""SparseAttention, as GroupQueryAttention with its blocks spread into a mask."""

from __future__ import annotations

import math

from bbrt.chain_functions import Function
from bbrt.compiler.frontend.ops.microsoft.fused import DOMAIN
from bbrt.compiler.frontend.ops.microsoft.group_query_attention import GroupQueryAttention
from bbrt.compiler.frontend.ops.microsoft.rotary import counted_from
from bbrt.compiler.frontend.ops.standard.indexing import ScatterND
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.elements import FLOAT32, INT64
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.elementwise import apply, cast, less, less_equal, maximum, where
from bbrt.compiler.primitives.indexing import INDEXED, arange, gather, take
from bbrt.compiler.primitives.reductions import reduce_sum
from bbrt.compiler.primitives.sizes import checked_size, size_of
from bbrt.compiler.primitives.views import along, broadcast_to, full, reshape, slice_axis, stack


def _block_biases(row_starts: Value, columns: Value) -> Value:
    """[layout, row, column] of 0 or -inf, from compressed sparse rows. An extra row takes the padding of `columns`."""
    require(row_starts.rank == columns.rank == 2, "expected indices of rank 2, found {0} and {1}", row_starts, columns)
    layouts = same_size(row_starts.shape[0], columns.shape[0], "the counts of layouts")
    blocks = checked_size(row_starts.shape[1] - 1, "the number of blocks")
    ends = reshape(cast(slice_axis(row_starts, 1, 1, blocks), INT64), (layouts, 1, blocks))
    passed = cast(less_equal(ends, along(arange(0, columns.shape[1]), 1, 3)), INT64)
    rows = reshape(reduce_sum(passed, [2]), columns.shape)
    columns = where(less(rows, tensor_of(blocks)), cast(columns, INT64), 0)
    places = stack([broadcast_to(along(arange(0, layouts), 0, 2), rows.shape), rows, columns], 2)
    return ScatterND(full((layouts, blocks + 1, blocks), -math.inf, FLOAT32), places, full(rows.shape, 0, FLOAT32))


@operator(domain=DOMAIN)
def SparseAttention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value,
    past_value: Value,
    block_row_indices: Value,
    block_col_indices: Value,
    total_sequence_length: Value,
    key_total_sequence_lengths: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    scale: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> list[Value]:
    require(query.rank == 3, "expected [batch, tokens, hidden size], found {0}", query)
    require(min(num_heads, sparse_block_size) > 0, "num_heads and sparse_block_size must be positive")
    biases, tokens = _block_biases(block_row_indices, block_col_indices), query.shape[1]
    total = checked_size(size_of(total_sequence_length), "total_sequence_length")
    longest = biases.shape[2] * sparse_block_size
    require(dims.at_most(total, longest), "the blocks cover {0} tokens, but there are {1}", longest, total)
    rows = counted_from(maximum(cast(key_total_sequence_lengths, INT64) - tensor_of(tokens), 0), tokens)
    shape = (rows.shape[0], num_heads, tokens, 1)
    layouts = along(apply(Function.FLOORED_REMAINDER, arange(0, num_heads), tensor_of(biases.shape[0])), 1, 4)
    rows = reshape(rows / sparse_block_size, (shape[0], 1, tokens, 1))
    places = stack([broadcast_to(each, shape) for each in (layouts, rows)], 4)
    by_block = take(biases, places, follows=(INDEXED, INDEXED, 3), shape=(*shape[:3], biases.shape[2]))
    return GroupQueryAttention(
        query,
        key,
        value,
        past_key,
        past_value,
        key_total_sequence_lengths - 1,
        total_sequence_length,
        cos_cache,
        sin_cache,
        attention_bias=gather(by_block, arange(0, total) / sparse_block_size, axis=3),
        num_heads=num_heads,
        kv_num_heads=kv_num_heads,
        scale=scale,
        do_rotary=do_rotary,
        rotary_interleaved=rotary_interleaved,
    )
