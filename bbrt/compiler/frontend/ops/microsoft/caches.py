"""The forms that GroupQueryAttention's cache takes: whole or a sliding window, and floats or integers.

A cache is [batch, heads, tokens, size]. Counts of tokens are int64 vectors, with an entry for each row of the batch.
"""

from __future__ import annotations

from typing import NamedTuple

from bbrt.chain_functions import Function
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, require_choice, same_shape, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT32, FLOATS, INT8, UINT8
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.caches import written_cache
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.elementwise import apply, cast, less, maximum, minimum, where, widened
from bbrt.compiler.primitives.indexing import arange, following_all_but, take
from bbrt.compiler.primitives.quantization import bit_fields, dequantize, quantize, saturated, steps_of
from bbrt.compiler.primitives.views import along, full, replaced, reshape, slice_axis
from bbrt.errors import ModelError

NIBBLE_ZERO = 8  # what a 4-bit field holds for zero


class Storage(NamedTuple):
    """How keys or values are kept: as they are, or as integers of `bits` that count steps of `scale`."""

    scale: Value | None = None
    bits: int = 0

    def stored(self, x: Value) -> Value:
        if self.scale is None:
            return x
        if self.bits == 8:
            return quantize(x, self.scale, None, INT8)
        fields = saturated(steps_of(cast(x, FLOAT32), self.scale) + NIBBLE_ZERO, 0, 15)
        low, high = (slice_axis(fields, 3, first, x.shape[3] // 2, 2) for first in (0, 1))
        return cast(high * 16 + low, UINT8)

    def restored(self, cache: Value) -> Value:
        if self.scale is None:
            return widened(cache)
        if self.bits == 8:
            return dequantize(cache, self.scale, None)
        return dequantize(bit_fields(cache, 4), self.scale, constant(NIBBLE_ZERO, FLOAT32))


def storage_for(new: Value, quant_type: str, scale: Value | None, bits: int) -> Storage:
    kind = quant_type.upper()
    require_choice("a cache's quant_type", kind, ("NONE", "PER_TENSOR", "PER_CHANNEL"))
    if kind == "NONE":
        return Storage()
    if scale is None:
        raise ModelError("a quantised cache needs k_scale and v_scale")
    require_choice("kv_cache_bit_width", bits, (4, 8))
    require(bits == 8 or dims.equal(new.shape[3] % 2, 0), "a cache of 4 bits needs an even head size")
    shape = (1, 1, 1, 1) if kind == "PER_TENSOR" else (1, new.shape[1], 1, new.shape[3])
    same_size(scale.size, dims.product(shape), "the counts of a cache's scales found and needed")
    return Storage(reshape(cast(scale, FLOAT32), shape), bits)


def written(new: Value, past: Value | None, starts: Value, total: Dim) -> Value:
    """The past, grown to `total` tokens if it is shorter, with each row's new tokens at its own start."""
    past = past or slice_axis(new, 2, 0, 0)
    if past.element in FLOATS and new.element in FLOATS:
        new = cast(new, past.element)
    require(past.rank == 4 and past.element == new.element, "the cache {0} cannot hold {1}", past, new)
    room = full(replaced(past.shape, 2, dims.maximum(total - past.shape[2], 0)), 0, past.element)
    tokens, length = new.shape[2], past.shape[2] + room.shape[2]
    same_shape(new.shape, replaced(past.shape, 2, tokens), "the new tokens' and the cache's other sizes")
    require(dims.at_most(tokens, length), "{0} new tokens do not fit a cache of length {1}", tokens, length)
    result: Value = written_cache(past, room, along(starts, 0, 5) + along(arange(0, tokens), 2, 5), new)
    return result


def evicted(seen: Value, capacity: Dim, window: int) -> Value:
    """How many of the tokens `seen` have left a sliding cache. Each time it overflows, it keeps just one window."""
    require(dims.at_most(window, capacity), "a sliding cache of {0} cannot hold a window of {1}", capacity, window)
    excess, group = maximum(seen - tensor_of(capacity), 0), tensor_of(dims.maximum(capacity - window, 0) + 1)
    return excess + apply(Function.FLOORED_REMAINDER, -excess, group)


def shifted(x: Value, axis: int, firsts: Value, count: Dim) -> Value:
    """`count` elements of an axis, from each row's own first. Those past its end repeat its last."""
    places = minimum(along(firsts, 0, 4) + along(arange(0, count), axis, 4), tensor_of(x.shape[axis] - 1))
    shape = replaced((firsts.size, *x.shape[1:]), axis, count)
    return take(x, reshape(places, (*places.shape, 1)), follows=following_all_but(axis, 4), shape=shape)


def slid(cache: Value, starts: Value, ends: Value, capacity: Dim) -> Value:
    """Each row's tokens from its start to its end, and then zeros."""
    is_kept = less(along(arange(0, capacity), 2, 4), along(ends - starts, 0, 4))
    return where(is_kept, shifted(cache, 2, starts, capacity), 0)
