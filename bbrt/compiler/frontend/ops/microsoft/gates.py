"""Gates and hyper-connections, which com.microsoft fuses and bbrt takes apart again."""

from __future__ import annotations

from bbrt.compiler.frontend.ops.microsoft.fused import DOMAIN
from bbrt.compiler.frontend.ops.standard.activations import Swish
from bbrt.compiler.frontend.ops.standard.arithmetic import Sign
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, require_choice, same_shape, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.elementwise import absolute, cast, maximum, sigmoid, sqrt
from bbrt.compiler.primitives.normalization import normalize
from bbrt.compiler.primitives.products import matmul, swap_last_axes
from bbrt.compiler.primitives.reductions import reduce_sum
from bbrt.compiler.primitives.views import broadcast_to, reshape

SMALLEST_AGREEMENT = 1e-6  # EngramGate's, by its schema


def _in_groups(x: Value, groups: Dim) -> Value:
    """[..., groups * size] as float32 [..., groups, size]."""
    require(x.rank > 0 and dims.less(0, groups), "{0} cannot be split into {1} groups", x, groups)
    size = x.shape[-1] // dims.maximum(groups, 1)
    require(dims.equal(groups * size, x.shape[-1]), "a size of {0} does not divide into {1}", x.shape[-1], groups)
    return reshape(cast(x, FLOAT32), (*x.shape[:-1], groups, size))


def _branches(x: Value, num_branches: int) -> Value:
    """Float32 [..., branches, size]. With `num_branches`, `x` has those two axes as one."""
    require(num_branches or x.rank >= 2, "expected [..., branches, size], found {0}", x)
    return _in_groups(x, num_branches) if num_branches else cast(x, FLOAT32)


def _normalized(x: Value, scale: Value | None, epsilon: float) -> Value:
    """By the root mean square of the last axis. The scale covers that axis, or the last two."""
    y = normalize(cast(x, FLOAT32), axes=(x.rank - 1,), epsilon=epsilon, centred=False)
    if scale is None:
        return y
    rows = _in_groups(reshape(scale, [scale.size]), scale.size // dims.maximum(x.shape[-1], 1))
    same_size(rows.shape[1], x.shape[-1], "the sizes of a scale and of what it scales")
    return y * broadcast_to(rows, x.shape[-2:]) if rows.shape[0] != 1 else y * rows


@operator(domain=DOMAIN)
def GatedRMSNorm(x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5) -> Value:
    require_choice("activation", activation, ("silu", "swish", "sigmoid"))
    require(x.rank > 0 and scale.rank == 1, "expected rows and a vector of scales, found {0} and {1}", x, scale)
    shape = same_shape(x.shape, gate.shape, "the shapes of the input and the gate")
    rows, gate = (_in_groups(each, shape[-1] // dims.maximum(scale.size, 1)) for each in (x, gate))
    y = _normalized(rows, scale, epsilon) * (sigmoid(gate) if activation == "sigmoid" else Swish(gate, alpha=1.0))
    return cast(reshape(y, shape), x.element)


@operator(domain=DOMAIN)
def GatedAdd(x: Value, y: Value, gate: Value, gate_weight: Value | None = None) -> Value:
    shape = same_shape(x.shape, y.shape, "the shapes of the terms")
    gate = sigmoid(matmul(gate, gate_weight)) if gate_weight else gate
    same_shape(gate.shape, (*shape[:-1], 1), "the gate's shape and that of one number for each row")
    return x + y * gate


@operator(domain=DOMAIN)
def ScaledSiLU(x: Value, scale: Value | None = None, *, alpha: float = 1.0) -> Value:
    factor = cast(scale, FLOAT32) if scale else constant(alpha, FLOAT32)
    same_size(factor.size, 1, "the number of scales and 1")
    return cast(Swish(cast(x, FLOAT32) * reshape(factor, ()), alpha=1.0), x.element)


@operator(domain=DOMAIN)
def EngramGate(
    key: Value,
    query: Value,
    value: Value,
    key_norm_scale: Value,
    query_norm_scale: Value,
    conv_norm_scale: Value | None = None,
    *,
    epsilon: float = 1e-5,
) -> list[Value]:
    require(key.rank == 4, "expected keys of shape [batch, tokens, branches, size], found {0}", key)
    batch, tokens, _, size = same_shape(key.shape, query.shape, "the shapes of the keys and queries")
    same_shape(value.shape, (batch, tokens, size), "the values' shape and that of one branch")
    products = _normalized(key, key_norm_scale, epsilon) * _normalized(query, query_norm_scale, epsilon)
    agreement = reduce_sum(products, [3]) / sqrt(cast(tensor_of(size), FLOAT32))
    gate = sigmoid(Sign(agreement) * sqrt(maximum(absolute(agreement), SMALLEST_AGREEMENT)))
    y = gate * reshape(cast(value, FLOAT32), (batch, tokens, 1, size))
    results = [y, _normalized(y, conv_norm_scale, epsilon)] if conv_norm_scale else [y]
    return [cast(result, key.element) for result in results]


@operator(domain=DOMAIN)
def BranchwiseRMSNorm(x: Value, scale: Value | None = None, *, num_branches: int = 0, epsilon: float = 1e-5) -> Value:
    return cast(reshape(_normalized(_branches(x, num_branches), scale, epsilon), x.shape), x.element)


def _mix(mix: Value, branches: Value) -> Value:
    """A weight for each of the branches, or for each of their elements, in their shape."""
    weights = cast(mix, FLOAT32) if mix.rank == branches.rank else _in_groups(mix, branches.shape[-2])
    return broadcast_to(weights, branches.shape)


@operator(domain=DOMAIN)
def HyperConnectionPreMix(
    streams: Value, pre_mix: Value, *, num_branches: int = 0, reduction_scale: float = 1.0
) -> Value:
    branches = _branches(streams, num_branches)
    y = reduce_sum(branches * _mix(pre_mix, branches), [-2]) * reduction_scale
    return cast(reshape(y, (*y.shape[:-2], y.shape[-1])), streams.element)


@operator(domain=DOMAIN)
def HyperConnectionPostMix(
    streams: Value, block_output: Value, post_mix: Value, stream_mix: Value | None = None, *, num_branches: int = 0
) -> Value:
    branches = _branches(streams, num_branches)
    *rows, count, size = branches.shape
    same_shape(block_output.shape, (*rows, size), "the shape of block_output and that of one branch")
    if stream_mix:
        same_shape(stream_mix.shape, (*rows, count, count), "the shape of stream_mix and what the branches need")
        branches = matmul(swap_last_axes(cast(stream_mix, FLOAT32)), branches)
    y = branches + _mix(post_mix, branches) * _in_groups(block_output, 1)
    return cast(reshape(y, streams.shape), streams.element)
