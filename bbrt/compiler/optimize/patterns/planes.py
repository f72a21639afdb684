"""Keeps a lone depthwise convolution, such as a blur, channels-first: turning the image twice would cost more."""

from __future__ import annotations

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import made_by
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Node, Type, Value
from bbrt.compiler.optimize.rewriting import rule
from bbrt.compiler.primitives.convolution import convolved
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.packing import PANEL
from bbrt.compiler.primitives.views import reshape, transpose, transposed
from bbrt.compiler.primitives.windows import Window
from bbrt.kernels.images.planes import MAX_REACH

CHANNELS_FIRST, CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
SHORT_LINE = 12  # up to this width, copying each line costs more than turning whole vectors of channels


def _is_small(window: Window) -> bool:
    sizes = window.reach, window.stride, window.dilation, window.before
    return all(isinstance(size, int) and 0 <= size <= MAX_REACH for size in sizes)


@rule(transposed, after_layouts=True)
def convolve_planes(node: Node) -> Value | None:
    y = node.inputs[0]
    convolution = made_by(y, convolved)
    if convolution is None or y.uses > 1 or y.element != FLOAT32 or node.attributes["permutation"] != CHANNELS_FIRST:
        return None
    (x, weights, bias), windows = convolution.inputs, convolution.attributes["windows"]
    turn = made_by(x, transposed)
    if turn is None or turn.attributes["permutation"] != CHANNELS_LAST or convolution.attributes.get("has_gaps"):
        return None
    height, width, inputs, channels = weights.shape
    if inputs != 1 or channels != x.shape[-1] or not all(map(_is_small, windows)):
        return None
    if dims.is_at_most(x.shape[2], SHORT_LINE) and dims.is_at_most(PANEL, channels):
        return None
    down, across = windows
    return kernel(
        "planes.convolve",
        Type(FLOAT32, node.output.shape),
        x=turn.inputs[0],
        weights=transpose(reshape(weights, (height * width, channels)), (1, 0)),
        bias=bias,
        down=down,
        across=across,
    )
