"""Primitives written out in simpler ones, whose rules then serve for them too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.attention import SWAP_HEADS, Masks, Scoring, attention
from bbrt.compiler.primitives.attention_scores import full_scores, repeat_heads
from bbrt.compiler.primitives.caches import TOKEN_AXIS, written_cache
from bbrt.compiler.primitives.elementwise import cast, maximum, where
from bbrt.compiler.primitives.indexing import arange, following_all_but, gather, scatter
from bbrt.compiler.primitives.padding import pad
from bbrt.compiler.primitives.pooling import pool
from bbrt.compiler.primitives.products import matmul
from bbrt.compiler.primitives.reductions import reduce_max, reduce_sum
from bbrt.compiler.primitives.resizing import CROP, Method, Scaling, resized, table_of
from bbrt.compiler.primitives.views import along, concatenate, full, reshape, transpose
from bbrt.compiler.primitives.windows import Window
from bbrt.reduction_kinds import Pooling


def _attention(q: Value, k: Value, v: Value, *masks: Value, scoring: Scoring) -> Value:
    weights = full_scores(q, k, Masks(*(mask if mask.rank else None for mask in masks)), scoring).weights
    return transpose(matmul(weights, repeat_heads(v, q.shape[1])), SWAP_HEADS)


def _without(x: Value, axis: int) -> Value:
    return reshape(x, x.shape[:axis] + x.shape[axis + 1 :])


def _pool_axis(x: Value, axis: int, window: Window, ceil_mode: bool, largest: bool, padding: float) -> Value:
    length, count = x.shape[axis], window.pooled_positions(x.shape[axis], ceil_mode)
    beyond = dims.maximum((count - 1) * window.stride + window.reach - window.before - length - window.after, 0)
    x = pad(x, {axis: (window.before, window.after)}, fill=constant(padding, x.element))
    x = pad(x, {axis: (0, beyond)}, fill=constant(-math.inf if largest else 0, x.element))
    places = along(arange(0, count, window.stride), 0, 2) + arange(0, window.size, window.dilation)
    return _without((reduce_max if largest else reduce_sum)(gather(x, places, axis=axis), [axis + 1]), axis + 1)


def _pool(x: Value, *, kind: Pooling, axes: Sequence[int], windows: Sequence[Window], ceil_mode: bool) -> Value:
    largest = kind == Pooling.LARGEST
    for axis, window in zip(axes, windows):
        ones = full([x.shape[axis]], 1, x.element)
        x = _pool_axis(x, axis, window, ceil_mode, largest, -math.inf if largest else 0)
        if kind in (Pooling.AVERAGE, Pooling.AVERAGE_WITH_PADDING):
            counts = _pool_axis(ones, 0, window, ceil_mode, False, kind == Pooling.AVERAGE_WITH_PADDING)
            x = x / along(maximum(counts, 1), axis, x.rank)
    return x


def _resized(x: Value, *numbers: Value, axes: Sequence[int], scalings: Sequence[Scaling], method: Method) -> Value:
    for index, (axis, scaling) in enumerate(zip(axes, scalings)):
        table = table_of(x.shape[axis], scaling, method, numbers[3 * index : 3 * index + 3])
        weights = reshape(cast(table.weights, x.element), table.weights.shape + (1,) * (x.rank - axis - 1))
        x = _without(reduce_sum(gather(x, table.indices, axis=axis) * weights, [axis + 1]), axis + 1)
        if method.transform == CROP:
            x = where(along(table.outside, axis, x.rank), method.outside, x)
    return x


def _written_cache(past: Value, room: Value, places: Value, new: Value) -> Value:
    whole = concatenate(past, room, axis=TOKEN_AXIS)
    return scatter(whole, places, new, follows=following_all_but(TOKEN_AXIS, 4), reduction="none")


DEFINITIONS: dict[Any, Callable[..., Value]] = {
    attention: _attention,
    pool: _pool,
    resized: _resized,
    written_cache: _written_cache,
}
