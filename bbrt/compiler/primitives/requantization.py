"""Byte products that write the words which the next one reads."""

from __future__ import annotations

from typing import NamedTuple

from bbrt.compiler.ir.building import primitive
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import FLOAT32, UINT32
from bbrt.compiler.ir.graph import Node, Type, Value
from bbrt.compiler.primitives.integer_convolution import byte_depthwise, depthwise_kernel, window_kernel
from bbrt.compiler.primitives.integers import Levels, byte_dense, byte_kernel, words_type
from bbrt.compiler.primitives.kernels import kernel


class Residual(NamedTuple):
    """Words that join a product once that is rounded to levels of its own. Both scales are in steps of the sum."""

    words: Value
    own_levels: Levels = Levels()
    own_scale: float = 0.0
    scale: float = 0.0
    zero: int = 0


def _steps_type(words: Value, **_: int) -> Type:
    return Type(FLOAT32, (*words.shape[:-1], 4 * words.shape[-1]))


@primitive(_steps_type)
def word_steps(words: Value, *, zero: int) -> Value:
    """Each byte, less the zero point."""
    return kernel("requantized.steps", _steps_type(words), x=words, zero=zero)


def requantized(product: Node, step: float, levels: Levels, residual: Residual | None = None) -> Value:
    """The words of a float32 byte product over `step`. A depthwise one takes no residual."""
    words, weights, bias, scales, starts, scale, zero = product.inputs
    inputs = words, weights, bias / step, scales * scale, starts, constant(1 / step, FLOAT32), zero
    result = words_type(product.output)
    if product.op is byte_depthwise:
        return depthwise_kernel(inputs, result, product.attributes["windows"], levels)
    residual = residual or Residual(constant(0, UINT32))
    own = {"levels": levels, "residual": residual.words, "residual_sum": residual}
    if product.op is byte_dense:
        return byte_kernel("requantized.dense_bytes", inputs, result, **own)
    return window_kernel("requantized.convolve_bytes", inputs, result, product.attributes["windows"], **own)
