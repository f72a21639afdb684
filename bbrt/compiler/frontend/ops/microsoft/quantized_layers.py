"""com.microsoft's transformer and recurrent layers with quantised weights."""

from __future__ import annotations

from typing import Any

from bbrt.compiler.frontend.lower import apply_operator
from bbrt.compiler.frontend.ops.microsoft.attention import attend_projected
from bbrt.compiler.frontend.ops.standard.integer_products import MatMulIntegerToFloat
from bbrt.compiler.frontend.ops.standard.quantization import DequantizeLinear
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.products import swap_last_axes
from bbrt.compiler.primitives.quantization import dequantize
from bbrt.compiler.primitives.views import reshape


@operator(domain="com.microsoft")
def QAttention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    projected = MatMulIntegerToFloat(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return attend_projected(projected, mask_index, past, **attributes)


@operator(domain="com.microsoft")
def QEmbedLayerNormalization(
    ids: Value, segment_ids: Value | None = None, *inputs: Any, **attributes: Any
) -> list[Value]:
    """Then come five tables (words, positions, segments, gamma, beta), the mask, five scales and five zeros."""
    require(len(inputs) == 16, "expected 18 inputs, found {0}", len(inputs) + 2)
    tables = [table and DequantizeLinear(table, *rest) for table, *rest in zip(inputs[:5], inputs[6:11], inputs[11:])]
    return apply_operator(
        "EmbedLayerNormalization", ids, segment_ids, *tables, inputs[5], domain="com.microsoft", outputs=2, **attributes
    )


def _gate_weights(weights: Value, scale: Value, zero: Value | None) -> Value:
    """From [direction, input, gate], with scales per direction or per direction and gate, to LSTM's layout."""
    scale, zero = (
        reshape(each, (each.shape[0], 1, each.size // each.shape[0])) if each.rank else each
        for each in (scale, zero or constant(0, FLOAT32))
    )
    return swap_last_axes(dequantize(weights, scale, zero))


@operator(domain="com.microsoft")
def DynamicQuantizeLSTM(x: Value, w: Value, r: Value, *inputs: Any, **attributes: Any) -> list[Value]:
    """Computes in float32 with the dequantised weights, so the activations are not quantised at all.

    LSTM's five optional inputs come first, then a scale and a zero point for each of `w` and `r`.
    """
    require(len(inputs) == 9, "expected 12 inputs, found {0}", len(inputs) + 3)
    w, r = _gate_weights(w, *inputs[5:7]), _gate_weights(r, *inputs[7:])
    return apply_operator("LSTM", x, w, r, *inputs[:5], outputs=3, **attributes)
