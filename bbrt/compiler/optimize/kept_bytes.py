"""Keeps activations as bytes between quantised layers: a product rounds, adds a residual and clamps as it stores."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from bbrt.chain_functions import Function
from bbrt.compiler.ir.building import made_by
from bbrt.compiler.ir.constants import constant, scalar_of
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.optimize.prune import prune
from bbrt.compiler.optimize.rewriting import either_order, rewrite, with_scalar
from bbrt.compiler.primitives.elementwise import mapped, operands_of
from bbrt.compiler.primitives.integer_convolution import byte_convolved, byte_depthwise
from bbrt.compiler.primitives.integers import Levels, byte_dense, quantized_words
from bbrt.compiler.primitives.requantization import Residual, requantized, word_steps

LEAST_STEP, GREATEST_STEP = 1e-15, 1e15  # the ratio of two steps stays far inside float32's range


class Rounding(NamedTuple):
    """x / step, rounded to these levels."""

    x: Value
    step: float
    levels: Levels


def _is_step(number: float | None) -> bool:
    return number is not None and LEAST_STEP < number < GREATEST_STEP


def _rounding_in_words(node: Node) -> Rounding | None:
    if node.op is not quantized_words:
        return None
    x, step, zero = node.inputs[0], scalar_of(node.inputs[1]), scalar_of(node.inputs[2])
    if not _is_step(step) or zero not in range(256) or node.output.shape[-1] * 4 != x.shape[-1]:
        return None
    return Rounding(x, step, Levels(-int(zero), 255 - int(zero), int(zero)))


def _rounding_in_floats(steps: Value) -> Rounding | None:
    """What `staying_in_floats` makes of a quantisation to bytes."""
    bounded = operands_of(steps, Function.SATURATE)
    if not bounded or not (rounded := operands_of(bounded[0], Function.ROUND)):
        return None
    lowest, highest = scalar_of(bounded[1]), scalar_of(bounded[2])
    quotient = operands_of(rounded[0], Function.DIVIDE)
    x, step = (quotient[0], scalar_of(quotient[1])) if quotient else (rounded[0], 1.0)
    if not _is_step(step) or lowest not in range(-255, 1) or highest != lowest + 255 or x.shape != steps.shape:
        return None
    return Rounding(x, step, Levels(int(lowest), int(highest), -int(lowest)))


def _before_clamp(rounding: Rounding) -> Rounding:
    """Rounding keeps order, so a clamp before it only narrows the levels."""
    clip = operands_of(rounding.x, Function.CLIP)
    x, low = (clip[0], scalar_of(clip[1])) if clip else with_scalar(rounding.x, Function.MAXIMUM)
    high = scalar_of(clip[2]) if clip else math.inf
    if x is None or low is None or high is None or not low <= high or x.shape != rounding.x.shape:
        return rounding
    with np.errstate(over="ignore"):
        bounds = np.rint(np.array([low, high], np.float32) / np.float32(rounding.step))
    lowest, highest = map(int, bounds.clip(rounding.levels.lowest, rounding.levels.highest))
    return Rounding(x, rounding.step, Levels(lowest, highest, rounding.levels.zero))


def _product_of(rounding: Rounding) -> Node | None:
    node = rounding.x.node
    return node if node and node.op in (byte_dense, byte_convolved, byte_depthwise) else None


def _scaled_steps(value: Value) -> tuple[Value, float] | None:
    """A dequantised value as steps and their size."""
    unshifted, shift = with_scalar(value, Function.ADD)
    steps, scale = with_scalar(unshifted if unshifted and shift == 0 else value, Function.MULTIPLY)
    return (steps, scale) if steps and _is_step(scale) else None


def _is_only_way(result: Value, source: Value) -> bool:
    """Whether `source` is needed only on its way, through element-wise work, to `result`."""
    if result.uses > 1:
        return False
    node = made_by(result, mapped)
    return result is source or bool(node and any(_is_only_way(operand, source) for operand in node.inputs))


def _rounded_product(steps: Value, result: Value) -> tuple[Node, Rounding] | None:
    """The byte product whose rounded `steps` only `result` needs."""
    if not (rounding := _rounding_in_floats(steps)):
        return None
    rounding = _before_clamp(rounding)
    product = _product_of(rounding)
    return (product, rounding) if product and _is_only_way(result, product.output) else None


def _as_words(steps: Value, result: Value) -> tuple[Value, int] | None:
    """A residual's words and zero point. It is an earlier layer's input, or a product on the shortcut."""
    if kept := made_by(steps, word_steps):
        return kept.inputs[0], kept.attributes["zero"]
    if not (shortcut := _rounded_product(steps, result)):
        return None
    product, rounding = shortcut
    return requantized(product, rounding.step, rounding.levels), rounding.levels.zero


def _with_residual(total: Rounding, result: Value) -> Value | None:
    for first, second in either_order(total.x, Function.ADD):
        own, other = _scaled_steps(first), _scaled_steps(second)
        if not own or not other or first.shape != second.shape or not (main := _rounded_product(own[0], result)):
            continue
        product, rounding = main
        if product.op is not byte_depthwise and (kept := _as_words(other[0], result)):
            residual = Residual(kept[0], rounding.levels, own[1] / total.step, other[1] / total.step, kept[1])
            return requantized(product, rounding.step, total.levels, residual)
    return None


def _store_as_bytes(node: Node) -> Value | None:
    if not (rounding := _rounding_in_words(node)):
        return None
    rounding, result = _before_clamp(rounding), node.inputs[0]
    if not (product := _product_of(rounding)):
        return _with_residual(rounding, result)
    return requantized(product, rounding.step, rounding.levels) if _is_only_way(result, product.output) else None


def _read_from_bytes(graph: Graph) -> None:
    """What is quantised into words for a product need not be rounded again, from floats, for its other readers."""
    words: dict[Rounding, Value] = {}

    def words_of(rounding: Rounding) -> Value:
        if rounding not in words:
            scalars = (constant(number, FLOAT32) for number in (rounding.step, rounding.levels.zero))
            words[rounding] = quantized_words(rounding.x, *scalars)
        return words[rounding]

    sources = {
        node.output: rounding
        for node in graph.nodes
        if node.op is quantized_words and (rounding := _rounding_in_words(node))
    }
    stored = set(sources.values())
    rereads = {node.output for node in graph.nodes if node.op is mapped and _rounding_in_floats(node.output) in stored}

    def share(node: Node) -> Value | None:
        if node.op is quantized_words and node.output in sources and (rounding := _rounding_in_words(node)):
            return words_of(rounding)
        if node.op is mapped and node.output in rereads and (rounding := _rounding_in_floats(node.output)):
            return word_steps(words_of(rounding), zero=rounding.levels.zero)
        return None

    if rereads:
        rewrite(graph, share)


def keep_bytes(graph: Graph) -> None:
    if any(node.op is quantized_words for node in graph.nodes):
        _read_from_bytes(graph)
        prune(graph)
        rewrite(graph, _store_as_bytes)
