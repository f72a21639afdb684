"""What the attention operators share: the choice between the tiled kernel and the full matrix of scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT32, FLOAT64, computed
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.attention import Masks, Scoring, check_operands, tiled_attention
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.elementwise import cast, equal, less, less_equal, sqrt, tanh, where, widened
from bbrt.compiler.primitives.indexing import arange
from bbrt.compiler.primitives.products import matmul, swap_last_axes
from bbrt.compiler.primitives.reductions import reduce_max, softmax
from bbrt.compiler.primitives.views import along, broadcast_to, concatenate, reshape, slice_axis


class Stages(NamedTuple):
    """The matrix of scores on its way to weights, in the order of Attention's qk_matmul_output_mode."""

    scaled: Value
    capped: Value
    masked: Value
    weights: Value


def with_default_scale(q: Value, scale: float | None) -> tuple[Value, float]:
    """The default is 1 / sqrt(head size). Where only a run knows that, it is applied to the queries."""
    size = q.shape[-1]
    if scale is not None or isinstance(size, int):
        return q, 1 / math.sqrt(size or 1) if scale is None else scale  # type: ignore[arg-type]
    return widened(q) / sqrt(cast(tensor_of(size), computed(q.element))), 1.0


def repeat_heads(x: Value, heads: Dim) -> Value:
    """Gives each query head the key or value head that it shares with its neighbours."""
    batch, own, *matrix = x.shape
    if own == heads:
        return x
    spread = broadcast_to(reshape(x, (batch, own, 1, *matrix)), (batch, own, heads // dims.maximum(own, 1), *matrix))
    return reshape(spread, (batch, heads, *matrix))


def scaled_scores(q: Value, k: Value, scale: float) -> Value:
    return matmul(widened(q), swap_last_axes(repeat_heads(widened(k), q.shape[1]))) * scale


def _masked(scores: Value, masks: Masks, scoring: Scoring) -> Value:
    if masks.select:
        scores = where(equal(masks.select, scoring.selected), scores, scoring.fill)
    if masks.bias:
        scores = scores + cast(masks.bias, scores.element)
    key = arange(0, scores.shape[3], 1)
    place = along(arange(0, scores.shape[2], 1), 2, 4) + along(masks.positions or tensor_of(scoring.position), 0, 4)
    if scoring.left >= 0:
        scores = where(less_equal(place - key, scoring.left), scores, -math.inf)
    if scoring.right >= 0:
        scores = where(less_equal(key - place, scoring.right), scores, -math.inf)
    return where(less(key, along(masks.lengths, 0, 4)), scores, -math.inf) if masks.lengths else scores


def full_scores(q: Value, k: Value, masks: Masks, scoring: Scoring, precision: int | None = None) -> Stages:
    """Rows that are wholly masked get no weight. `precision` is the type in which the softmax works."""
    scaled = scaled_scores(q, k, scoring.scale)
    capped = tanh(scaled / scoring.softcap) * scoring.softcap if scoring.softcap else scaled
    masked = scores = _masked(capped, masks, scoring)
    if masks.sinks:
        sinks = along(cast(masks.sinks, scores.element), 1, 4)
        scores = concatenate(scores, broadcast_to(sinks, (*scores.shape[:3], 1)), axis=3)
    weights = cast(softmax(cast(scores, precision or scores.element), axis=3), scores.element)
    weights = where(equal(reduce_max(scores, [3]), -math.inf), 0, slice_axis(weights, 3, 0, masked.shape[3]))
    return Stages(scaled, capped, masked, weights)


def attend(
    q: Value, k: Value, v: Value, masks: Masks, scoring: Scoring, precision: int | None = None
) -> tuple[Value, Callable[[], Stages]]:
    """The result, and a function that builds the scores. Both are in a type that kernels compute in."""
    check_operands(q, k, v, masks)
    stages = functools.partial(full_scores, q, k, masks, scoring, precision)
    if computed(q.element) == computed(v.element) == FLOAT32 and precision in (None, FLOAT32):
        return tiled_attention(widened(q), widened(k), widened(v), masks, scoring), stages
    element = FLOAT64 if FLOAT64 in (q.element, v.element) else FLOAT32
    return matmul(cast(stages().weights, element), repeat_heads(cast(v, element), q.shape[1])), stages
