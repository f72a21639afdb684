"""What exported decoders do with their tokens: forbid repeats, and align them with the audio."""

from __future__ import annotations

import math

from bbrt.compiler.frontend.ops.microsoft.fused import DOMAIN
from bbrt.compiler.frontend.ops.standard.indexing import ScatterElements
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import BOOL, FLOAT32, INT32, INT64
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import cast, equal, logical_and, where
from bbrt.compiler.primitives.kernels import host
from bbrt.compiler.primitives.sizes import size_of
from bbrt.compiler.primitives.views import full, padded_with_zeros, reshape, slice_axis

MAX_NGRAM = 1 << 10  # each token of an n-gram is a step of the program, and real ones have under ten


@operator(domain=DOMAIN)
def NGramRepeatBlock(ids: Value, scores: Value, *, ngram_size: int) -> Value:
    require(ids.rank == scores.rank == 2, "expected ids and scores of rank 2, found {0} and {1}", ids, scores)
    require(0 < ngram_size <= MAX_NGRAM, "ngram_size must be 1 to {0}, not {1}", MAX_NGRAM, ngram_size)
    batch, prefix = same_size(ids.shape[0], scores.shape[0], "the batch sizes"), ngram_size - 1
    count = dims.maximum(ids.shape[1] - prefix, 0)  # of n-grams so far
    ids = padded_with_zeros(ids, 1, 0, dims.maximum(prefix - ids.shape[1], 0))
    repeats = full((batch, count), True, BOOL)
    for offset in range(prefix):
        repeats = logical_and(repeats, equal(slice_axis(ids, 1, offset, count), slice_axis(ids, 1, count + offset, 1)))
    ceilings = where(repeats, constant(-math.inf, scores.element), math.inf)
    return ScatterElements(scores, slice_axis(ids, 1, prefix, count), ceilings, axis=1, reduction="min")


@operator(domain=DOMAIN)
def DynamicTimeWarping(costs: Value) -> Value:
    require(costs.rank in (2, 3), "expected one matrix, found {0}", costs)
    same_size(dims.product(costs.shape[:-2]), 1, "the number of matrices and 1")
    costs = reshape(cast(costs, FLOAT32), costs.shape[-2:])
    require(dims.less(0, costs.size), "the matrix of costs is empty")
    longest = sum(costs.shape)
    path, length = host("warping.cheapest_path", [costs], [Type(INT32, (2, longest)), Type(INT64, ())])
    return slice_axis(path, 1, 0, size_of(length, 0, dims.bounds(longest)[1]))
