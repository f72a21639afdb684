"""The pooling operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, same_shape
from bbrt.compiler.ir.elements import FLOATS, INT8, UINT8
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import absolute, cast, exp, log, sqrt, widened
from bbrt.compiler.primitives.indexing import INDEXED, scatter
from bbrt.compiler.primitives.pooling import pool, pool_indices
from bbrt.compiler.primitives.reductions import reduce_max, reduce_mean, reduce_sum
from bbrt.compiler.primitives.sizes import checked_size, sizes_of
from bbrt.compiler.primitives.views import channels_first, channels_last, full, reshape
from bbrt.compiler.primitives.windows import windows_of
from bbrt.kernels.images.pooling import MAX_AXES
from bbrt.reduction_kinds import Pooling

Sizes = Sequence[int] | None


def _spatial_axes(x: Value) -> tuple[int, ...]:
    require(x.rank >= 2, "expected a batch axis and a channel axis, found {0}", x)
    require(x.element in FLOATS or x.element in (INT8, UINT8), "expected floats or 8-bit integers, found {0}", x)
    return tuple(range(2, x.rank))


def _geometry(
    x: Value, kernel_shape: Sequence[int], strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str, ceil_mode: int
) -> dict[str, Any]:
    """The attributes of `pool`. SAME padding gives the same sizes in either mode."""
    windows = windows_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    return {
        "axes": _spatial_axes(x),
        "windows": windows,
        "ceil_mode": bool(ceil_mode) and not auto_pad.startswith("SAME"),
    }


@operator
def MaxPool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    outputs: int,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> list[Value]:
    geometry = _geometry(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = pool(x, kind=Pooling.LARGEST, **geometry)
    if outputs == 1:
        return [y]
    require(len(kernel_shape) <= MAX_AXES, "indices are supported for at most {0} spatial axes", MAX_AXES)
    indices = pool_indices(
        channels_last(x), channels_last(y), windows=geometry["windows"], column_major=bool(storage_order)
    )
    return [y, channels_first(indices)]


@operator
def AveragePool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    opset: int,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Value:
    geometry = _geometry(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if count_include_pad and not ceil_mode and opset < 19:  # ONNX Runtime then counts what runs past the padding too
        return cast(pool(widened(x), kind=Pooling.TOTAL, **geometry) / dims.product(kernel_shape), x.element)
    return pool(x, kind=Pooling.AVERAGE_WITH_PADDING if count_include_pad else Pooling.AVERAGE, **geometry)


@operator
def MaxUnpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sizes = None,
    pads: Sizes = None,
) -> Value:
    same_shape(x.shape, indices.shape, "the shapes of the values and their indices")
    windows = windows_of(x.shape[2:], kernel_shape, strides, None, pads)
    sizes = [
        (count - 1) * each.stride + each.size - each.before - each.after for count, each in zip(x.shape[2:], windows)
    ]
    shape = [checked_size(size) for size in (sizes_of(output_shape) if output_shape else (*x.shape[:2], *sizes))]
    require(len(shape) == x.rank, "output_shape needs {0} sizes, but has {1}", x.rank, len(shape))
    zeros, places = full([dims.product(shape)], 0, x.element), reshape(indices, (x.size, 1))
    return reshape(scatter(zeros, places, reshape(x, [x.size]), follows=(INDEXED,), reduction="none"), shape)


def _norm(x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    require(p > 0, "p must be positive, but is {0}", p)
    wide = widened(x)
    if p <= 2:
        return cast(total(absolute(wide)) if p == 1 else sqrt(total(wide * wide)), x.element)
    return cast(exp(log(total(exp(log(absolute(wide)) * p))) / p), x.element)


@operator
def LpPool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    p: int,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    ceil_mode: int = 0,
) -> Value:
    geometry = _geometry(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _norm(x, p, lambda powers: pool(powers, kind=Pooling.TOTAL, **geometry))


@operator
def GlobalMaxPool(x: Value) -> Value:
    return reduce_max(x, _spatial_axes(x))


@operator
def GlobalAveragePool(x: Value) -> Value:
    return reduce_mean(x, _spatial_axes(x))


@operator
def GlobalLpPool(x: Value, *, p: int) -> Value:
    return _norm(x, p, lambda powers: reduce_sum(powers, _spatial_axes(x)))
