"""Hashes of features, and of the n-grams that end at each token."""

from __future__ import annotations

from bbrt.chain_functions import Function
from bbrt.compiler.frontend.ops.microsoft.fused import DOMAIN
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import fixed_size, require, same_shape
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import BOOL, INT32, STRING, UINT32
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import apply, cast, equal, logical_or, logical_xor, maximum, not_equal, where
from bbrt.compiler.primitives.indexing import arange, gather
from bbrt.compiler.primitives.kernels import host, kernel
from bbrt.compiler.primitives.views import along, broadcast_to, concatenate, full, reshape, slice_axis


@operator(domain=DOMAIN)
def MurmurHash3(x: Value, *, seed: int = 0, positive: int = 1) -> Value:
    element, seed = UINT32 if positive == 1 else INT32, seed % 2**32
    if x.element == STRING:
        return cast(host("hashing.murmur", [x], Type(UINT32, x.shape), seed=seed), element)
    return kernel("murmur.hash", Type(element, x.shape), x=x, seed=seed)


@operator(domain=DOMAIN)
def NGramHashMapping(
    ids: Value,
    multipliers: Value,
    vocab_sizes: Value,
    past_ids: Value | None = None,
    head_offsets: Value | None = None,
    eos_token_id: Value | None = None,
    segment_ids: Value | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int = 0,
) -> list[Value]:
    require(ids.rank == 2 and multipliers.rank == 1, "expected rows of ids, and a vector of multipliers")
    count = fixed_size(multipliers.size, "the number of multipliers")
    require(2 <= max_ngram_size <= count, "max_ngram_size must be 2 to {0}, not {1}", count, max_ngram_size)
    (batch, tokens), history, heads = ids.shape, max_ngram_size - 1, n_head_per_ngram
    for vector in filter(None, (vocab_sizes, head_offsets)):
        same_shape(vector.shape, [history * heads], "the shapes of a per-head input and of the heads")
    blank = broadcast_to(along(eos_token_id, 0, 2), (1, 1)) if eos_token_id else constant(pad_id, ids.element)
    past_ids = past_ids or broadcast_to(blank, (batch, history))
    same_shape(past_ids.shape, (batch, history), "the shape of past_ids and that of the history")
    whole = concatenate(past_ids, ids, axis=1)
    starts = full(whole.shape, False, BOOL)  # of segments
    if segment_ids:
        same_shape(segment_ids.shape, ids.shape, "the shapes of segment_ids and of the ids")
        before = gather(segment_ids, maximum(arange(-1, tokens), 0), axis=1)
        starts = concatenate(full(past_ids.shape, False, BOOL), not_equal(segment_ids, before), axis=1)

    mix, is_cut, hashes = ids * slice_axis(multipliers, 0, 0, 1), constant(False), []
    for back in range(1, max_ngram_size):
        earlier = slice_axis(whole, 1, history - back, tokens)
        is_cut = logical_or(is_cut, slice_axis(starts, 1, history - back + 1, tokens))
        if reset_on_eos and eos_token_id:
            is_cut = logical_or(is_cut, equal(earlier, blank))
        mix = logical_xor(mix, where(is_cut, blank, earlier) * slice_axis(multipliers, 0, back, 1))
        sizes = slice_axis(vocab_sizes, 0, (back - 1) * heads, heads)
        hashes.append(apply(Function.FLOORED_REMAINDER, reshape(mix, (batch, tokens, 1)), sizes))
    y = concatenate(*hashes, axis=2)
    return [y + head_offsets if head_offsets else y, slice_axis(whole, 1, tokens, history)]
