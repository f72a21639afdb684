"""Attention that exporters spell out: softmax(Q K' scale, masked) V."""

from __future__ import annotations

from typing import NamedTuple

from bbrt.chain_functions import Function
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import made_by
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Node, Shape, Value
from bbrt.compiler.optimize.rewriting import either_order, rule, with_scalar
from bbrt.compiler.primitives.attention import Masks, Scoring, tiled_attention
from bbrt.compiler.primitives.elementwise import equal, operands_of, where
from bbrt.compiler.primitives.products import product, swap_last_axes
from bbrt.compiler.primitives.reductions import softmax
from bbrt.compiler.primitives.views import broadcast_to, broadcasted, fill_of, reshape, reshaped, with_rank
from bbrt.kernels.sequences.attention import NAN_ROWS, NO_ROWS

MAX_STEPS = 8  # between the first product and the softmax
MAX_SCALE = 1e6  # a more extreme factor may be all that keeps the product in float32's range, so it stays where it is


class Scores(NamedTuple):
    q: Value
    k: Value
    masks: Masks
    scoring: Scoring


def _scaled(value: Value) -> tuple[Value | None, float]:
    x, factor = with_scalar(value, Function.MULTIPLY)
    return (x, factor) if factor and 1 / MAX_SCALE <= abs(factor) <= MAX_SCALE else (None, 1.0)


def _unscaled(value: Value) -> tuple[Value, float]:
    x, factor = _scaled(value)
    return x or value, factor


def _regrouped(value: Value) -> Value | None:
    """What `value` is a reshape of, if that changes only the axes before the matrices, as for a batched product."""
    node = made_by(value, reshaped)
    if not node or value.rank < 2 or node.inputs[0].shape[-2:] != value.shape[-2:]:
        return None
    return node.inputs[0] if dims.product(node.inputs[0].shape[:-2]) == dims.product(value.shape[:-2]) else None


def _with_leading(x: Value, before: Shape, after: Shape) -> Value:
    return reshape(broadcast_to(x, before + x.shape[-2:]), after + x.shape[-2:])


def _from_product(a: Value, b: Value) -> Scores:
    (q, first), (b, second) = _unscaled(a), _unscaled(b)
    k, third = _unscaled(reshape(swap_last_axes(_regrouped(b) or b), (*b.shape[:-2], b.shape[-1], b.shape[-2])))
    return Scores(q, k, Masks(), Scoring(first * second * third))


def _with_selection(scores: Scores, condition: Value, selected: bool, fill: float) -> Scores:
    bias = scores.masks.bias  # the kernel adds it after selecting, so it must not reach what was filled
    bias = bias and where(equal(condition, selected), bias, 0)
    masks, scoring = Masks(condition, bias), scores.scoring._replace(fill=fill, selected=selected)
    return scores._replace(masks=masks, scoring=scoring)


def _unmasked_scores(value: Value, steps: int) -> Scores | None:
    """The product, scaled, regrouped or capped."""
    if value.uses != 1 or not steps:
        return None
    if node := made_by(value, product):
        return _from_product(*node.inputs)
    if (x := _regrouped(value)) and (found := _unmasked_scores(x, steps - 1)):
        q, k = (_with_leading(each, x.shape[:-2], value.shape[:-2]) for each in (found.q, found.k))
        return found._replace(q=q, k=k)
    x, factor = _scaled(value)
    if x and (found := _unmasked_scores(x, steps - 1)):
        scale, softcap = found.scoring.scale * factor, found.scoring.softcap * factor
        return found._replace(scoring=Scoring(scale, softcap))
    if (inner := operands_of(value, Function.TANH)) and (found := _unmasked_scores(inner[0], steps - 1)):
        return None if found.scoring.softcap else found._replace(scoring=found.scoring._replace(softcap=1.0))
    return None


