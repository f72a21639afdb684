"""CDist and Inverse."""

from __future__ import annotations

from bbrt.compiler.frontend.ops.microsoft.fused import DOMAIN
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require, require_choice, same_element, same_size
from bbrt.compiler.ir.elements import FLOATS
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import cast, maximum, sqrt, widened
from bbrt.compiler.primitives.kernels import host
from bbrt.compiler.primitives.products import matmul, swap_last_axes
from bbrt.compiler.primitives.reductions import reduce
from bbrt.reduction_kinds import Reduction


@operator(domain=DOMAIN)
def CDist(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    """As |a|² - 2 a·b + |b|², so that the work is one matrix product."""
    require_choice("metric", metric, ("sqeuclidean", "euclidean"))
    require(a.rank == b.rank == 2 and a.element in FLOATS, "expected two matrices of floats, found {0} and {1}", a, b)
    element, a, b = same_element(a, b), widened(a), swap_last_axes(widened(b))
    rows = reduce(a, kind=Reduction.SUM_OF_SQUARES, axes=(1,))
    columns = reduce(b, kind=Reduction.SUM_OF_SQUARES, axes=(0,))
    squares = maximum(matmul(a, b) * -2 + columns + rows, 0)  # rounding can take it below zero
    return cast(sqrt(squares) if metric == "euclidean" else squares, element)


@operator(domain=DOMAIN)
def Inverse(x: Value) -> Value:
    require(x.rank >= 2 and x.element in FLOATS, "expected matrices of floats, found {0}", x)
    same_size(x.shape[-2], x.shape[-1], "the counts of rows and columns")
    matrices = widened(x)
    return cast(host("inverse.inverse", [matrices], matrices.type), x.element)
