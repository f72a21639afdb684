"""Writing new tokens into a key/value cache, of shape [batch, heads, tokens, size]."""

from __future__ import annotations

from bbrt.compiler.ir.building import primitive
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.views import replaced

TOKEN_AXIS = 2


def _written_type(past: Value, room: Value, places: Value, new: Value) -> Type:
    return Type(past.element, replaced(past.shape, TOKEN_AXIS, past.shape[TOKEN_AXIS] + room.shape[TOKEN_AXIS]))


@primitive(_written_type, final=True)
def written_cache(past: Value, room: Value, places: Value, new: Value) -> None:
    """`past` and then `room`, with the `new` tokens at `places`, which is [batch, 1, tokens, 1, 1].

    It is a concatenation and a scatter in one, so that the result can lie where the past does.
    """
