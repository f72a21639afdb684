"""Folds zero padding into the convolution after it."""

from __future__ import annotations

from bbrt.compiler.ir.building import made_by
from bbrt.compiler.ir.constants import scalar_of
from bbrt.compiler.ir.graph import Node, Value
from bbrt.compiler.optimize.rewriting import rule
from bbrt.compiler.primitives.convolution import convolved
from bbrt.compiler.primitives.padding import padded


@rule(convolved, after_layouts=True)
def fold_padding(node: Node) -> Value | None:
    pad = made_by(node.inputs[0], padded)
    if not pad or pad.attributes["mode"] != "constant" or scalar_of(pad.inputs[1]) != 0:
        return None
    windows = list(node.attributes["windows"])
    for axis, (before, after) in zip(pad.attributes["axes"], pad.attributes["amounts"]):
        if not 1 <= axis <= len(windows):
            return None
        window = windows[axis - 1]
        if not all(isinstance(amount, int) and amount >= 0 for amount in (before, after, window.before, window.after)):
            return None  # what one side crops, the other's padding must not bring back
        windows[axis - 1] = window._replace(before=window.before + before, after=window.after + after)
    return convolved(pad.inputs[0], *node.inputs[1:], **node.attributes | {"windows": tuple(windows)})
