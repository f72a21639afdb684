"""Matrix products."""

from __future__ import annotations

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import Lazy, made_by, options, primitive
from bbrt.compiler.ir.checks import broadcast_shapes, require, same_element, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import BFLOAT16, FLOAT16, FLOAT32, UINT32
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import cast, where, widened
from bbrt.compiler.primitives.epilogue_steps import Activation
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.packing import exact_bfloat_panels, float16_panels, pack_words, padded_to_panels, panels
from bbrt.compiler.primitives.views import full, move_axis, reshape, transposed, with_rank
from bbrt.program import dtype_of

MIN_BFLOAT_DEPTH = 16  # on shorter rows, converting them takes longer than it saves
BFLOAT_BITS = -16  # how block_quantized.pyx tells bfloat16 weights from float16 ones
MAX_NARROWED_ROWS = 4  # these wait for memory; with 6 to 16 rows, widening the weights costs up to a quarter more
LARGEST_BIAS = 256  # a sum that starts from its bias rounds each term to the bias's precision, here 3e-5


def swap_last_axes(x: Value) -> Value:
    return move_axis(x, -1, -2)


def _late_biases(bias: Value) -> np.ndarray:
    """Which must be added after their sums: large ones, and denormals, which would slow each step on Intel CPUs."""
    sizes = np.abs(0.0 if bias.constant is None else bias.constant)
    return (sizes >= LARGEST_BIAS) | ((sizes > 0) & (sizes < np.finfo(np.float32).smallest_normal))


def product_kernel(name: str, result: Type, x: Value, weights: Value, bias: Value, **own: object) -> Value:
    """Calls a kernel on the tile, with its `own` further arguments, and as yet with no addend or activation."""
    if (late := _late_biases(bias)).any():
        early = where(constant(late), 0, bias)
        return product_kernel(name, result, x, weights, early, **own) + where(constant(late), bias, 0)
    bias, none = padded_to_panels(bias), constant(0, FLOAT32)
    return kernel(name, result, x=x, weights=weights, bias=bias, addend=none, activation=Activation(), **own)


def suits_bfloats(x: Value) -> bool:
    return options().precision == "bf16" and isinstance(x.shape[-1], int) and x.shape[-1] >= MIN_BFLOAT_DEPTH


def bfloat_operands(x: Value, weights: Value) -> tuple[Value, Value]:
    """Rows and packed weights, both as words of two bfloat16s."""
    words = kernel("low_precision_rows.bfloats", Type(UINT32, (*x.shape[:-1], (x.shape[-1] + 1) // 2)), x=x)
    return words, panels(weights, _pack_bfloats)


def _pack_bfloats(weights: np.ndarray) -> np.ndarray:
    return pack_words(weights.astype(dtype_of(BFLOAT16)))


def _dense_type(x: Value, weights: Value, bias: Value) -> Type:
    return Type(FLOAT32, (*x.shape[:-1], weights.shape[1]))


@primitive(_dense_type, lazy=Lazy.READS)
def dense(x: Value, weights: Value, bias: Value) -> Value:
    """x @ weights + bias in float32, for a constant matrix (which may be float16) and a constant vector."""
    result = _dense_type(x, weights, bias)
    if suits_bfloats(x):
        return product_kernel("low_precision.dense_bfloats", result, *bfloat_operands(x, weights), bias)
    if weights.element == FLOAT16:
        return product_kernel("block_quantized.product", result, x, float16_panels(weights), bias, bits=16, header=0)
    rows = dims.product(x.shape[:-1])
    if isinstance(rows, int) and rows <= MAX_NARROWED_ROWS and (narrowed := exact_bfloat_panels(weights)):
        return product_kernel("block_quantized.product", result, x, narrowed, bias, bits=BFLOAT_BITS, header=0)
    return product_kernel("dense.product", result, x, panels(weights), bias)


def _product_type(a: Value, b: Value) -> Type:
    return Type(a.element, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))


@primitive(_product_type)
def product(a: Value, b: Value) -> Value:
    """For operands of one rank, at least 2, and of a type that kernels compute in."""
    return kernel("matmul.product", _product_type(a, b), a=a, b=b)


def _is_weights(value: Value) -> bool:
    is_matrix = all(size == 1 for size in value.shape[:-2])
    return value.is_fixed and value.element == FLOAT32 and is_matrix


def _times_weights(x: Value, weights: Value) -> Value:
    matrix = reshape(weights, weights.shape[-2:])
    return dense(with_rank(x, weights.rank), matrix, full(matrix.shape[1:], 0, FLOAT32))


def matmul(a: Value, b: Value) -> Value:
    """With NumPy's meaning."""
    element = same_element(a, b)
    require(a.rank > 0 and b.rank > 0, "expected operands of rank 1 or more, found {0} and {1}", a, b)
    if b.rank == 1:
        y = matmul(a, reshape(b, (b.size, 1)))
        return reshape(y, y.shape[:-1])
    if a.rank == 1:
        y = matmul(reshape(a, (1, a.size)), b)
        return reshape(y, (*y.shape[:-2], y.shape[-1]))
    same_size(a.shape[-1], b.shape[-2], f"the inner sizes of {a} and {b}")
    a, b = widened(a), widened(b)
    if _is_weights(b):
        y = _times_weights(a, b)
    elif _is_weights(a) and (b.shape[-1] == 1 or made_by(b, transposed)):
        y = swap_last_axes(_times_weights(swap_last_axes(b), swap_last_axes(a)))
    else:
        y = product(with_rank(a, b.rank), with_rank(b, a.rank))
    return cast(y, element)
