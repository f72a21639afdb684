"""Pooling, in whatever layout its input has."""

from __future__ import annotations

from typing import Any

from bbrt.compiler.ir.building import primitive
from bbrt.compiler.ir.elements import FLOAT32, FLOAT64, INT64
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.windows import Window, pooled_sizes
from bbrt.kernels.images.pooling import MAX_AXES
from bbrt.reduction_kinds import Pooling


def _as_floats(x: Value) -> Value:
    """float32 holds the 8-bit integers that MaxPool takes exactly."""
    return x if x.element == FLOAT64 else cast(x, FLOAT32)


def _pooled_type(x: Value, *, axes: tuple[int, ...], windows: tuple[Window, ...], ceil_mode: bool, **_: Any) -> Type:
    sizes = dict(zip(axes, pooled_sizes([x.shape[axis] for axis in axes], windows, ceil_mode)))
    return Type(x.element, [sizes.get(axis, size) for axis, size in enumerate(x.shape)])


@primitive(_pooled_type, follows_layout=True)
def pool(x: Value, *, kind: Pooling, axes: tuple[int, ...], windows: tuple[Window, ...], ceil_mode: bool) -> Value:
    """Windows separate, so axes that the kernel cannot take at once are pooled a few at a time."""
    waiting = dict(zip(axes, windows))
    y = _as_floats(x)
    while waiting:
        first = min(waiting)
        adjacent: list[Window] = []
        while first + len(adjacent) in waiting and len(adjacent) < MAX_AXES:
            adjacent.append(waiting.pop(first + len(adjacent)))
        own_axes = tuple(range(first, first + len(adjacent)))
        result = _pooled_type(y, axes=own_axes, windows=tuple(adjacent), ceil_mode=ceil_mode)
        y = kernel("pooling.pool", result, x=y, kind=kind, first_axis=first, windows=adjacent)
    return cast(y, x.element)


@primitive(lambda x, peaks, **_: Type(INT64, peaks.shape))
def pool_indices(x: Value, peaks: Value, *, windows: tuple[Window, ...], column_major: bool) -> Value:
    """Where in `x` each pooled maximum lies. All three are channels-last, but the indices count as ONNX's do."""
    result, x, peaks = Type(INT64, peaks.shape), _as_floats(x), _as_floats(peaks)
    return kernel("pooling.indices", result, x=x, peaks=peaks, column_major=column_major, first_axis=1, windows=windows)
