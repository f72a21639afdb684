"""The random operators."""

from __future__ import annotations

from collections.abc import Sequence

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.constants import constant, scalar_of
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import BOOL, FLOAT32, INT32, INT64
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import cast, less, less_equal, logical_and, where, widened
from bbrt.compiler.primitives.random import categorical, draw, operator_key
from bbrt.compiler.primitives.sizes import checked_size, size_of
from bbrt.compiler.primitives.views import full, reshape


def _draw(
    distribution: str, shape: Sequence[Dim], element: int, seed: float | None, offset: float, scale: float
) -> Value:
    sizes = tuple(map(checked_size, shape))
    return draw(operator_key(seed), distribution=distribution, shape=sizes, element=element, offset=offset, scale=scale)


@operator
def RandomUniform(
    *, shape: Sequence[int], dtype: int = FLOAT32, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    return _draw("uniform", shape, dtype, seed, low, high - low)


@operator
def RandomNormal(
    *, shape: Sequence[int], dtype: int = FLOAT32, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return _draw("normal", shape, dtype, seed, mean, scale)


@operator
def RandomUniformLike(
    x: Value, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    return _draw("uniform", x.shape, dtype or x.element, seed, low, high - low)


@operator
def RandomNormalLike(
    x: Value, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return _draw("normal", x.shape, dtype or x.element, seed, mean, scale)


@operator
def Bernoulli(x: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    chances = widened(x)
    return cast(less(RandomUniformLike(chances, seed=seed), chances), dtype or x.element)


@operator
def Multinomial(x: Value, *, dtype: int = INT32, sample_size: int = 1, seed: float | None = None) -> Value:
    require(x.rank == 2, "expected a matrix, found {0}", x)
    require(dtype in (INT32, INT64), "dtype must be int32 or int64")
    require(sample_size >= 0, "sample_size must not be negative, but is {0}", sample_size)
    return cast(categorical(operator_key(seed), x, sample_size), dtype)


@operator
def Dropout(
    x: Value,
    ratio: Value | None = None,
    training: Value | None = None,
    *,
    seed: int | None = None,
    is_test: int = 1,
    opset: int,
) -> tuple[Value, Value]:
    if not is_test:  # before opset 7
        training = constant(True)
    mask_element = BOOL if opset >= 10 else x.element
    if training is None or scalar_of(training) == 0 or (ratio and scalar_of(ratio) == 0):
        return x, full(x.shape, 1, mask_element)
    wide, ratio = widened(x), ratio or constant(0.5)
    for scalar in (ratio, training):
        same_size(scalar.size, 1, "the number of elements of a scalar and 1")
    ratio = where(reshape(training, ()), cast(reshape(ratio, ()), wide.element), 0)
    require(size_of(logical_and(less_equal(0, ratio), less(ratio, 1))), "the ratio must be at least 0 and under 1")
    mask = less_equal(ratio, RandomUniformLike(x, dtype=wide.element, seed=seed))
    return cast(wide * where(mask, 1 / (1 - ratio), 0), x.element), cast(mask, mask_element)
