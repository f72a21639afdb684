"""Products in int8 whose rows are scaled one by one as they come, so that no row's result depends on another."""

from __future__ import annotations

import numpy as np

from bbrt.compiler.ir.building import primitive
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import FLOAT32, INT32
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.integers import byte_dense, words_type
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.views import full
from bbrt.kernels.products.byte_tile import LARGEST_QUICK_WEIGHT
from bbrt.kernels.products.scaled_rows import ZERO_LEVEL

MIN_DEPTH = 64  # a shorter sum saves less than scaling its result costs
MIN_COLUMNS = 32  # and fewer columns save less than quantising their row does
MAX_DEPTH = 2**31 // (255 * 128)  # a deeper sum could overflow int32


def suits_bytes(depth: int, columns: int) -> bool:
    return MIN_DEPTH <= depth <= MAX_DEPTH and columns >= MIN_COLUMNS


def levels_of(weights: np.ndarray, axis: int, top: int = LARGEST_QUICK_WEIGHT) -> tuple[np.ndarray, np.ndarray]:
    """Finite weights as int8 from -top to top, and a scale for each place along `axis`."""
    others = tuple(each for each in range(weights.ndim) if each != axis)
    largest = np.abs(weights).max(others, keepdims=True).astype(np.float32)
    scales = np.maximum(largest / top, np.finfo(np.float32).smallest_normal)
    scales[largest == 0] = 1  # or products with it would be denormal, and slow
    return np.rint(weights / scales).astype(np.int8), scales.ravel()


def _type(x: Value, levels: Value, *others: Value) -> Type:
    return Type(FLOAT32, (*x.shape[:-1], levels.shape[1]))


@primitive(_type)
def row_scaled_dense(x: Value, levels: Value, scales: Value, factors: Value) -> Value:
    """About (x * factors) @ (levels * scales), for a constant int8 matrix and constant vectors."""
    types = {"words": words_type(x), "scales": Type(FLOAT32, (*x.shape[:-1], 1))}
    words, row_scales = kernel("scaled_rows.quantize", types, x=x, factors=factors)
    vectors = full(scales.shape, 0, FLOAT32), scales, full(scales.shape, 0, INT32)
    sums = byte_dense(words, levels, *vectors, constant(1, FLOAT32), constant(ZERO_LEVEL, FLOAT32), element=FLOAT32)
    return sums * row_scales  # type: ignore[no-any-return]
