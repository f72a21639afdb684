"""Det."""

from __future__ import annotations

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import cast, widened
from bbrt.compiler.primitives.kernels import host


@operator
def Det(x: Value) -> Value:
    require(x.rank >= 2, "expected matrices, found {0}", x)
    same_size(x.shape[-2], x.shape[-1], "the counts of rows and columns")
    matrices = widened(x)
    return cast(host("determinant.determinant", [matrices], Type(matrices.element, x.shape[:-2])), x.element)
