"""Between sizes and the small integer tensors that hold them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import builder, made_by, primitive
from bbrt.compiler.ir.checks import fixed_size, require
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim, Symbol
from bbrt.compiler.ir.elements import BOOL, INT32, INT64, INTEGERS
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.kernels import kernel

MAX_CONTENTS = 64  # elements of a tensor that is followed symbolically
MAX_READ = 1 << 16  # sizes from one tensor. The longest such list is a Split's, with one for each output.


@primitive(lambda *, sizes, shape, element: Type(element, shape))
def symbolic(*, sizes: tuple[Dim, ...], shape: tuple[int, ...], element: int) -> Value:
    """A tensor whose elements are formulas. It costs an instruction only if it is used as data."""
    from bbrt.compiler.primitives.elementwise import cast

    return cast(kernel("movement.sizes", Type(INT64, shape), sizes=sizes), element)


def tensor_of(sizes: Any, element: int = INT64) -> Value:
    """The tensor that holds a size, a list of sizes or an object array of them."""
    array = np.asarray(sizes, dtype=object)
    flat = tuple(dims.resolve(size) for size in array.flat)
    if all(isinstance(size, int) for size in flat):
        wrapped: list[Any] = [(size + 2**63) % 2**64 - 2**63 for size in flat]
        return constant(np.array(wrapped, np.int64).reshape(array.shape), element)
    return symbolic(sizes=flat, shape=array.shape, element=element)


def contents_of(value: Value) -> np.ndarray | None:
    """A small integer or bool tensor's elements as an object array of sizes, if they are known as formulas."""
    if node := made_by(value, symbolic):
        sizes = [dims.resolve(size) for size in node.attributes["sizes"]]
        return np.array(sizes, dtype=object).reshape(node.attributes["shape"])
    if value.constant is not None and value.element in (INT64, INT32, BOOL) and value.constant.size <= MAX_CONTENTS:
        return value.constant.astype(np.int64).astype(object)
    return None


def symbolic_contents(values: Sequence[Value]) -> list[np.ndarray] | None:
    """The contents of all the values, if each is known and they are not all constant."""
    if not any(made_by(value, symbolic) for value in values):
        return None
    known = [contents for value in values if (contents := contents_of(value)) is not None]
    return known if len(known) == len(values) else None


def fresh_symbol(description: str = "", low: int = 0, high: int = dims.LARGEST >> 8) -> Symbol:
    """A size that only a run can know."""
    number = next(builder().compilation.memory.setdefault("symbols", itertools.count()))
    return Symbol(f"_{number}", description or f"a size computed for {', '.join(builder().sources)}", low, high)


@primitive(lambda x, **_: [], pure=False, final=True)
def read_sizes(x: Value, *, symbols: tuple[Symbol, ...]) -> None:
    """Sets each symbol from an element of `x`, and starts a new stretch."""


def sizes_of(value: Value, low: int = -dims.LARGEST - 1, high: int = dims.LARGEST) -> list[Dim]:
    """The elements of an integer tensor as sizes, read at run time where they are not known sooner.

    Give `low` and `high` only for a value that is certain to lie between them, such as a count made by a kernel.
    """
    from bbrt.compiler.primitives.elementwise import cast
    from bbrt.compiler.primitives.views import concatenate, reshaped

    require(value.element in INTEGERS or value.element == BOOL, "expected integers, found {0}", value)
    if value.constant is not None:
        return [int(number) for number in value.constant.flat]
    if (contents := contents_of(value)) is not None:
        return list(contents.flat)
    if (node := made_by(value, reshaped)) and isinstance(node.inputs[0].size, int):
        return sizes_of(node.inputs[0], low, high)
    if (node := made_by(value, concatenate)) and node.attributes["axis"] == 0:
        return [size for part in node.inputs for size in sizes_of(part, low, high)]
    count = fixed_size(value.size, f"the length of {value}")
    require(count <= MAX_READ, "a tensor that holds sizes may have {0} elements at most; found {1}", MAX_READ, value)
    if ("sizes", value) not in builder().memory:
        symbols = tuple(fresh_symbol(low=low, high=high) for _ in range(count))
        if symbols:
            read_sizes(cast(value, INT64), symbols=symbols)
        builder().memory["sizes", value] = symbols
    return [dims.resolve(symbol.size) for symbol in builder().memory["sizes", value]]


def size_of(value: Value, low: int = -dims.LARGEST - 1, high: int = dims.LARGEST) -> Dim:
    from bbrt.compiler.primitives.views import reshape

    require(dims.equal(value.size, 1), "expected one element, found {0}", value)
    return sizes_of(value if value.size == 1 else reshape(value, ()), low, high)[0]


def checked_size(size: Dim, what: str = "a size") -> Dim:
    """Requires that a size is not negative, and gives a formula that shows it."""
    require(dims.at_most(0, size), what + " must not be negative, but is {0}", size)
    return dims.maximum(size, 0)
