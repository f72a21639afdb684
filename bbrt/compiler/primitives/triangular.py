"""Cholesky factors and triangular solves. Large ones are halved, so that most of their work is matrix products."""

from __future__ import annotations

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import primitive
from bbrt.compiler.ir.checks import broadcast_shapes, require, same_element, same_size
from bbrt.compiler.ir.elements import FLOATS
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import cast, widened
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.products import matmul, swap_last_axes
from bbrt.compiler.primitives.views import broadcast_to, concatenate, full, reshape, split

LARGEST_WHOLE = 192  # a triangle of float64 this large still fits the second-level cache


def _square_type(a: Value) -> Type:
    require(a.rank >= 2 and a.element in FLOATS, "expected matrices of floats, found {0}", a)
    size = same_size(a.shape[-2], a.shape[-1], "the rows and columns of a square matrix")
    return Type(a.element, (*a.shape[:-2], size, size))


def _stacked(x: Value) -> Value:
    return reshape(widened(x), (dims.product(x.shape[:-2]), *x.shape[-2:]))


def _halves(x: Value, axis: int) -> list[Value]:
    return split(x, axis, [x.shape[axis] // 2, x.shape[axis] - x.shape[axis] // 2])


def _is_large(a: Value) -> bool:
    return isinstance(size := a.shape[-1], int) and size > LARGEST_WHOLE


def _factor(a: Value) -> Value:
    if not _is_large(a):
        return swap_last_axes(kernel("triangular.cholesky", a.type, x=a))
    (corner, above), (below, rest) = (_halves(rows, 2) for rows in _halves(a, 1))
    first = _factor(corner)
    across = _solve(first, swap_last_axes(below), lower=True)
    last = _factor(rest - matmul(swap_last_axes(across), across))
    top = concatenate(first, full(above.shape, 0, a.element), axis=2)
    return concatenate(top, concatenate(swap_last_axes(across), last, axis=2), axis=1)


def _solve(a: Value, b: Value, lower: bool) -> Value:
    if not _is_large(a) or b.shape[-1] == 1:
        return kernel("triangular.solve", b.type, a=a, b=b, lower=lower)
    blocks, sides = [_halves(rows, 2) for rows in _halves(a, 1)], _halves(b, 1)
    first, second = (0, 1) if lower else (1, 0)
    sides[first] = _solve(blocks[first][first], sides[first], lower)
    sides[second] = _solve(blocks[second][second], sides[second] - matmul(blocks[second][first], sides[first]), lower)
    return concatenate(*sides, axis=1)


@primitive(_square_type)
def cholesky(a: Value) -> Value:
    """The lower factor. Only the lower triangle of `a` is read."""
    return cast(reshape(_factor(_stacked(a)), a.shape), a.element)


def _solved_type(a: Value, b: Value, *, lower: bool) -> Type:
    require(b.rank >= 2, "expected matrices, found {0}", b)
    size = same_size(_square_type(a).shape[-1], b.shape[-2], "the rows of a triangle and of its right-hand side")
    return Type(same_element(a, b), (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), size, b.shape[-1]))


@primitive(_solved_type)
def solve_triangular(a: Value, b: Value, *, lower: bool) -> Value:
    """The x with a @ x = b. Only one triangle of `a` is read."""
    element, shape, _ = _solved_type(a, b, lower=lower)
    a, b = (_stacked(broadcast_to(x, (*shape[:-2], *x.shape[-2:]))) for x in (a, b))
    return cast(reshape(_solve(a, b, lower), shape), element)
