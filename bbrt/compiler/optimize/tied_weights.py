"""Lets a lookup read its table from the packed weights of a product, as a language model's embedding can its head's.

Exporters often store such a matrix twice, once transposed, so it is found by its contents.
"""

from __future__ import annotations

import numpy as np

from bbrt.compiler.ir.building import options
from bbrt.compiler.ir.constants import identity_of
from bbrt.compiler.ir.copies import log_copy
from bbrt.compiler.ir.elements import FLOAT32, INT64
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.optimize.rewriting import rewrite
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.indexing import gathered
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.packing import fill_panels, panels
from bbrt.compiler.primitives.products import dense

TIED_BYTES = 1 << 20  # a packed column is slower to read than a row, so a smaller table is worth holding twice
COMPARED_ROWS = 64  # few enough that the transposed side stays in cache, and that a mismatch ends it early


def _same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    blocks = (slice(start, start + COMPARED_ROWS) for start in range(0, len(a), COMPARED_ROWS))
    return identity_of(a) == identity_of(b) or all(
        np.array_equal(a[block].view(np.uint32), b[block].view(np.uint32)) for block in blocks
    )


def tie_weights(graph: Graph) -> None:
    by_shape: dict[tuple[object, ...], list[Value]] = {}
    for node in (node for each in graph.graphs() for node in each.nodes if node.op is dense):
        by_shape.setdefault(node.inputs[1].shape[::-1], []).append(node.inputs[1])

    def read_from_panels(node: Node) -> Value | None:
        if node.op is not gathered or node.attributes["axis"] != 0 or node.output.element != FLOAT32:
            return None
        table, indices = node.inputs
        if table.constant is None or table.constant.nbytes < TIED_BYTES:
            return None
        for weights in by_shape.get(table.shape, ()):
            if (
                weights.constant is not None
                and weights.element == FLOAT32
                and _same_bits(table.constant, weights.constant.T)
            ):
                packed = panels(weights)
                assert packed.constant is not None
                fill_panels(packed.constant, table.constant.T, log_copy)  # so a saved file finds the table there too
                indices, columns = cast(indices, INT64), table.shape[0]
                return kernel("gather.packed_columns", node.output.type, table=packed, indices=indices, columns=columns)
        return None

    if by_shape and options().precision == "f32":  # a lookup must not get rounded weights
        rewrite(graph, read_from_panels)
