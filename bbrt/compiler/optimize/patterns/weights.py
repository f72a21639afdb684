"""Folds per-channel scales and biases, such as BatchNormalization's, into the weights before them."""

from __future__ import annotations

import numpy as np

from bbrt.chain_functions import Function
from bbrt.compiler.ir.constants import compact
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Node, Value
from bbrt.compiler.optimize.rewriting import rule
from bbrt.compiler.primitives.block_quantized import compressed_dense
from bbrt.compiler.primitives.convolution import convolved
from bbrt.compiler.primitives.elementwise import apply, mapped
from bbrt.compiler.primitives.integer_convolution import byte_convolved
from bbrt.compiler.primitives.integers import byte_dense
from bbrt.compiler.primitives.products import dense
from bbrt.compiler.primitives.views import reshape

# These take (x, weights, bias, others...), and their weights' last axis is the output's.
WEIGHTED = (dense, convolved, byte_dense, byte_convolved, compressed_dense)
FOLDED = (Function.ADD, Function.SUBTRACT, Function.MULTIPLY, Function.DIVIDE)
SCALED_BYTES = 1 << 22  # larger matrices are scaled in the epilogue, so that a saved file need not hold them twice


def per_channel(value: Value) -> Value | None:
    """A finite constant that varies only along its last axis, as a vector."""
    if value.constant is None or value.rank == 0 or any(size != 1 for size in value.shape[:-1]):
        return None
    return reshape(value, value.shape[-1:]) if np.isfinite(compact(value.constant)).all() else None


@rule(mapped, after_layouts=True)
def fold_into_weights(node: Node) -> Value | None:
    function = node.attributes["function"]
    if node.output.element != FLOAT32 or function not in FOLDED:
        return None
    commutes = function in (Function.ADD, Function.MULTIPLY)
    for y, other in (node.inputs, node.inputs[::-1])[: 1 + commutes]:
        maker = y.node
        if not maker or maker.op not in WEIGHTED or y.uses > 1 or y.type != node.output.type:
            continue
        x, weights, bias, *others = maker.inputs
        if (vector := per_channel(other)) is None or weights.constant is None or bias.constant is None:
            continue
        if function in (Function.MULTIPLY, Function.DIVIDE):
            too_large = maker.op is dense and weights.constant.nbytes > SCALED_BYTES
            if too_large or weights.element != FLOAT32 or not np.all(vector.constant):
                continue
            weights = apply(function, weights, vector)
        bias = apply(function, bias, vector)
        if weights.constant is not None:
            return maker.op(x, weights, bias, *others, **maker.attributes)
    return None
