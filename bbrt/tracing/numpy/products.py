"""Products of vectors, matrices and tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from bbrt.tracing.errors import TraceError
from bbrt.tracing.numpy.elementwise import promoted
from bbrt.tracing.numpy.reductions import merge_axes
from bbrt.tracing.numpy.shapes import axes_of, diagonal, expand_dims, moveaxis, ravel, reshape, stack
from bbrt.tracing.recording import operate, traced
from bbrt.tracing.values import Traced, implements


def _multiplied(operator: str, operands: Any, **attributes: Any) -> Traced:
    """ONNX multiplies neither bools nor narrow integers."""
    arrays = promoted(*map(traced, operands))
    dtype = arrays[0].dtype
    wide = np.int32 if dtype.kind in "biu" and dtype.itemsize < 4 else dtype
    return traced(operate(operator, *(traced(each, wide) for each in arrays), **attributes), dtype)


@implements(np.matmul, np.linalg.matmul)
def matmul(a: Any, b: Any) -> Traced:
    return _multiplied("MatMul", (a, b))


@implements(np.einsum)
def einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Traced:
    if not isinstance(subscripts, str):
        raise TraceError("on traced values, einsum takes its subscripts as a string")
    return _multiplied("Einsum", operands, equation=subscripts.replace(" ", ""))


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Traced:
    a, b = traced(a), traced(b)
    first, second = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    rows, columns = merge_axes(a, axes_of(first, a.ndim)), merge_axes(b, axes_of(second, b.ndim))
    product = matmul(rows, merge_axes(columns, tuple(range(columns.ndim - 1))))
    return reshape(product, (*rows.shape[:-1], *columns.shape[:-1]))


@implements(np.dot)
def dot(a: Any, b: Any) -> Any:
    a, b = traced(a), traced(b)
    if not a.ndim or not b.ndim:
        return a * b
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements(np.inner)
def inner(a: Any, b: Any) -> Any:
    return tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else a * b


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(a: Any, b: Any, *, axis: int = -1) -> Traced:
    a, b = (moveaxis(traced(each), axis, -1) for each in (a, b))
    return matmul(a[..., None, :], b[..., None])[..., 0, 0]


implements(np.vdot)(lambda a, b: matmul(ravel(traced(a)), ravel(traced(b))))
implements(np.outer, np.linalg.outer)(lambda a, b: ravel(traced(a))[:, None] * ravel(traced(b)))
implements(np.trace)(lambda a, offset=0, axis1=0, axis2=1: diagonal(a, offset, axis1, axis2).sum(-1))
implements(np.linalg.det)(lambda a: operate("Det", a))


def _outer_method(ufunc: np.ufunc) -> None:
    def outer(a: Any, b: Any) -> Any:
        return ufunc(expand_dims(traced(a), list(range(-np.ndim(b), 0))), b)

    implements(f"{ufunc.__name__}.outer")(outer)


for _ufunc in (np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum, np.equal):
    _outer_method(_ufunc)


@implements(np.cross, np.linalg.cross)
def cross(a: Any, b: Any) -> Traced:
    (a0, a1, a2), (b0, b1, b2) = (moveaxis(reshape(each, (*np.shape(each)[:-1], 3)), -1, 0) for each in (a, b))
    return stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], -1)


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    result = np.zeros_like(traced(x))
    for coefficient in traced(p):
        result = result * x + coefficient
    return result