def _masked_scores(value: Value, steps: int = MAX_STEPS) -> Scores | None:
    if value.uses != 1 or not steps:
        return None
    for x, bias in either_order(value, Function.ADD):
        if found := _masked_scores(x, steps - 1):
            return found._replace(
                masks=found.masks._replace(bias=found.masks.bias + bias if found.masks.bias else bias)
            )
    if operands := operands_of(value, Function.WHERE):
        condition, if_true, if_false = operands
        for selected, x, other in ((True, if_true, if_false), (False, if_false, if_true)):
            fill = fill_of(other)
            if fill is not None and (found := _masked_scores(x, steps - 1)) and not found.masks.select:
                return _with_selection(found, condition, selected, fill)
    return _unmasked_scores(value, steps)


def _unguarded(weights: Value) -> Value | None:
    """p, if `weights` is where(isnan(p), 0, p) and nothing else needs p."""
    match operands_of(weights, Function.WHERE):
        case [test, zero, p] if fill_of(zero) == 0 and operands_of(test, Function.NOT_EQUAL) == [p, p]:
            return p if (test.uses, p.uses, p.shape) == (1, 3, weights.shape) else None
    return None


def _before_repeat(x: Value) -> Value:
    """Undoes the repetition of each head for the query heads that share it."""
    outer = _regrouped(x)
    spread = outer and made_by(outer, broadcasted)
    if not outer or not spread or outer.rank != 5 or outer.shape[0] != x.shape[0]:
        return x
    batch, heads, _, tokens, size = outer.shape
    source = spread.inputs[0]
    return reshape(source, (batch, heads, tokens, size)) if source.shape == (batch, heads, 1, tokens, size) else x


def _build(found: Scores, v: Value, shape: Shape) -> Value:
    """`shape` is that of the scores, to which the other operands broadcast."""
    *leading, queries, keys = shape
    if len(leading) > 2:  # such as [batch, windows, heads]; the kernel has two such axes
        merged = (dims.product(leading[:-1]), leading[-1])

        def merge(x: Value) -> Value:
            if all(size == 1 for size in x.shape[:-3]):
                return reshape(x, (1, *x.shape[-3:]))
            return _with_leading(x, (*leading[:-1], x.shape[-3]), (merged[0], x.shape[-3]))

        masks = Masks(*(mask and merge(mask) for mask in found.masks))
        return _build(Scores(merge(found.q), merge(found.k), masks, found.scoring), merge(v), (*merged, queries, keys))
    batch, heads = (1, 1, *leading)[-2:]
    k, v = with_rank(found.k, 4), with_rank(v, 4)
    if k.shape[1] == v.shape[1] == heads and _before_repeat(k).shape[1] == _before_repeat(v).shape[1]:
        k, v = _before_repeat(k), _before_repeat(v)
        key_heads = k.shape[1]
    else:
        key_heads = 1 if k.shape[1] == v.shape[1] == 1 else heads
    q = broadcast_to(found.q, (batch, heads, queries, found.q.shape[-1]))
    k, v = (broadcast_to(x, (batch, key_heads, keys, x.shape[3])) for x in (k, v))
    return tiled_attention(q, k, v, found.masks, found.scoring)


@rule(product)
def spelled_out_attention(node: Node) -> Value | None:
    weights, v = node.inputs
    if weights.element != FLOAT32 or weights.uses != 1:
        return None
    inner = _regrouped(weights) or weights
    unguarded = _unguarded(inner)
    maker = made_by(unguarded or inner, softmax)
    if inner.uses != 1 or not maker or maker.attributes["axis"] != inner.rank - 1:
        return None
    scores = maker.inputs[0]
    if scores.uses == 1 and (grouped := _regrouped(scores)) and grouped.rank > scores.rank:
        scores = grouped  # masks are added with the heads apart from the batch
    if not (found := _masked_scores(scores)):
        return None
    leading = node.output.shape[:-2]
    if (1,) * (weights.rank - scores.rank) + scores.shape != weights.shape:
        if weights.shape[:-2] != leading:
            return None
        v, leading = _with_leading(v, leading, scores.shape[:-2]), scores.shape[:-2]
    found = found._replace(scoring=found.scoring._replace(guard=NAN_ROWS if unguarded else NO_ROWS))
    return reshape(_build(found, v, (*leading, weights.shape[-2], v.shape[-2])), node.output.shape)
