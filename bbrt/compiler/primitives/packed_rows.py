"""A batch of sequences without their padding: the first tokens of each, end to end, as a batch of one.

A value's batch is its axis 0, and its tokens lie along another axis. Token axis 0 means that the two are flattened.
"""

from __future__ import annotations

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import like_first, primitive
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import INT64
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import less, minimum, where
from bbrt.compiler.primitives.indexing import INDEXED, arange, nonzero, take
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.ordering import cumulative
from bbrt.compiler.primitives.reductions import reduce_max
from bbrt.compiler.primitives.views import along, broadcast_to, concatenate, replaced, reshape, slice_axis, transpose


@primitive(like_first)
def seen_lengths(wanted: Value, bias: Value) -> Value:
    """Grows each sequence's length until attention with this bias lets no query within it see a key beyond it."""
    return kernel("lengths.seen", wanted.type, wanted=wanted, bias=bias)


def flagged_lengths(flags: Value) -> Value:
    """For [batch, tokens] bools: how many tokens of each sequence hold all that are set."""
    ends = where(flags, arange(1, flags.shape[1]), constant(0, INT64))
    return reshape(reduce_max(ends, [1]), flags.shape[:1])


class PackedRows:
    """Moves values to and from that form. Each length is from 1 to `tokens`, unless there are none."""

    def __init__(self, lengths: Value, tokens: Dim) -> None:
        self.batch, self.tokens = lengths.shape[0], tokens
        places, column = along(arange(0, tokens), 1, 2), along(lengths, 0, 2)
        self.starts = concatenate(constant([0], INT64), cumulative(lengths, axis=0, operation="sum"), axis=0)
        # Padding repeats its own sequence's last row, so that a NaN in one sequence cannot reach another.
        self._rows = along(slice_axis(self.starts, 0, 0, self.batch), 0, 2) + minimum(places, column - 1)
        self._coordinates = transpose(nonzero(less(places, column)), (1, 0))
        self.count = self._coordinates.shape[0]

    def sizes(self, axis: int) -> dict[int, Dim]:
        """Those of a packed value's axes that differ."""
        return {0: 1, axis: self.count} if axis else {0: self.count}

    def pack(self, x: Value, axis: int) -> Value:
        """`x` may broadcast along the batch or the tokens."""
        if x.shape[0] == x.shape[axis] == 1:
            return x
        if not axis:
            rest = x.shape[1:]
            return reshape(self.pack(reshape(x, (self.batch, self.tokens, *rest)), 1), (self.count, *rest))
        whole = broadcast_to(x, replaced((self.batch, *x.shape[1:]), axis, self.tokens))
        coordinates = reshape(self._coordinates, (*replaced((1,) * x.rank, axis, self.count), 2))
        follows = tuple(INDEXED if each in (0, axis) else each for each in range(x.rank))
        packed: Value = take(whole, coordinates, follows=follows, shape=replaced((1, *x.shape[1:]), axis, self.count))
        return packed

    def unpack(self, x: Value, axis: int) -> Value:
        if not axis:
            rest = x.shape[1:]
            return reshape(self.unpack(reshape(x, (1, *x.shape)), 1), (dims.product((self.batch, self.tokens)), *rest))
        rows = reshape(self._rows, replaced((self.batch, *(1,) * x.rank), axis, self.tokens))
        follows = tuple(INDEXED if each == axis else each for each in range(1, x.rank))
        shape = replaced((self.batch, *x.shape[1:]), axis, self.tokens)
        unpacked: Value = take(reshape(x, x.shape[1:]), rows, follows=follows, shape=shape)
        return unpacked
