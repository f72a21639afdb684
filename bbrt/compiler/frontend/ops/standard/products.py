"""MatMul and Gemm."""

from __future__ import annotations

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require, require_broadcast
from bbrt.compiler.ir.elements import FLOAT64, FLOATS
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.products import matmul, swap_last_axes


@operator
def MatMul(a: Value, b: Value) -> Value:
    return matmul(a, b)


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return x * factor if x.element in FLOATS or factor.is_integer() else cast(cast(x, FLOAT64) * factor, x.element)


@operator
def Gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Value:
    require(a.rank > 0 and b.rank == 2, "expected rows and a matrix, found {0} and {1}", a, b)
    y = _scaled(matmul(swap_last_axes(a) if transA and a.rank > 1 else a, swap_last_axes(b) if transB else b), alpha)
    if c is None or beta == 0:
        return y
    require(c.rank <= y.rank, "{0} does not broadcast to {1}", c, y)
    for size, target in zip(reversed(c.shape), reversed(y.shape)):
        require_broadcast(size, target)
    return y + _scaled(c, beta)
