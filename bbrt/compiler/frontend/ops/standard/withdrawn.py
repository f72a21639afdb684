"""Operators of the default domain that ONNX has withdrawn or never had, and ONNX Runtime runs."""

from __future__ import annotations

from collections.abc import Sequence

from bbrt.compiler.frontend.ops.standard.activations import Softplus, activation
from bbrt.compiler.frontend.ops.standard.slices import Slice
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import cast, tanh, widened
from bbrt.compiler.primitives.views import along, slice_axis


@activation
def Affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@activation
def Scale(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@activation
def ScaledTanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return tanh(x * beta) * alpha


@activation
def ParametricSoftplus(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return Softplus(x * beta) * alpha


@operator
def ImageScaler(x: Value, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    require(x.rank >= 2, "expected a batch axis and a channel axis, found {0}", x)
    y = widened(x) * scale
    if bias:
        same_size(x.shape[1], len(bias), "the counts of channels and biases")
        y = y + along(constant(bias, y.element), 1, x.rank)
    return cast(y, x.element)


@operator
def Crop(x: Value, *, border: Sequence[int] = (0, 0, 0, 0), scale: Sequence[int] = ()) -> Value:
    """`scale` is the height and width to keep. Where it is given, the right and bottom borders go unused."""
    require(x.rank == 4, "expected images of rank 4, found {0}", x)
    require(len(border) == 4 and len(scale) in (0, 2), "expected four borders, and a scale of two sizes or none")
    require(min([*border, *scale]) >= 0, "border and scale must not be negative")
    left, top, right, bottom = border
    kept = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for axis, start, count in zip((2, 3), (top, left), kept):
        fits = dims.both(dims.at_most(0, count), dims.at_most(start + count, x.shape[axis]))
        require(fits, "the crop does not fit axis {0}, of size {1}", axis, x.shape[axis])
        x = slice_axis(x, axis, start, dims.maximum(count, 0))
    return x


@operator
def DynamicSlice(x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return Slice(x, starts, ends, axes)


@operator(name="MemcpyFromHost")
@operator
def MemcpyToHost(x: Value) -> Value:
    """Left in a model that was optimised for a GPU."""
    return x
