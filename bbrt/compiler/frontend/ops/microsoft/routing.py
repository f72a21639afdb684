"""MoEGroupRouter, which picks a token's experts from the best groups of them."""

from __future__ import annotations

import math

from bbrt.compiler.frontend.ops.microsoft.fused import DOMAIN
from bbrt.compiler.frontend.ops.standard.indexing import ScatterElements
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, same_shape
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import BOOL, FLOAT32
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import cast, log, maximum, sigmoid, where
from bbrt.compiler.primitives.indexing import take_along_axis
from bbrt.compiler.primitives.ordering import argsort
from bbrt.compiler.primitives.products import matmul, swap_last_axes
from bbrt.compiler.primitives.reductions import reduce_sum
from bbrt.compiler.primitives.views import full, reshape

SMALLEST_SCORE = 1e-20  # by the schema


def _is_among_best(scores: Value, count: Dim) -> Value:
    best = argsort(scores, axis=1, descending=True, count=dims.minimum(count, scores.shape[1]))
    return ScatterElements(full(scores.shape, False, BOOL), best, full(best.shape, True, BOOL), axis=1)


@operator(domain=DOMAIN)
def MoEGroupRouter(
    logits: Value,
    expert_bias: Value,
    projection_weight: Value | None = None,
    *,
    top_k: int,
    n_group: int = 1,
    topk_group: int = 1,
    group_topk: int = 2,
    router_sentinel: float = -10000.0,
) -> list[Value]:
    require(logits.rank > 0, "expected a score for each expert, found {0}", logits)
    require(min(top_k, n_group, topk_group, group_topk) > 0, "its counts of experts and groups must be positive")
    rows = reshape(cast(logits, FLOAT32), (dims.product(logits.shape[:-1]), logits.shape[-1]))
    if projection_weight:
        require(projection_weight.rank == 2, "expected a matrix of weights, found {0}", projection_weight)
        rows = matmul(rows, swap_last_axes(cast(projection_weight, FLOAT32)))
    tokens, experts = rows.shape
    same_shape(expert_bias.shape, [experts], "the shapes of expert_bias and of the experts")
    require(dims.equal(experts % n_group, 0), "{0} experts do not divide into {1} groups", experts, n_group)
    scores = sigmoid(rows)
    biased = scores + cast(expert_bias, FLOAT32)
    groups = reshape(biased, (tokens, n_group, experts // n_group))
    leaders = argsort(groups, axis=2, descending=True, count=dims.minimum(group_topk, groups.shape[2]))
    totals = reshape(reduce_sum(take_along_axis(groups, leaders, axis=2), [2]), (tokens, n_group))
    is_open = reshape(_is_among_best(totals, topk_group), (tokens, n_group, 1))
    is_chosen = _is_among_best(reshape(where(is_open, groups, -math.inf), rows.shape), top_k)
    routed = where(is_chosen, log(maximum(scores, SMALLEST_SCORE)), router_sentinel)
    return [cast(routed, logits.element), biased, scores]
