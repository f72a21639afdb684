"""Folds per-channel scales and biases, such as BatchNormalization's, into the weights before them."""

from __future__ import annotations

import numpy as np

from bbrt.chain_functions import Function
from bbrt.compiler.ir.constants import compact
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Node, Value
from bbrt.compiler.optimize.rewriting import rule
from bbrt.compiler.primitives.block_quantized import block_quantized_dense
from bbrt.compiler.primitives.convolution import convolved
from bbrt.compiler.primitives.elementwise import apply, mapped
from bbrt.compiler.primitives.integer_convolution import byte_convolved, byte_depthwise
from bbrt.compiler.primitives.integers import byte_dense
from bbrt.compiler.primitives.products import LARGEST_BIAS, dense
from bbrt.compiler.primitives.views import reshape

# These take (x, weights, bias, others...), and their weights' last axis is the output's.
WEIGHTED = (dense, convolved, byte_dense, byte_convolved, byte_depthwise, block_quantized_dense)
FOLDED = (Function.ADD, Function.SUBTRACT, Function.MULTIPLY, Function.DIVIDE)
SCALED_BYTES = 1 << 22  # larger matrices are scaled in the epilogue, so that a saved file need not hold them twice
LEAST_WEIGHT = 2.0**-102  # a filter with one this large loses no visible digit if others become denormal
MILD_SHRINKING = 256  # and one that is fainter already, as dead ones are, may lose this much


def per_channel(value: Value) -> Value | None:
    """A finite constant that varies only along its last axis, as a vector."""
    if value.constant is None or value.rank == 0 or any(size != 1 for size in value.shape[:-1]):
        return None
    return reshape(value, value.shape[-1:]) if np.isfinite(compact(value.constant)).all() else None


def _peaks(weights: np.ndarray) -> np.ndarray:
    """Each filter's greatest magnitude."""
    axes = tuple(range(weights.ndim - 1))
    return np.maximum(weights.max(axes, initial=0), -weights.min(axes, initial=0))


def _scaled(function: Function, maker: Node, vector: Value) -> Value | None:
    """A product's weights, multiplied or divided, unless that takes them out of float32's range."""
    weights = maker.inputs[1]
    assert weights.constant is not None
    too_large = maker.op is dense and weights.constant.nbytes > SCALED_BYTES
    if too_large or weights.element != FLOAT32 or maker.attributes.get("has_gaps") or not np.all(vector.constant):
        return None
    scaled = apply(function, weights, vector)
    if scaled.constant is None:
        return None
    peaks = _peaks(scaled.constant)
    faint = peaks < LEAST_WEIGHT
    fades = peaks[faint] * MILD_SHRINKING < _peaks(weights.constant[..., faint])
    return scaled if np.isfinite(peaks).all() and not fades.any() else None


def _is_within(bias: Value, limit: float) -> bool:
    return bias.constant is not None and bool((np.abs(bias.constant) < limit).all())


@rule(mapped, after_layouts=True)
def fold_into_weights(node: Node) -> Value | None:
    """Large biases stay apart: adding and subtracting a large number is a way to round."""
    function = node.attributes["function"]
    if node.output.element != FLOAT32 or function not in FOLDED:
        return None
    commutes = function in (Function.ADD, Function.MULTIPLY)
    for y, other in (node.inputs, node.inputs[::-1])[: 1 + commutes]:
        maker = y.node
        if not maker or maker.op not in WEIGHTED or y.uses > 1 or y.type != node.output.type:
            continue
        x, weights, bias, *others = maker.inputs
        if (vector := per_channel(other)) is None or weights.constant is None or not _is_within(bias, LARGEST_BIAS):
            continue
        folded = apply(function, bias, vector)
        if function in (Function.ADD, Function.SUBTRACT):
            if _is_within(folded, LARGEST_BIAS):
                return maker.op(x, weights, folded, *others, **maker.attributes)
        elif _is_within(folded, np.inf) and (scaled := _scaled(function, maker, vector)):
            return maker.op(x, scaled, folded, *others, **maker.attributes)
    return None
