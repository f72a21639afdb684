"""Sizes that a tensor holds, which an instruction reads if only a run can know them."""

from __future__ import annotations

import itertools

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import builder, made_by, primitive
from bbrt.compiler.ir.checks import fixed_size, require
from bbrt.compiler.ir.dims import Dim, Symbol
from bbrt.compiler.ir.elements import BOOL, INT64, INTEGERS
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.contents import contents_of
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.views import concatenate, reshape, reshaped

MAX_READ = 1 << 16  # sizes from one tensor. The longest such list is a Split's, with one for each output.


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
    require(value.element in INTEGERS or value.element == BOOL, "expected integers, found {0}", value)
    if value.constant is not None:
        return [int(number) for number in value.constant.flat]
    if (contents := contents_of(value)) is not None:
        return list(contents.flat)
    if (node := made_by(value, reshaped)) and isinstance(node.inputs[0].size, int):
        return sizes_of(node.inputs[0], low, high)
    if (node := made_by(value, concatenate)) and node.attributes["axis"] == 0:
        # Exporters join sizes one by one, so a part of open length most likely has one.
        parts = [reshape(part, [fixed_size(part.size, f"the length of {part}", guess=1)]) for part in node.inputs]
        return [size for part in parts for size in sizes_of(part, low, high)]
    count = fixed_size(value.size, f"the length of {value}")
    require(count <= MAX_READ, "a tensor that holds sizes may have {0} elements at most; found {1}", MAX_READ, value)
    if ("sizes", value) not in builder().memory:
        symbols = tuple(fresh_symbol(low=low, high=high) for _ in range(count))
        if symbols:
            read_sizes(cast(value, INT64), symbols=symbols)
        builder().memory["sizes", value] = symbols
    return [dims.resolve(symbol.size) for symbol in builder().memory["sizes", value]]


def size_of(value: Value, low: int = -dims.LARGEST - 1, high: int = dims.LARGEST) -> Dim:
    require(dims.equal(value.size, 1), "expected one element, found {0}", value)
    return sizes_of(value if value.size == 1 else reshape(value, ()), low, high)[0]


def checked_size(size: Dim, what: str = "a size") -> Dim:
    """Requires that a size is not negative, and gives a formula that shows it."""
    require(dims.at_most(0, size), what + " must not be negative, but is {0}", size)
    return dims.maximum(size, 0)
