"""ImageDecoder."""

from __future__ import annotations

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, require_choice
from bbrt.compiler.ir.elements import INT64, OBJECT, UINT8
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.kernels import host
from bbrt.compiler.primitives.sizes import sizes_of

CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}


@operator
def ImageDecoder(stream: Value, *, pixel_format: str = "RGB") -> Value:
    require_choice("pixel_format", pixel_format, CHANNELS)
    require(stream.element == UINT8 and stream.rank == 1, "expected a vector of bytes, found {0}", stream)
    image, size = host("images.decode", [stream], [Type(OBJECT, ()), Type(INT64, [2])], pixel_format=pixel_format)
    return host("images.pixels", [image], Type(UINT8, [*sizes_of(size, 0, dims.MAX_AXIS), CHANNELS[pixel_format]]))
