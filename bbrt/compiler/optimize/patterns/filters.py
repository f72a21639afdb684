"""Filters a vector by a mask without listing the positions, which would take more memory than the elements do."""

from __future__ import annotations

from bbrt.compiler.ir.building import made_by
from bbrt.compiler.ir.elements import COMPLEX128
from bbrt.compiler.ir.graph import Node, Type, Value
from bbrt.compiler.optimize.rewriting import rule
from bbrt.compiler.primitives.indexing import gathered
from bbrt.compiler.primitives.kernels import kernel, kernel_call
from bbrt.compiler.primitives.views import reshape, reshaped


@rule(gathered)
def filter_by_mask(node: Node) -> Value | None:
    x, indices = node.inputs
    flattening = made_by(indices, reshaped)
    positions = flattening.inputs[0] if flattening else indices
    search = made_by(positions, kernel_call)
    if search is None or search.attributes["name"] != "positions.nonzero" or search.inputs[0].rank != 1:
        return None
    if indices.uses > 1 or positions.uses > 1 or x.size != x.shape[node.attributes["axis"]] or x.element == COMPLEX128:
        return None
    kept = kernel("positions.filter", Type(x.element, [indices.size]), x=reshape(x, [x.size]), mask=search.inputs[0])
    return reshape(kept, node.output.shape)
