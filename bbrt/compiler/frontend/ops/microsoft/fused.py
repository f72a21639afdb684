"""The fused operators of com.microsoft, taken apart again: bbrt's own fusion then does the same job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bbrt.compiler.frontend.lower import apply_operator
from bbrt.compiler.frontend.ops.standard.activations import Gelu, Swish
from bbrt.compiler.frontend.ops.standard.normalization import LayerNormalization, RMSNormalization
from bbrt.compiler.frontend.ops.standard.products import Gemm
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require, same_shape
from bbrt.compiler.ir.elements import FLOAT32, INT32
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import cast, clip, equal, sqrt, widened
from bbrt.compiler.primitives.indexing import arange, gather
from bbrt.compiler.primitives.normalization import moments
from bbrt.compiler.primitives.products import matmul, swap_last_axes
from bbrt.compiler.primitives.reductions import reduce_sum
from bbrt.compiler.primitives.views import full, move_axis, reshape
from bbrt.errors import ModelError

DOMAIN = "com.microsoft"
EPSILON = 1e-12
# The activations that can follow a product, and the names of their parameters in order.
ACTIVATIONS: dict[str, tuple[str, ...]] = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "Softplus": (),
    "Softsign": (),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "ScaledTanh": ("alpha", "beta"),
    "ParametricSoftplus": ("alpha", "beta"),
}


@operator(name="Gelu", domain=DOMAIN)
def MicrosoftGelu(x: Value) -> Value:
    return Gelu(x)


@operator(domain=DOMAIN)
def BiasGelu(x: Value, bias: Value) -> Value:
    return Gelu(x + bias)


@operator(domain=DOMAIN)
def FastGelu(x: Value, bias: Value | None = None) -> Value:
    return Gelu(x + bias if bias else x, approximate="tanh")


@operator(domain=DOMAIN)
def QuickGelu(x: Value, *, alpha: float = 1.702) -> Value:
    return Swish(x, alpha=alpha)


@operator  # ONNX Runtime puts this one in the default domain
def SimplifiedLayerNormalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = FLOAT32, outputs: int
) -> list[Value]:
    y = RMSNormalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    if outputs == 1:
        return [y]
    _, mean_square = moments(widened(x), tuple(range(axis % x.rank, x.rank)), centred=False)
    return [y, cast(1 / sqrt(mean_square + epsilon), stash_type)]


@operator(domain=DOMAIN)
def SkipLayerNormalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = EPSILON,
    outputs: int,
) -> list[Value]:
    total = (x + bias if bias else x) + skip
    return [
        *LayerNormalization(total, gamma, beta, axis=-1, epsilon=epsilon, stash_type=FLOAT32, outputs=outputs),
        total,
    ][:outputs]


@operator(domain=DOMAIN)
def SkipSimplifiedLayerNormalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = EPSILON, outputs: int
) -> list[Value]:
    total = (x + bias if bias else x) + skip
    y, *inverse = SimplifiedLayerNormalization(total, gamma, epsilon=epsilon, outputs=outputs)
    return [y, full((*total.shape[:-1], 1), 0, FLOAT32), *inverse, total][:outputs]


@operator(domain=DOMAIN)
def EmbedLayerNormalization(
    input_ids: Value,
    segment_ids: Value | None = None,
    word_embedding: Value | None = None,
    position_embedding: Value | None = None,
    segment_embedding: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = EPSILON,
    mask_index_type: int = 1,
) -> list[Value]:
    if not (word_embedding and position_embedding and gamma):
        raise ModelError("it needs word and position embeddings, and gamma")
    require(input_ids.rank == 2, "expected input_ids of shape [batch, tokens], found {0}", input_ids)
    require((segment_ids is None) == (segment_embedding is None), "segment ids and embeddings must come together")
    require(mask_index_type in (0, 1), "mask_index_type must be 0 or 1, not {0}", mask_index_type)
    total = gather(word_embedding, input_ids, axis=0)
    total = total + gather(position_embedding, position_ids or arange(0, input_ids.shape[1], 1), axis=0)
    if segment_ids and segment_embedding:
        total = total + gather(segment_embedding, segment_ids, axis=0)
    lengths = full(input_ids.shape[:1], 0, INT32)
    if mask:
        same_shape(mask.shape, input_ids.shape, "the shapes of the mask and input_ids")
        lengths = reshape(reduce_sum(cast(equal(mask, 1), INT32), [1]), lengths.shape)
    return [
        *LayerNormalization(total, gamma, beta, axis=-1, epsilon=epsilon, stash_type=FLOAT32, outputs=1),
        lengths,
        total,
    ]


@operator(domain=DOMAIN)
def FusedMatMul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, batch: int, matrix: int) -> Value:
        x = move_axis(x, 0, -2) if batch else x
        return swap_last_axes(x) if matrix and x.rank > 1 else x

    y = matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


def _activated(x: Value, name: str, **parameters: float) -> Value:
    require(name == "" or name in ACTIVATIONS, "the activation {0} is not supported", repr(name))
    return apply_operator(name, x, **parameters)[0] if name else x  # type: ignore[arg-type]


@operator(domain=DOMAIN)
def FusedGemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    y = Gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(y, activation, **{name: number for name, number in given.items() if number is not None})


@operator(domain=DOMAIN)
def FusedConv(
    x: Value,
    w: Value,
    b: Value | None = None,
    z: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    y = apply_operator("Conv", x, w, b, **window)[0]
    y = y + z if z else y
    if activation == "Clip":
        require(len(activation_params) == 2, "Clip takes two activation_params, not {0}", len(activation_params))
        return clip(y, *activation_params)
    return _activated(y, activation, **dict(zip(ACTIVATIONS.get(activation, ()), activation_params)))
