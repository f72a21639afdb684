"""com.microsoft's operators on weights that are quantised in blocks."""

from __future__ import annotations

import numpy as np

from bbrt.chain_functions import Function
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import checked_axis, require, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import FLOAT32, FLOATS, INT32, INT64, UINT8
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.elementwise import apply, cast, clip, equal, where
from bbrt.compiler.primitives.indexing import gather
from bbrt.compiler.primitives.lazy_weights import Packing, dequantize_blocks
from bbrt.compiler.primitives.products import matmul, swap_last_axes
from bbrt.compiler.primitives.quantization import bit_fields, dequantize, spread
from bbrt.compiler.primitives.views import broadcast_to, full, replaced, reshape, slice_axis


def _first_fields(packed: Value, bits: int, count: dims.Dim) -> Value:
    same_size(packed.shape[-1], dims.ceiling_divide(count, 8 // bits), "the counts of bytes found and needed")
    return slice_axis(bit_fields(packed, bits), -1, 0, count)


def _shaped(x: Value, shape: tuple[int, ...], what: str) -> Value:
    same_size(x.size, dims.product(shape), f"the counts of {what} found and needed")
    return reshape(x, shape)


@operator(domain="com.microsoft")
def MatMulNBits(
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # the least precision allowed, and float32 meets them all
    weight_prepacked: int = 0,
) -> Value:
    require(bits in (2, 4, 8), "bits must be 2, 4 or 8, not {0}", bits)
    require(block_size >= 16 and block_size.bit_count() == 1, "block_size cannot be {0}", block_size)
    require(not weight_prepacked, "weights that are prepacked for another runtime are not supported")
    require(a.rank > 0 and a.element in FLOATS and b.element == UINT8, "cannot multiply {0} by {1}", a, b)
    same_size(a.shape[-1], K, "the input's last size and K")
    x, blocks = cast(a, FLOAT32), -(-K // block_size)
    bias = _shaped(cast(bias, FLOAT32), (N,), "biases") if bias else None
    if b.size == 0:
        return cast(broadcast_to(bias or constant(0, FLOAT32), (*a.shape[:-1], N)), a.element)
    b = _shaped(b, (N, blocks, block_size * bits // 8), "bytes")
    scales = _shaped(cast(scales, FLOAT32), (N, blocks), "scales")
    if zeros is not None and zeros.element == UINT8:
        zeros = _first_fields(_shaped(zeros, (N, -(-blocks * bits // 8)), "zero points"), bits, blocks)
    zeros = (
        _shaped(cast(zeros, FLOAT32), (N, blocks), "zero points")
        if zeros
        else full((N, blocks), 2 ** (bits - 1), FLOAT32)
    )
    fields = reshape(b, (N, b.size // N))
    if groups is not None and not np.array_equal(groups.constant, np.arange(K) // block_size):  # type: ignore[arg-type]
        require(groups.rank == 1 and dims.at_most(K, groups.size), "g_idx, {0}, is shorter than K", groups)
        scales, zeros = (gather(each, slice_axis(groups, 0, 0, K), axis=1) for each in (scales, zeros))
        block_size = 1
    weights = dequantize_blocks(fields, scales, zeros, blocks=(1, block_size), packing=Packing(bits, K))
    y = matmul(x, swap_last_axes(weights))
    return cast(y + bias if bias else y, a.element)


@operator(domain="com.microsoft")
def GatherBlockQuantized(
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    """Gathers first, so that only what is picked is dequantised. An index that is out of range gives zeros."""
    gather_axis, quantize_axis = checked_axis(gather_axis, data.rank), checked_axis(quantize_axis, data.rank)
    packed = data.element == UINT8 and bits != 8
    require(not packed or (bits in (2, 4) and gather_axis < data.rank - 1), "cannot gather {0}-bit fields so", bits)
    require(scales.rank == data.rank, "the scales {0} must have the rank of {1}", scales, data)
    require(indices.element in (INT32, INT64), "expected integer indices, found {0}", indices)
    indices, count = cast(indices, INT64), tensor_of(np.array(data.shape[gather_axis], object), INT64)
    usable = clip(indices, -count, count - 1)
    rows = apply(Function.FLOORED_REMAINDER, usable, count)
    integers = gather(data, rows, axis=gather_axis)
    if packed:
        integers = bit_fields(integers, bits)

    def picked(parameter: Value, unpacks: bool = False) -> Value:
        require(parameter.rank == scales.rank, "expected zero points of the scales' rank, found {0}", parameter)
        positions = rows / block_size if quantize_axis == gather_axis and block_size else rows
        parameter = gather(parameter, positions * int(parameter.shape[gather_axis] != 1), axis=gather_axis)
        if unpacks:
            parameter = _first_fields(parameter, bits, scales.shape[-1])
        if quantize_axis == gather_axis or not block_size:
            return parameter
        axis = quantize_axis + (indices.rank - 1) * (quantize_axis > gather_axis)
        parameter = broadcast_to(parameter, replaced(integers.shape, axis, parameter.shape[axis]))
        return spread(parameter, integers, axis, block_size)

    zero = picked(zeros, packed) if zeros else constant(2 ** (bits - 1) * (data.element == UINT8), FLOAT32)
    y = dequantize(integers, picked(scales), zero)
    valid = reshape(equal(usable, indices), (*indices.shape, *[1] * (data.rank - gather_axis - 1)))
    return cast(where(valid, y, 0), scales.element)
