"""The operator of the domain `bbrt` that `bbrt.quantize` writes for products. Saved files hold it."""

from __future__ import annotations

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.elements import FLOAT32, INT8
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.scaled_rows import MAX_DEPTH, row_scaled_dense


@operator(domain="bbrt")
def RowScaledMatMul(x: Value, levels: Value, scales: Value, factors: Value) -> Value:
    """(x * factors) @ (levels * scales), with each row of the left side rounded to 127 steps of its largest size."""
    require(x.element == FLOAT32 and x.rank > 0, "expected float32 rows, found {0}", x)
    require(levels.element == INT8 and levels.rank == 2, "expected an int8 matrix, found {0}", levels)
    require(levels.constant is not None and levels.size != 0, "the weights must be a constant that is not empty")
    require(levels.shape[0] <= MAX_DEPTH, "{0} is too deep for sums in int32", levels)  # type: ignore[operator]
    same_size(x.shape[-1], levels.shape[0], f"the inner sizes of {x} and {levels}")
    for vector, size in zip((factors, scales), levels.shape):
        require(vector.element == FLOAT32 and vector.shape == (size,), "expected {0} floats, found {1}", size, vector)
    return row_scaled_dense(x, levels, scales, factors)
