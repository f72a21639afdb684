"""The reverse-mode rule of each primitive.

A rule takes the position of one input, the result's gradient g, the result y, and the primitive's own arguments. It
gives that input's gradient, which may still have the axes that the input was broadcast along, or None for zero.
Unsupported variants give NotImplemented.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from bbrt.chain_functions import Function
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import INT64
from bbrt.compiler.ir.graph import Shape, Value
from bbrt.compiler.primitives import convolution, elementwise, indexing, normalization, products, reductions, views
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.elementwise import cast, equal, exp, less, logical_and, sqrt, where
from bbrt.compiler.primitives.indexing import INDEXED, arange, scatter, take
from bbrt.compiler.primitives.ordering import cumulative
from bbrt.compiler.primitives.padding import pad, padded
from bbrt.compiler.primitives.products import matmul, swap_last_axes
from bbrt.compiler.primitives.reductions import reduce_mean, reduce_sum
from bbrt.compiler.primitives.transposed_convolution import convolve_transposed
from bbrt.compiler.primitives.triangular import cholesky, solve_triangular
from bbrt.compiler.primitives.views import along, broadcast_to, full, replaced, reshape, slice_axis, transpose
from bbrt.compiler.primitives.windows import Window
from bbrt.compiler.transforms.slopes import SLOPES, signed
from bbrt.reduction_kinds import Reduction

RULES: dict[Any, Callable[..., Any]] = {}


def rule(*primitives: Any) -> Callable[[Any], Any]:
    return lambda function: RULES.update(dict.fromkeys(primitives, function)) or function


def zeros_like(x: Value) -> Value:
    return full(x.shape, 0, x.element)


def sum_to(g: Value, shape: Shape) -> Value:
    """Undoes a broadcast from `shape`, even along axes of which only a run can tell whether they were broadcast."""
    if g.shape == shape:
        return g
    sizes = (1,) * (g.rank - len(shape)) + shape
    if axes := [axis for axis, size in enumerate(sizes) if size == 1 != g.shape[axis]]:
        g = reduce_sum(g, axes)
    for axis, size in enumerate(sizes):
        if size != g.shape[axis] and not dims.is_at_most(2, size):
            copies = dims.select(size - 1, 1, g.shape[axis])
            parts = reduce_sum(reshape(g, (*g.shape[:axis], copies, size, *g.shape[axis + 1 :])), [axis])
            g = reshape(parts, replaced(g.shape, axis, size))
    return reshape(g, shape)


@rule(elementwise.mapped, elementwise.step)
def _mapped(index: int, g: Value, y: Value, *operands: Value, function: Function, element: int) -> Value | None:
    if function == Function.CAST:
        return cast(g, operands[0].element)
    if function not in SLOPES:
        return NotImplemented  # type: ignore[no-any-return]
    slope = SLOPES[function][index]
    return slope and slope(g, y, *operands)


rule(views.broadcasted)(lambda index, g, y, x, shape: g)
rule(views.reshaped)(lambda index, g, y, x, shape: reshape(g, x.shape))
rule(views.transposed)(lambda index, g, y, x, permutation: transpose(g, views.inverse(permutation)))


@rule(views.concatenate)
def _concatenate(index: int, g: Value, y: Value, *parts: Value, axis: int) -> Value:
    return slice_axis(g, axis, sum(part.shape[axis] for part in parts[:index]), parts[index].shape[axis])


def ungather(g: Value, x: Value, indices: Value, axis: int) -> Value:
    """Adds `g` up at the places of `x` that a gather read."""
    later = x.rank - axis - 1
    follows = (*range(axis), INDEXED, *range(g.rank - later, g.rank))
    coordinates = reshape(indices, indices.shape + (1,) * (later + 1))
    return scatter(zeros_like(x), coordinates, g, follows=follows, reduction="add")


@rule(views.sliced)
def _sliced(index: int, g: Value, y: Value, x: Value, *, axis: int, start: Dim, count: Dim, step: Dim) -> Value:
    if step != 1:
        return ungather(g, x, arange(start, count, step), axis)
    before = dims.minimum(start, x.shape[axis])  # an empty slice may start past the end
    return reshape(pad(g, {axis: (before, x.shape[axis] - before - count)}), x.shape)


rule(indexing.gathered)(lambda index, g, y, x, indices, axis: ungather(g, x, indices, axis))


@rule(take)
def _take(index: int, g: Value, y: Value, x: Value, indices: Value, *, follows: Any, shape: Shape) -> Value:
    return scatter(zeros_like(x), indices, g, follows=follows, reduction="add")


@rule(scatter)
def _scatter(index: int, g: Value, y: Value, x: Value, indices: Value, updates: Value, **attributes: Any) -> Any:
    follows, reduction = attributes["follows"], attributes["reduction"]

    def read(table: Value) -> Value:
        return take(table, indices, follows=follows, shape=updates.shape)

    def write(table: Value, items: Value, reduction: str) -> Value:
        return scatter(table, indices, items, follows=follows, reduction=reduction)

    if reduction == "add":
        return read(g) if index else g
    if reduction == "none" and index == 0:
        return write(g, zeros_like(updates), "none")
    if reduction == "none":  # of several updates of one place, only the last counts
        numbers = reshape(arange(0, updates.size), updates.shape)
        return where(equal(read(write(full(x.shape, -1, INT64), numbers, "none")), numbers), read(g), 0)
    if reduction not in ("max", "min"):
        return NotImplemented
    kept, chosen = cast(equal(x, y), g.element), cast(equal(updates, read(y)), g.element)
    share = g / write(kept, chosen, "add")
    return read(share) * chosen if index else share * kept


@rule(padded)
def _padded(index: int, g: Value, y: Value, x: Value, fill: Value, *, axes: Any, amounts: Any, mode: str) -> Any:
    if index:
        is_fill = padded(zeros_like(x), full(fill.shape, 1, x.element), axes=axes, amounts=amounts, mode=mode)
        return g * is_fill
    if mode == "constant":
        return reshape(pad(g, {axis: (-before, -after) for axis, (before, after) in zip(axes, amounts)}), x.shape)
    for axis, pair in zip(axes, amounts):
        sources = pad(arange(0, x.shape[axis]), {0: pair}, mode)
        g = ungather(g, full(replaced(g.shape, axis, x.shape[axis]), 0, g.element), sources, axis)
    return g


@rule(products.product)
def _product(index: int, g: Value, y: Value, a: Value, b: Value) -> Value:
    if index == 0:
        return matmul(g, swap_last_axes(b))
    if all(size == 1 for size in b.shape[:-2]):  # one product also sums over the batch
        a, g = (reshape(x, (dims.product(x.shape[:-1]), x.shape[-1])) for x in (a, g))
        return reshape(matmul(swap_last_axes(a), g), b.shape)
    return matmul(swap_last_axes(a), g)


@rule(products.dense)
def _dense(index: int, g: Value, y: Value, x: Value, weights: Value, bias: Value) -> Value:
    return matmul(g, swap_last_axes(weights))


@rule(convolution.convolved)
def _convolved(
    index: int,
    g: Value,
    y: Value,
    x: Value,
    weights: Value,
    bias: Value,
    *,
    windows: Sequence[Window],
    groups: int,
    **_: bool,
) -> Value:
    if index == 2:
        return g
    if index == 0:
        cropped = [
            window._replace(after=(count - 1) * window.stride + window.reach - window.before - length)
            for window, count, length in zip(windows, g.shape[1:], x.shape[1:])
        ]
        none = full(x.shape[-1:], 0, x.element)
        return reshape(convolve_transposed(g, weights, none, cropped, groups), x.shape)
    pixels, (inputs, outputs) = dims.product(g.shape[:-1]), weights.shape[-2:]
    taps = [reshape(tap, (*tap.shape[:-1], groups, inputs)) for tap in convolution.taps_of(x, windows)]
    patches = reshape(views.concatenate(*taps, axis=x.rank), (pixels, groups, len(taps) * inputs))
    by_group = matmul(
        transpose(patches, (1, 2, 0)), transpose(reshape(g, (pixels, groups, outputs // groups)), (1, 0, 2))
    )
    return reshape(transpose(by_group, (1, 0, 2)), weights.shape)


@rule(reductions.reduce, reductions.reduce_to)
def _reduce(index: int, g: Value, y: Value, x: Value, *centre: Value, kind: Reduction, **attributes: Any) -> Value:
    def folded(terms: Value, kind: Reduction = Reduction.SUM) -> Value:
        return (reductions.reduce if "axes" in attributes else reductions.reduce_to)(terms, kind=kind, **attributes)

    if kind in (Reduction.MEAN, Reduction.VARIANCE):
        count = dims.product(dims.select(kept - 1, 1, size) for kept, size in zip(y.shape, x.shape))
        count = dims.product(x.shape[axis] for axis in attributes["axes"]) if "axes" in attributes else count
        g = g / cast(tensor_of(count), g.element)
    if kind in (Reduction.MAXIMUM, Reduction.MINIMUM):
        chosen = cast(equal(x, y), g.element)
        return chosen * (g / folded(chosen))
    if kind == Reduction.PRODUCT:
        is_zero = equal(x, 0)
        factors, zeros = where(is_zero, 1, x), cast(is_zero, g.element)
        return where(equal(folded(zeros), zeros), g * folded(factors, kind) / factors, 0)
    if kind == Reduction.SUM_OF_MAGNITUDES:
        return signed(g, x)
    if kind == Reduction.SUM_OF_SQUARES:
        return g * 2 * x
    if centre:
        slope = g * 2 * (x - centre[0]) if kind == Reduction.VARIANCE else g * exp(x - centre[0])
        return -slope if index else slope
    return broadcast_to(g, x.shape)


rule(reductions.softmax)(lambda index, g, y, x, axis: y * (g - reduce_sum(g * y, [axis])))
rule(reductions.log_softmax)(lambda index, g, y, x, axis: g - exp(y) * reduce_sum(g, [axis]))


@rule(normalization.normalize)
def _normalize(index: int, g: Value, y: Value, x: Value, *, axes: Any, epsilon: float, centred: bool = True) -> Value:
    _, variance = normalization.moments(x, axes, centred)
    g = g - reduce_mean(g, axes) if centred else g
    return (g - y * reduce_mean(g * y, axes)) * (1 / sqrt(variance + epsilon))


@rule(cumulative)
def _cumulative(index: int, g: Value, y: Value, x: Value, *, operation: str, **along_axis: Any) -> Any:
    def backwards(terms: Value) -> Value:
        return cumulative(terms, operation="sum", **along_axis | {"reverse": not along_axis.get("reverse")})

    if operation == "sum":
        return backwards(g)
    if operation != "product":
        return NotImplemented
    is_zero = equal(x, 0)
    earlier = cumulative(cast(is_zero, INT64), operation="sum", **along_axis | {"exclusive": True})
    is_first = logical_and(is_zero, equal(earlier, 0))
    without_first = cumulative(where(is_first, 1, x), operation=operation, **along_axis)
    return where(is_first, backwards(g * without_first), backwards(g * y) / where(is_zero, 1, x))


def _triangle(x: Value, lower: bool, diagonal: float = 1) -> Value:
    """One triangle of each matrix, with the diagonal scaled."""
    places = arange(0, x.shape[-1])
    offsets = along(places, 0, 2) - places if lower else places - along(places, 0, 2)
    return where(less(offsets, 0), 0, where(equal(offsets, 0), x * diagonal, x))


@rule(solve_triangular)
def _solve_triangular(index: int, g: Value, y: Value, a: Value, b: Value, *, lower: bool) -> Value:
    side = solve_triangular(swap_last_axes(a), g, lower=not lower)
    return side if index else _triangle(-matmul(side, swap_last_axes(y)), lower)


@rule(cholesky)
def _cholesky(index: int, g: Value, y: Value, a: Value) -> Value:
    upper = swap_last_axes(y)
    half = solve_triangular(upper, _triangle(matmul(upper, _triangle(g, True)), True, 0.5), lower=False)
    whole = solve_triangular(upper, swap_last_axes(half), lower=False)
    return _triangle(whole + swap_last_axes(whole), True, 0.5)
