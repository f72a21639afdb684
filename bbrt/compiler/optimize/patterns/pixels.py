"""Reorders a frame's channels after it has shrunk, when there are fewer pixels to move."""

from __future__ import annotations

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import made_by
from bbrt.compiler.ir.graph import Node, Value
from bbrt.compiler.optimize.rewriting import rule
from bbrt.compiler.primitives.indexing import gathered
from bbrt.compiler.primitives.resizing import CROP, resized


@rule(resized)
def resize_before_picking(node: Node) -> Value | None:
    picked, *numbers = node.inputs
    picking = made_by(picked, gathered)
    if picking is None or picked.uses > 1 or node.attributes["method"].transform == CROP:
        return None
    (x, indices), axis = picking.inputs, picking.attributes["axis"]
    if axis in node.attributes["axes"] or x.shape != picked.shape or not dims.is_at_most(node.output.size, x.size):
        return None
    return gathered(resized(x, *numbers, **node.attributes), indices, axis=axis)
