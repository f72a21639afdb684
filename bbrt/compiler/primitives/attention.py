"""Softmax attention, on queries, keys and values of shape [batch, heads, tokens, size]."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import primitive
from bbrt.compiler.ir.checks import require, require_broadcast, same_shape, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import BOOL, FLOAT32, INT64
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.views import reshape, transpose, with_rank
from bbrt.kernels.sequences.attention import MASKED_ROWS

SWAP_HEADS = (0, 2, 1, 3)


class Masks(NamedTuple):
    """The optional inputs that kernels/sequences/attention.pyx describes."""

    select: Value | None = None
    bias: Value | None = None
    lengths: Value | None = None
    positions: Value | None = None
    sinks: Value | None = None


class Scoring(NamedTuple):
    """The parameters that kernels/sequences/attention.pyx describes."""

    scale: float = 1.0
    softcap: float = 0.0
    fill: float = -math.inf
    selected: bool = True
    guard: int = MASKED_ROWS
    left: int = -1
    right: int = -1
    position: Dim = 0


def divided(size: Dim, heads: Any, what: str) -> Dim:
    require(isinstance(heads, int) and heads > 0, "expected a positive number of heads, found {0}", heads)
    require(dims.equal(size % heads, 0), what + " of {0} does not divide into {1} heads", size, heads)
    return size // heads


def unpack_heads(x: Value, heads: int | None) -> Value:
    """[batch, tokens, heads * size] as [batch, tokens, heads, size]."""
    require(x.rank == 3, "expected [batch, tokens, hidden size], found {0}", x)
    return reshape(x, (*x.shape[:2], heads or 0, divided(x.shape[2], heads, "a hidden size")))


def pack_heads(x: Value) -> Value:
    return reshape(x, (*x.shape[:2], x.shape[2] * x.shape[3]))


def split_heads(x: Value, heads: int | None) -> Value:
    """[batch, tokens, heads * size] as [batch, heads, tokens, size]."""
    return transpose(unpack_heads(x, heads), SWAP_HEADS)


def merge_heads(x: Value) -> Value:
    return pack_heads(transpose(x, SWAP_HEADS))


def check_operands(q: Value, k: Value, v: Value, masks: Masks) -> None:
    require(q.rank == k.rank == v.rank == 4, "expected three inputs of rank 4, found {0}", [q, k, v])
    same_shape(k.shape[:3], v.shape[:3], "the batch, heads and tokens of keys and values")
    same_size(q.shape[0], k.shape[0], "the batches of queries and keys")
    same_size(q.shape[3], k.shape[3], "the head sizes of queries and keys")
    heads, key_heads = q.shape[1], k.shape[1]
    grouped = heads == key_heads or dims.equal(heads // dims.maximum(key_heads, 1) * key_heads, heads)
    require(grouped, "{0} query heads cannot share {1} key heads", heads, key_heads)
    for mask in filter(None, (masks.select, masks.bias)):
        require(mask.rank <= 4, "expected a mask of rank 4 or less, found {0}", mask)
        for size, target in zip(with_rank(mask, 4).shape, (*q.shape[:3], k.shape[2])):
            require_broadcast(size, target)
    for vector, count in ((masks.lengths, q.shape[0]), (masks.positions, q.shape[0]), (masks.sinks, heads)):
        if vector:
            require_broadcast(vector.size, count)


def _attention_type(q: Value, k: Value, v: Value, *masks: Value, **attributes: Any) -> Type:
    return Type(FLOAT32, (q.shape[0], q.shape[2], q.shape[1], v.shape[3]))


def _call(q: Value, k: Value, v: Value, masks: Masks, scoring: Scoring, starts: Value, longest: Dim) -> Value:
    arguments = masks._asdict() | scoring._asdict() | {"starts": starts, "longest": longest}
    return kernel("attention.softmax", _attention_type(q, k, v), queries=q, keys=k, values=v, **arguments)


@primitive(_attention_type)
def attention(q: Value, k: Value, v: Value, *masks: Value, scoring: Scoring) -> Value:
    """Its result has tokens before heads, where merging the heads wants them. Build it with `tiled_attention`."""
    return _call(q, k, v, Masks(*masks), scoring, constant(0, INT64), 0)


@primitive(_attention_type)
def packed_attention(q: Value, k: Value, v: Value, *others: Value, scoring: Scoring, longest: Dim) -> Value:
    """Takes the masks, and then where each sequence starts, if they lie end to end as in packed_rows.py."""
    return _call(q, k, v, Masks(*others[:-1]), scoring, others[-1], longest)


def tiled_attention(q: Value, k: Value, v: Value, masks: Masks, scoring: Scoring) -> Value:
    """For float32 operands that agree. It never holds all the scores."""
    forms = ((BOOL, 4), (FLOAT32, 4), (INT64, 1), (INT64, 1), (FLOAT32, 1))
    optional = [
        with_rank(cast(mask, element), rank) if mask else constant(0, element)
        for mask, (element, rank) in zip(masks, forms)
    ]
    return transpose(attention(q, k, v, *optional, scoring=scoring), SWAP_HEADS)
