"""MatMulBnb4, whose weights are 4-bit codes for the numbers of a table, as the bitsandbytes library stores them."""

from __future__ import annotations

from bbrt.compiler.frontend.ops.microsoft.fused import DOMAIN
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, require_choice
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import FLOAT32, FLOATS
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.indexing import gather
from bbrt.compiler.primitives.products import matmul, swap_last_axes
from bbrt.compiler.primitives.quantization import bit_fields, spread
from bbrt.compiler.primitives.views import along, reshape, slice_axis

FLOAT4_MAGNITUDES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
NORMAL_FLOAT4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
TABLES = {0: (*FLOAT4_MAGNITUDES, *(-each for each in FLOAT4_MAGNITUDES)), 1: NORMAL_FLOAT4}  # by quant_type


def _first(x: Value, count: dims.Dim, what: str) -> Value:
    require(dims.at_most(count, x.size), "expected {0} " + what + ", found {1}", count, x.size)
    return slice_axis(along(x, 0, 1), 0, 0, count)


@operator(domain=DOMAIN)
def MatMulBnb4(
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    """The blocks run through the flattened [N, K] weights, and a byte's high half comes first."""
    require_choice("quant_type", quant_type, TABLES)
    require(min(K, N) >= 0 and block_size > 0, "K and N must not be negative, and block_size must be positive")
    require(a.element in FLOATS, "expected floats, found {0}", a)
    packed = _first(b, dims.ceiling_divide(N * K, 2), "bytes")
    scales = _first(cast(absmax, FLOAT32), dims.ceiling_divide(N * K, block_size), "scales")
    halves = gather(bit_fields(along(packed, 0, 2), 4), constant([1, 0]), axis=1)
    numbers = gather(constant(TABLES[quant_type], FLOAT32), _first(halves, N * K, "codes"), axis=0)
    weights = reshape(numbers * spread(scales, numbers, 0, block_size), (N, K))
    return cast(matmul(cast(a, FLOAT32), swap_last_axes(weights) if transB else weights), a.element)
