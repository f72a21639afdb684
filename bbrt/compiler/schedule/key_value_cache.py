"""Finds the outputs that are an input with more appended, as a key/value cache is, and lets both have room to spare.

Their strides come from a *capacity*, which is zero in a plain run, so that both are dense. A stream sets it, and passes
one buffer for both. The copy from one to the other is then of memory onto itself, which the copy kernel skips.
"""

from __future__ import annotations

from collections import Counter

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import made_by
from bbrt.compiler.ir.dims import Symbol
from bbrt.compiler.ir.elements import OBJECT, STRING
from bbrt.compiler.ir.graph import Graph, Value
from bbrt.compiler.primitives.caches import TOKEN_AXIS, written_cache
from bbrt.compiler.primitives.views import concatenate, inverse, transposed
from bbrt.compiler.schedule.actions import Extension, view_with_room
from bbrt.compiler.schedule.buffers import Storage
from bbrt.compiler.schedule.strides import View


def _untransposed(value: Value) -> tuple[Value, tuple[int, ...]]:
    node = made_by(value, transposed)
    return (node.inputs[0], node.attributes["permutation"]) if node else (value, tuple(range(value.rank)))


def _extended(output: Value, readers: Counter[Value]) -> tuple[Value, int] | None:
    """The value that an output begins with, and the axis along which it goes on."""
    if node := made_by(output, written_cache):  # which may write inside the past, where no other reader must see it
        return (node.inputs[0], TOKEN_AXIS) if readers[node.inputs[0]] == 1 else None
    whole, order = _untransposed(output)
    if node := made_by(whole, concatenate):
        first, first_order = _untransposed(node.inputs[0])
        if first_order == inverse(order):
            return first, order.index(node.attributes["axis"])
    return None


def find_extensions(graph: Graph) -> list[Extension]:
    unclaimed = {value: index for index, value in enumerate(graph.inputs) if value.element not in (OBJECT, STRING)}
    readers = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.reads)])
    extensions = []
    for index, output in enumerate(graph.outputs):
        found = _extended(output, readers)
        if found is None or any(symbol.input is None for symbol in dims.symbols_of(*output.shape)):
            continue
        first, axis = found
        if first in unclaimed and not isinstance(first.shape[axis], int):
            capacity = Symbol(f"{first.name}.capacity", input=first.name)
            extensions.append(Extension(unclaimed.pop(first), index, axis, capacity))
    return extensions


def view_of_cache(value: Value, extension: Extension) -> View:
    capacity = dims.maximum(value.shape[extension.axis], extension.capacity.size)
    return view_with_room(value, extension.axis, capacity, 0, Storage.GIVEN)
