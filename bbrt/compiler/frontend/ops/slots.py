"""bbrt.Slot: a call of something that is given at compile time."""

from __future__ import annotations

import json
from collections.abc import Sequence

from bbrt.compiler.frontend.messages import TypeProto
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.elements import INT64, OBJECT
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.control import Body
from bbrt.compiler.primitives.kernels import host
from bbrt.compiler.primitives.sizes import size_of, sizes_of


@operator(domain="bbrt")
def Slot(
    *inputs: Value,
    slot: str,
    call: str,
    returns: str,
    arguments: Sequence[TypeProto] = (),
    results: Sequence[TypeProto] = (),
    names: Sequence[str] = (),
    sizes: Sequence[str] = (),
    body: Body | None = None,
) -> list[Value]:
    """The inputs are the arguments, and then each size named in `sizes`. Other names in `results` are the filling's
    to decide. `call` and `returns` are the bundles' templates, and `names` the results' paths in theirs.
    """
    operands = inputs[: len(arguments)]
    named = dict(zip(sizes, map(size_of, inputs[len(arguments) :]), strict=True))
    tensors = [result.tensor_type for result in results]
    types = [(each.elem_type, [axis.dim_param or axis.dim_value for axis in each.shape.dim]) for each in tensors]
    if body is not None:
        values = list(body(*operands))
        for value, (element, shape) in zip(values, types, strict=True):
            fits = (value.element, value.rank) == (element, len(shape))
            require(fits, "slot {0} returns {1}, but its filling gives {2}", repr(slot), Type(element, shape), value)
            for size, given in zip(shape, value.shape):
                wanted = named.setdefault(size, given) if isinstance(size, str) else size
                same_size(wanted, given, f"a size that slot {slot!r} returns and the one that its filling gives")
        return values

    found = sorted({size for _, shape in types for size in shape if isinstance(size, str)} - named.keys())

    def typed() -> list[Type]:
        return [Type(element, [named.get(size, size) for size in shape]) for element, shape in types]

    first = [Type(OBJECT, ()), Type(INT64, (len(found),))] if found else typed()
    templates = {"arguments": json.loads(call), "returns": json.loads(returns)}
    keywords = {"slot": slot, "types": types, "given": list(sizes), "found": found, **templates}
    values = host("slots.call", inputs, first, pure=False, **keywords)
    if not found:
        return values
    named.update(zip(found, sizes_of(values[1], 0, dims.MAX_AXIS)))
    return host("slots.unpack", values[:1], typed())
