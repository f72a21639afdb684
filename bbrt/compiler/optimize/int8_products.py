"""What `precision="int8"` does. It runs once scales and biases are folded into the weights, and siblings are merged."""

from __future__ import annotations

import numpy as np

from bbrt.compiler.ir.building import options, remembered
from bbrt.compiler.ir.constants import constant, scalar_of
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.optimize.rewriting import rewrite
from bbrt.compiler.primitives.products import dense
from bbrt.compiler.primitives.scaled_rows import levels_of, row_scaled_dense, suits_bytes
from bbrt.compiler.primitives.views import along, full


def _levels_and_scales(weights: Value) -> list[Value] | None:
    matrix = weights.constant
    if matrix is None or not suits_bytes(*matrix.shape) or not np.isfinite(matrix).all():
        return None
    return [constant(part) for part in levels_of(matrix, axis=1)]


def _in_int8(node: Node) -> Value | None:
    if node.op is not dense or (stored := remembered(_levels_and_scales, node.inputs[1])) is None:
        return None
    x, weights, bias = node.inputs
    y = row_scaled_dense(x, *stored, full(weights.shape[:1], 1, FLOAT32))
    return y if scalar_of(bias) == 0 else y + along(bias, -1, y.rank)


def quantize_products(graph: Graph) -> None:
    if options().precision == "int8":
        rewrite(graph, _in_int8)
