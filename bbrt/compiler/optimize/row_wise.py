"""Which nodes treat each position of an axis by itself, and so can be built again for fewer positions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.graph import Node, Shape, Value
from bbrt.compiler.primitives.block_quantized import block_quantized_dense
from bbrt.compiler.primitives.elementwise import mapped
from bbrt.compiler.primitives.indexing import gathered
from bbrt.compiler.primitives.integers import byte_dense, byte_words, quantized_words
from bbrt.compiler.primitives.normalization import normalize, normalize_rows
from bbrt.compiler.primitives.products import dense
from bbrt.compiler.primitives.quantization import dequantized, quantized
from bbrt.compiler.primitives.reductions import find_extreme, log_softmax, reduce, softmax
from bbrt.compiler.primitives.scaled_rows import row_scaled_dense
from bbrt.compiler.primitives.views import broadcasted, concatenate, reshaped, sliced, transposed

PRODUCTS = (dense, block_quantized_dense, row_scaled_dense, byte_dense)
OperandAxes = Sequence[int | None]


def _before_reshape(before: Shape, after: Shape, axis: int, size: Dim) -> OperandAxes | None:
    inner = dims.product(after[axis + 1 :])
    for candidate, length in enumerate(before):
        if length == size and dims.product(before[candidate + 1 :]) == inner:
            return [candidate]
    return (
        [0] if before and before[0] == dims.product(after[: axis + 1]) and dims.product(before[1:]) == inner else None
    )


def operand_axes(node: Node, axis: int, size: Dim) -> OperandAxes | None:
    """For each input, the axis that becomes this one of the output, if it has one. None if the node mixes positions.

    The axis has `size` positions. Axis 0 may hold several such runs, as where tokens are flattened for a Gemm.
    """
    op, attributes, others = node.op, node.attributes, [None] * (len(node.inputs) - 1)
    alike = [axis] * len(node.inputs)
    if op in (mapped, quantized, dequantized, broadcasted):
        length = node.output.shape[axis]
        return alike if length == size or all(x.shape[axis] in (1, length) for x in node.inputs) else None
    if op in (*PRODUCTS, byte_words, quantized_words):
        return [axis, *others] if axis < node.output.rank - 1 else None
    if op is normalize_rows:
        return [axis, *others] if axis < attributes["axis"] else None
    if op in (normalize, reduce):
        return None if axis in attributes["axes"] else alike
    if op in (sliced, concatenate, softmax, log_softmax, find_extreme):
        return None if axis == attributes["axis"] else alike
    if op is transposed:
        return [attributes["permutation"][axis]]
    if op is reshaped:
        return _before_reshape(node.inputs[0].shape, node.output.shape, axis, size)
    if op is gathered and attributes["axis"] == 0 and axis < node.inputs[1].rank:
        return [None, axis]
    return None


def resized(shape: Shape, sizes: Mapping[int, Dim]) -> Shape:
    return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))


def rebuilt(node: Node, inputs: Sequence[Value], sizes: Mapping[int, Dim]) -> Value:
    """The node's work on other inputs, which give some axes of its output these sizes."""
    attributes = node.attributes
    if node.op in (reshaped, broadcasted):
        attributes = {"shape": resized(node.output.shape, sizes)}
    result: Value = node.op(*inputs, **attributes)
    return result
