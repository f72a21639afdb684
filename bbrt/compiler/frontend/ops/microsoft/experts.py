"""Mixtures of experts. Tokens are grouped by expert, and a loop visits only the experts that some token chose."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from bbrt.compiler.frontend.ops.microsoft.fused import DOMAIN
from bbrt.compiler.frontend.ops.standard.activations import Gelu, Relu, Swish
from bbrt.compiler.frontend.ops.standard.indexing import ScatterElements, ScatterND
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import fixed_size, require, require_choice, same_shape, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT32, FLOATS, INT64, UINT8
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.control import loop
from bbrt.compiler.primitives.elementwise import cast, clip, equal, minimum, where
from bbrt.compiler.primitives.experts import expert_product
from bbrt.compiler.primitives.indexing import arange, gather, nonzero, take_along_axis
from bbrt.compiler.primitives.lazy_weights import Packing, dequantize_blocks
from bbrt.compiler.primitives.ordering import argsort, cumulative
from bbrt.compiler.primitives.quantization import bit_fields
from bbrt.compiler.primitives.reductions import reduce_sum, softmax
from bbrt.compiler.primitives.sizes import sizes_of
from bbrt.compiler.primitives.views import along, full, reshape, slice_axis, stack
from bbrt.errors import ModelError

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "identity": lambda x: x,
    "relu": Relu,
    "gelu": lambda x: Gelu(x, approximate="tanh"),
    "silu": lambda x: Swish(x, alpha=1.0),
}


class Layer(NamedTuple):
    """Every expert's float32 weights as [experts * outputs, inputs], and its biases as [experts * outputs]."""

    weights: Value
    biases: Value
    outputs: int

    def __call__(self, x: Value, expert: Dim) -> Value:
        biases = slice_axis(self.biases, 0, expert * self.outputs, self.outputs)
        return expert_product(x, self.weights, biases, expert)


