"""The normalisation operators. Narrow floats are computed in float32, whatever `stash_type` asks for."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import checked_axes, checked_axis, require, require_broadcast, same_shape
from bbrt.compiler.ir.elements import FLOAT32, FLOAT64, FLOATS
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import cast, equal, exp, log, power, sqrt, where, widened
from bbrt.compiler.primitives.normalization import moments, normalize, normalize_groups
from bbrt.compiler.primitives.pooling import pool
from bbrt.compiler.primitives.reductions import reduce
from bbrt.compiler.primitives.views import along, broadcast_to, reshape
from bbrt.compiler.primitives.windows import Window
from bbrt.reduction_kinds import Pooling, Reduction


def _working(x: Value, stash_type: int = 1) -> Value:
    require(x.element in FLOATS, "expected floats, found {0}", x)
    require(stash_type in FLOATS, "stash_type must name a float type, but is {0}", stash_type)
    return cast(x, FLOAT64) if stash_type == FLOAT64 else widened(x)


def _fitted(operand: Value, y: Value) -> Value:
    """`operand` in the type of `y`, whose shape it must not enlarge."""
    require(operand.rank <= y.rank, "{0} does not broadcast to {1}", operand, y)
    for size, target in zip(operand.shape[::-1], y.shape[::-1]):
        require_broadcast(size, target)
    return cast(operand, y.element)


def _affine(y: Value, scale: Value, bias: Value | None) -> Value:
    """Leaves out a scale of ones and a bias of zeros, which exporters write when they want neither."""
    shape, scale, bias = y.shape, _fitted(scale, y), bias and _fitted(bias, y)
    if scale.constant is None or np.any(scale.constant != 1):
        y = y * scale
    if bias and (bias.constant is None or np.any(bias.constant)):
        y = y + bias
    return reshape(y, shape)


def _per_channel(operand: Value, x: Value) -> Value:
    require(x.rank >= 2, "expected a batch axis and a channel axis, found {0}", x)
    same_shape(operand.shape, x.shape[1:2], "the shapes of a per-channel input and of the channels")
    return along(operand, 1, x.rank)


@operator
def LayerNormalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,  # these defaults are for opsets below 17, where only ONNX Runtime has the operator
    epsilon: float = 1e-5,
    stash_type: int = FLOAT32,
    outputs: int,
) -> list[Value]:
    wide, axes = _working(x, stash_type), tuple(range(checked_axis(axis, x.rank), x.rank))
    y = cast(_affine(normalize(wide, axes=axes, epsilon=epsilon, centred=True), scale, bias), x.element)
    if outputs == 1:
        return [y]
    mean, variance = moments(wide, axes)
    return [y, cast(mean, stash_type), cast(1 / sqrt(variance + epsilon), stash_type)]


@operator
def RMSNormalization(x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int) -> Value:
    axes = tuple(range(checked_axis(axis, x.rank), x.rank))
    y = normalize(_working(x, stash_type), axes=axes, epsilon=epsilon, centred=False)
    return cast(_affine(_working(y, scale.element), scale, None), scale.element)


@operator
def InstanceNormalization(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    y = normalize(_working(x), axes=tuple(range(2, x.rank)), epsilon=epsilon, centred=True)
    return cast(_affine(y, _per_channel(scale, x), _per_channel(bias, x)), x.element)


@operator
def GroupNormalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float, opset: int, stash_type: int = 1
) -> Value:
    divides = x.rank >= 2 and num_groups > 0 and dims.equal(x.shape[1] % num_groups, 0)
    require(divides, "the channels of {0} do not divide into {1} groups", x, num_groups)
    if opset < 21:  # the scale and the bias were per group
        groups = (num_groups, x.shape[1] // num_groups)
        scale, bias = (reshape(broadcast_to(along(each, 0, 2), groups), x.shape[1:2]) for each in (scale, bias))
    y = normalize_groups(_working(x, stash_type), num_groups, epsilon)
    return cast(_affine(y, _per_channel(scale, x), _per_channel(bias, x)), x.element)


@operator
def MeanVarianceNormalization(
    x: Value,
    *,
    axes: Sequence[int] | None = None,
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Value:
    """Below opset 9 it has the last two attributes, and no `axes`."""
    if axes is None:
        axes = [axis for axis in range(x.rank) if across_channels or axis != 1]
    wide = _working(x)
    mean, variance = moments(wide, checked_axes(axes or range(x.rank), x.rank))
    return cast((wide - mean) / (sqrt(variance) + epsilon) if normalize_variance else wide - mean, x.element)


@operator
def LpNormalization(x: Value, *, axis: int, p: int) -> Value:
    require(p in (1, 2), "p must be 1 or 2, not {0}", p)
    wide, kind = _working(x), Reduction.SUM_OF_MAGNITUDES if p == 1 else Reduction.SUM_OF_SQUARES
    total = reduce(wide, kind=kind, axes=(checked_axis(axis, x.rank),))
    return cast(wide / where(equal(total, 0), np.inf, total if p == 1 else sqrt(total)), x.element)


@operator
def LRN(x: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    require(x.rank >= 2, "expected a batch axis and a channel axis, found {0}", x)
    require(0 < size <= dims.MAX_AXIS, "size must be positive, but is {0}", size)
    wide, window = _working(x), Window(size, before=(size - 1) // 2, after=size // 2)
    base = pool(wide * wide, kind=Pooling.TOTAL, axes=(1,), windows=(window,), ceil_mode=False) * (alpha / size) + bias
    if bias > 0 and alpha >= 0:  # the base is positive, and these two are vector functions where power is not
        return cast(wide * exp(log(base) * -beta), x.element)
    return cast(wide / power(base, beta), x.element)


@operator
def BatchNormalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    opset: int,
    outputs: int,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 0,
) -> list[Value]:
    """At inference this is one multiplication and one addition, by constants that fold into the weights before it."""
    wide = _working(reshape(x, (x.size, 1)) if x.rank == 1 else x)
    kept = wide.shape[1:2] if spatial else wide.shape[1:]

    def spread(operand: Value) -> Value:
        same_shape(operand.shape, kept, "the shapes of a per-channel input and of the channels")
        return reshape(cast(operand, wide.element), (1, *operand.shape, *[1] * (wide.rank - 1 - len(kept))))

    if not (training_mode if opset >= 14 else outputs > 1 and not is_test):
        factor = spread(scale) / sqrt(spread(variance) + epsilon)
        return [reshape(cast(wide * factor + (spread(bias) - spread(mean) * factor), x.element), x.shape)]
    current = moments(wide, (0, *range(1 + len(kept), wide.rank)))
    y = (wide - current[0]) * (spread(scale) / sqrt(current[1] + epsilon)) + spread(bias)
    running = [spread(old) * momentum + new * (1 - momentum) for old, new in zip((mean, variance), current)]
    statistics = [reshape(cast(each, mean.element), mean.shape) for each in (*running, *current)]
    return [reshape(cast(y, x.element), x.shape), *statistics][:outputs]
