"""What com.microsoft had before ONNX did, and its other small variations on standard operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bbrt.compiler.frontend.lower import apply_operator
from bbrt.compiler.frontend.ops.microsoft.fused import DOMAIN, FusedMatMul
from bbrt.compiler.frontend.ops.standard import generators, indexing, padding, sampling, shapes
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import checked_axis, require
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import INT32
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.indexing import arange, gather
from bbrt.compiler.primitives.padding import pad
from bbrt.compiler.primitives.products import matmul
from bbrt.compiler.primitives.sizes import checked_size, sizes_of
from bbrt.compiler.primitives.views import along, channels_first, channels_last, move_axis

operator(generators.Trilu, domain=DOMAIN)
operator(indexing.GatherND, domain=DOMAIN)
operator(padding.Pad, domain=DOMAIN)
operator(shapes.Identity, name="SampleOp", domain=DOMAIN)
operator(FusedMatMul, name="TransposeMatMul", domain=DOMAIN)


@operator(domain=DOMAIN)
def GridSample(
    x: Value, grid: Value, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    return sampling.GridSample(x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


@operator(domain=DOMAIN)
def Range(start: Value, limit: Value, delta: Value | None = None) -> Value:
    return generators.Range(start, limit, delta or constant(1, start.element))


@operator(domain=DOMAIN)
def ExpandDims(x: Value, axis: Value) -> Value:
    require(dims.equal(axis.size, 1), "expected one axis, found {0}", axis)
    return shapes.Unsqueeze(x, axis)


@operator(domain=DOMAIN)
def Unique(x: Value) -> list[Value]:
    values, _, inverse, counts = indexing.Unique(x, sorted=0)
    return [values, inverse, counts]


@operator(domain=DOMAIN)
def MatMulInteger16(a: Value, b: Value) -> Value:
    return matmul(cast(a, INT32), cast(b, INT32))


@operator(domain=DOMAIN)
def NhwcMaxPool(x: Value, *, kernel_shape: Sequence[int], **window: Any) -> Value:
    require(x.rank > 2, "expected images, found {0}", x)
    return channels_last(apply_operator("MaxPool", channels_first(x), kernel_shape=kernel_shape, **window)[0])


@operator(domain=DOMAIN)
def ConvTransposeWithDynamicPads(
    x: Value, weights: Value, pads: Value | None = None, bias: Value | None = None, **window: Any
) -> Value:
    """The padding of a transposed convolution crops its result."""
    (y,) = apply_operator("ConvTranspose", x, weights, bias, **window)
    if pads is None or window.get("auto_pad", "NOTSET") != "NOTSET":
        return y
    cuts, axes = [-checked_size(size, "a pad") for size in sizes_of(pads)], range(2, y.rank)
    require(len(cuts) == 2 * len(axes), "expected {0} pads, found {1}", 2 * len(axes), len(cuts))
    return pad(y, dict(zip(axes, zip(cuts, cuts[len(axes) :]))))


@operator(domain=DOMAIN)
def UnfoldTensor(x: Value, *, size: int, dim: int = -1, step: int = 1) -> Value:
    axis = checked_axis(dim, x.rank)
    require(size > 0 and step > 0, "size and step must be positive, but are {0} and {1}", size, step)
    require(dims.at_most(size, x.shape[axis]), "a window of {0} does not fit an axis of {1}", size, x.shape[axis])
    starts = arange(0, dims.maximum(x.shape[axis] - size, 0) // step + 1, step)
    return move_axis(gather(x, along(starts, 0, 2) + arange(0, size), axis=axis), axis + 1, -1)