def _layer(weights: Value, biases: Value | None, experts: int) -> Layer:
    rows = fixed_size(weights.shape[0], "the size of the experts' weights")
    biases = cast(biases, FLOAT32) if biases else full([rows], 0, FLOAT32)
    same_size(biases.size, rows, "the counts of biases found and needed")
    return Layer(weights, reshape(biases, [rows]), rows // experts)


def _rows(x: Value, router: Value) -> tuple[Value, int]:
    """The tokens as float32 rows, and the number of experts."""
    require(x.rank in (2, 3) and x.element in FLOATS, "expected tokens of floats, of rank 2 or 3, found {0}", x)
    require(router.rank == 2, "expected router_probs of shape [tokens, experts], found {0}", router)
    tokens = same_size(dims.product(x.shape[:-1]), router.shape[0], "the counts of tokens and of the router's rows")
    experts = fixed_size(router.shape[1], "the number of experts")
    require(experts > 0, "there are no experts")
    return reshape(cast(x, FLOAT32), (tokens, fixed_size(x.shape[-1], "the hidden size"))), experts


def _best(scores: Value, count: int) -> Value:
    """Each token's experts. Of two that tie, ONNX Runtime takes the later."""
    experts = scores.shape[1]
    require(count > 0, "k must be positive, but is {0}", count)
    backwards = gather(scores, arange(experts - 1, experts, -1), axis=1)
    return tensor_of(experts - 1) - argsort(backwards, axis=1, descending=True, count=count)


def _normalized(shares: Value) -> Value:
    total = reduce_sum(shares, [1])
    return shares / where(equal(total, 0), 1, total)


def _activated(
    hidden: Value,
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,  # ONNX Runtime on a CPU routes in the same way with it and without
) -> Value:
    require_choice("activation_type", activation_type, (*ACTIVATIONS, "swiglu"))
    if activation_type != "swiglu":
        return ACTIVATIONS[activation_type](hidden)
    require(swiglu_fusion == 1, "swiglu_fusion must be 1, as in ONNX Runtime on a CPU")
    require(not swiglu_limit_after_activation, "swiglu_limit_after_activation must be 0, as in ONNX Runtime on a CPU")
    require(hidden.shape[1] % 2 == 0, "SwiGLU needs pairs, but the first layer has {0} outputs", hidden.shape[1])
    gate, linear = (slice_axis(hidden, 1, first, hidden.shape[1] // 2, 2) for first in (0, 1))
    gate, linear = minimum(gate, swiglu_limit), clip(linear, -swiglu_limit, swiglu_limit)
    return Swish(gate, alpha=activation_alpha) * (linear + activation_beta)


def _mixture(x: Value, chosen: Value, shares: Value, experts: int, network: Callable[[Value, Dim], Value]) -> Value:
    """The sum of each row's results from its `chosen` experts, weighted by `shares`. Both are [rows, k]."""
    choices, shares = (reshape(each, [each.size]) for each in (chosen, shares))
    order = argsort(choices)
    tokens, shares = order / tensor_of(chosen.shape[1]), gather(shares, order, axis=0)
    counts = ScatterElements(full([experts], 0, INT64), choices, full(choices.shape, 1, INT64), reduction="add")
    starts = cumulative(counts, axis=0, operation="sum", exclusive=True)
    busy = along(nonzero(counts), 0, 1)
    groups = gather(stack([arange(0, experts), starts, counts], 1), busy, axis=0)

    def visit(index: Value, going: Value, total: Value) -> list[Value]:
        expert, start, count = sizes_of(gather(groups, index, axis=0), 0, dims.MAX_AXIS)
        rows = slice_axis(tokens, 0, start, count)
        y = network(gather(x, rows, axis=0), expert) * along(slice_axis(shares, 0, start, count), 0, 2)
        return [going, ScatterND(total, along(rows, 0, 2), y, reduction="add")]

    return loop(tensor_of(busy.size), None, [full(x.shape, 0, FLOAT32)], visit)[0]


def _network(first: Layer, second: Layer, attributes: dict[str, Any]) -> Callable[[Value, Dim], Value]:
    return lambda rows, expert: second(_activated(first(rows, expert), **attributes), expert)


def _refuse_third_layer(weights: Value | None) -> None:
    require(weights is None, "it cannot have fc3 weights, as in ONNX Runtime on a CPU")


def _inner_size(second_layer: Dim, experts: int, hidden: Dim) -> int:
    """From the count of the second layer's weights, since older files name the two axes in the other order."""
    return fixed_size(second_layer // dims.maximum(experts * hidden, 1), "the experts' inner size")


def _as_matrix(weights: Value, experts: int, columns: Dim) -> Value:
    fits = dims.less(0, columns) and dims.equal(weights.size % dims.maximum(experts * columns, 1), 0)
    require(fits, "the weights {0} are not rows of {1} for each of {2} experts", weights, columns, experts)
    return reshape(weights, (weights.size // columns, columns))


@operator(domain=DOMAIN)
def MoE(
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_bias: Value | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **activation: Any,
) -> Value:
    _refuse_third_layer(fc3_weights)
    rows, experts = _rows(x, router_probs)
    inner = _inner_size(fc2_weights.size, experts, rows.shape[1])
    first = _layer(_as_matrix(cast(fc1_weights, FLOAT32), experts, rows.shape[1]), fc1_bias, experts)
    second = _layer(_as_matrix(cast(fc2_weights, FLOAT32), experts, inner), fc2_bias, experts)
    probabilities = softmax(cast(router_probs, FLOAT32), axis=1)
    chosen = _best(probabilities, k)
    shares = take_along_axis(probabilities, chosen, axis=1)
    shares = _normalized(shares) if normalize_routing_weights else shares
    y = _mixture(rows, chosen, shares, experts, _network(first, second, activation))
    return cast(reshape(y, x.shape), x.element)


def _dequantized(
    levels: Value, scales: Value | None, zeros: Value | None, bits: int, depth: int, experts: int
) -> Value:
    """Scales are per row, or per block of a row. Zero points are packed along their last axis."""
    if scales is None or scales.rank not in (2, 3) or levels.element != UINT8:
        raise ModelError(f"expected weights of uint8 and scales of rank 2 or 3, found {levels} and {scales}")
    require(depth * bits % 8 == 0, "rows of {0} weights do not fill whole bytes", depth)
    levels = _as_matrix(levels, experts, depth * bits // 8)
    blocks = fixed_size(scales.shape[2], "the number of blocks") if scales.rank == 3 else 1
    require(blocks > 0 and depth % blocks == 0, "a row of {0} weights does not divide into {1} blocks", depth, blocks)
    shape = (levels.shape[0], blocks)
    same_size(scales.size, dims.product(shape), "the counts of scales found and needed")
    if zeros:
        count = scales.shape[-1]
        same_shape(zeros.shape, (*scales.shape[:-1], dims.ceiling_divide(count * bits, 8)), "the zero points' shapes")
        zeros = reshape(slice_axis(bit_fields(zeros, bits), -1, 0, count), shape)
    zeros = zeros or constant(2 ** (bits - 1), FLOAT32)
    packing = Packing(bits, depth)
    return dequantize_blocks(levels, reshape(scales, shape), zeros, blocks=(1, depth // blocks), packing=packing)


@operator(domain=DOMAIN)
def QMoE(
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_scales: Value | None,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_scales: Value | None = None,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_scales: Value | None = None,
    fc3_bias: Value | None = None,
    fc1_zeros: Value | None = None,
    fc2_zeros: Value | None = None,
    fc3_zeros: Value | None = None,
    router_weights: Value | None = None,
    *float_scales: Value | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,  # the shape of the scales tells it
    weights_prepacked: int = -1,  # on a CPU, every layout is the plain one
    accuracy_level: int = 0,  # the least precision allowed, and float32 meets them all
    **activation: Any,
) -> Value:
    _refuse_third_layer(fc3_weights)
    require(quant_type == "int" and not any(float_scales), "quant_type must be 'int', as in ONNX Runtime on a CPU")
    first_bits, second_bits = (bits or expert_weight_bits for bits in (fc1_expert_weight_bits, fc2_expert_weight_bits))
    require({first_bits, second_bits} <= {2, 4, 8}, "the experts' weights must have 2, 4 or 8 bits")
    rows, experts = _rows(x, router_probs)
    hidden = fixed_size(rows.shape[1], "the hidden size")
    inner = _inner_size(fc2_weights.size * 8 // second_bits, experts, hidden)
    first = _layer(_dequantized(fc1_weights, fc1_scales, fc1_zeros, first_bits, hidden, experts), fc1_bias, experts)
    second = _layer(_dequantized(fc2_weights, fc2_scales, fc2_zeros, second_bits, inner, experts), fc2_bias, experts)
    logits = cast(router_probs, FLOAT32)
    chosen = _best(logits, k)
    if router_weights:
        same_shape(router_weights.shape, logits.shape, "the shapes of router_weights and router_probs")
        shares = take_along_axis(cast(router_weights, FLOAT32), chosen, axis=1)
        shares = _normalized(shares) if normalize_routing_weights else shares
    else:  # ONNX Runtime then normalises whatever the attribute says
        shares = softmax(take_along_axis(logits, chosen, axis=1), axis=1)
    y = _mixture(rows, chosen, shares, experts, _network(first, second, activation))
    return cast(reshape(y, x.shape), x.element)
