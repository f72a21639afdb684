"""Random numbers. A draw is a function of its key, an int64 scalar, and gives the same bits on every CPU."""

from __future__ import annotations

import itertools

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import builder, building, options, primitive
from bbrt.compiler.ir.checks import require
from bbrt.compiler.ir.elements import FLOAT32, FLOAT64, FLOATS, INT64, computed
from bbrt.compiler.ir.graph import Shape, Type, Value
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.kernels import host, kernel
from bbrt.kernels.tensors.random import DISTRIBUTIONS

KEY = Type(INT64, ())


def derive_key(key: Value, number: Value) -> Value:
    """An independent key for each int64 `number`."""
    return kernel("random.derive_key", KEY, key=key, number=number)


def _key_offset() -> Value:
    """Found once at the start of a run, so that a body which a gradient runs again draws the same numbers again."""
    compilation = builder().compilation
    if "key offset" not in compilation.memory:
        with building(compilation) as start:
            compilation.memory["key offset"] = host("random.key_offset", [], KEY)
        builder().outermost.nodes[:0] = start.nodes
    return compilation.memory["key offset"]


def operator_key(seed: float | None) -> Value:
    """The key of one random operator: from its own seed, else from the model's, else new each time that it runs.

    A seeded key differs on each trip of a loop around it, and on each call unless the model has the option `seed`.
    """
    compilation, repeats = builder().compilation, options().seed is not None
    model_seed = options().seed if repeats else options().sequence_seed
    if seed is not None:
        key = tensor_of(dims.float_bits(seed) if isinstance(seed, float) else seed)
    elif model_seed is not None:
        number = next(compilation.memory.setdefault("random operators", itertools.count()))
        key = derive_key(tensor_of(int(model_seed)), tensor_of(number))
    else:
        return kernel("random.fresh_key", KEY)
    if not repeats or compilation.example is not None:  # a piece may run many times in one call
        key += _key_offset()
    for counter in builder().counters:
        key = derive_key(key, counter)
    return key


def _drawn_type(key: Value, *, shape: Shape, element: int, **_: object) -> Type:
    require(element in FLOATS, "random numbers must be floats, but element type {0} is asked for", element)
    return Type(element, shape)


@primitive(_drawn_type, pure=False)
def draw(
    key: Value, *, distribution: str, shape: Shape, element: int, offset: float = 0.0, scale: float = 1.0
) -> Value:
    """offset + scale * x, for x "uniform" in [0, 1) or standard "normal"."""
    result, code = Type(computed(element), shape), DISTRIBUTIONS[distribution]
    return cast(kernel("random.draw", result, key=key, distribution=code, offset=offset, scale=scale), element)


def categorical(key: Value, logits: Value, count: int) -> Value:
    """`count` classes for each row of unnormalised log-probabilities."""
    shape = (logits.shape[0], count)
    uniform = draw(key, distribution="uniform", shape=shape, element=FLOAT64)
    return kernel("random.choose", Type(INT64, shape), logits=cast(logits, FLOAT32), uniform=uniform)
