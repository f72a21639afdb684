"""Turns work on one-hot vectors, and on rows looked up in a small table, into work on the table."""

from __future__ import annotations

import numpy as np

from bbrt.chain_functions import Function
from bbrt.compiler.ir.building import evaluated, made_by
from bbrt.compiler.ir.constants import compact, scalar_of
from bbrt.compiler.ir.elements import BFLOAT16, FLOAT32, INT64, INTEGERS
from bbrt.compiler.ir.graph import Node, Value
from bbrt.compiler.optimize.rewriting import either_order, rule
from bbrt.compiler.primitives.elementwise import cast, less, mapped, minimum, operands_of, where
from bbrt.compiler.primitives.indexing import gather, gathered, spacing_of
from bbrt.compiler.primitives.products import dense
from bbrt.compiler.primitives.views import concatenate, full, reshape

SMALL_TABLE_BYTES = 1 << 18  # a saved file holds the original too


def _mask_of(value: Value) -> Value:
    """What is left when the steps that turn bools into zeros and ones are taken off."""
    while value.element <= BFLOAT16:  # a narrower type may lack a zero or a one
        choice = operands_of(value, Function.WHERE)
        if choice and [scalar_of(side) for side in choice[1:]] == [1, 0] and choice[0].shape == value.shape:
            value = choice[0]
        elif source := operands_of(value, Function.CAST):
            value = source[0]
        else:
            break
    return value


def _classes_of(one_hot: Value) -> Value | None:
    """The integers that `one_hot` encodes along its last axis, if it compares them with 0, 1, 2..."""
    column = (*one_hot.shape[:-1], 1)
    row = (1,) * (one_hot.rank - 1) + one_hot.shape[-1:]
    for classes, numbers in either_order(_mask_of(one_hot), Function.EQUAL):
        fits = classes.element in INTEGERS and classes.shape == column and numbers.shape == row
        if fits and spacing_of(numbers) == (0, 1):
            return reshape(cast(classes, INT64), column[:-1])
    return None


@rule(dense)
def look_up_one_hot_product(node: Node) -> Value | None:
    """A class that is out of range selects nothing, so it is sent to an extra row of zeros."""
    x, weights, bias = node.inputs
    classes = _classes_of(x)
    if classes is None:
        return None
    weights = evaluated(weights)
    if weights.constant is None or not np.isfinite(compact(weights.constant)).all():
        return None  # zero times infinity is NaN, in every row
    depth, width = weights.constant.shape
    table = concatenate(weights, full((1, width), 0, FLOAT32), axis=0) + bias
    return gather(table, where(less(classes, 0), depth, minimum(classes, depth)), axis=0)


@rule(mapped, after_layouts=True)
def fold_into_table(node: Node) -> Value | None:
    """Floats only: other types' functions can fail, on a row that no run would have looked up."""
    varying = {value for value in node.inputs if value.constant is None}
    if len(varying) != 1 or (lookup := made_by(varying.pop(), gathered)) is None:
        return None
    rows, (table, indices) = lookup.output, lookup.inputs
    if table.constant is None or table.constant.nbytes > SMALL_TABLE_BYTES or lookup.attributes["axis"] != 0:
        return None
    if rows.element != FLOAT32 or rows.type != node.output.type or rows.uses > node.inputs.count(rows):
        return None
    if any(size != 1 for value in node.inputs if value is not rows for size in value.shape[: indices.rank]):
        return None
    operands = [table if value is rows else reshape(value, (1, *value.shape[indices.rank :])) for value in node.inputs]
    return gathered(mapped(*operands, **node.attributes), indices, axis=0)
