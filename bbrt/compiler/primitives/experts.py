"""Products with one of several experts, whose weights lie side by side. A run chooses it, and reads no other."""

from __future__ import annotations

from bbrt.compiler.ir.building import Lazy, primitive
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.packing import PANEL, panels
from bbrt.compiler.primitives.products import matmul, product_kernel, swap_last_axes
from bbrt.compiler.primitives.views import slice_axis


def _type(x: Value, weights: Value, bias: Value, **_: Dim) -> Type:
    return Type(FLOAT32, (*x.shape[:-1], bias.size))


def _own_panels(packed: Value, bias: Value, expert: Dim) -> Value:
    count = bias.size // PANEL
    return slice_axis(packed, 0, expert * count, count)


@primitive(_type, lazy=Lazy.READS)
def expert_dense(x: Value, weights: Value, bias: Value, *, expert: Dim) -> Value:
    """`dense` on one expert's columns, which fill whole panels. The bias is that expert's."""
    own = _own_panels(panels(weights), bias, expert)
    return product_kernel("dense.product", _type(x, weights, bias), x, own, bias)


@primitive(_type)
def block_quantized_expert_dense(x: Value, packed: Value, bias: Value, *, expert: Dim, bits: int, header: int) -> Value:
    """The same, for the panels that kernels/products/block_quantized.pyx describes."""
    own = _own_panels(packed, bias, expert)
    return product_kernel("block_quantized.product", _type(x, packed, bias), x, own, bias, bits=bits, header=header)


def expert_product(x: Value, weights: Value, bias: Value, expert: Dim) -> Value:
    """For float32 weights of [experts * outputs, inputs], and the chosen expert's bias."""
    if weights.is_fixed and bias.size % PANEL == 0:
        return expert_dense(x, swap_last_axes(weights), bias, expert=expert)
    return matmul(x, swap_last_axes(slice_axis(weights, 0, expert * bias.size, bias.size))) + bias
