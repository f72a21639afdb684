"""Finds the outputs that are an input with more appended, as a key/value cache is, and lets both have room to spare.

Their strides come from a *capacity*, which is zero in a plain run, so that both are dense. A stream sets it, and passes
one buffer for both. The copy from one to the other is then of memory onto itself, which the copy kernel skips.
"""

from __future__ import annotations

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import made_by
from bbrt.compiler.ir.dims import Symbol
from bbrt.compiler.ir.elements import OBJECT, STRING
from bbrt.compiler.ir.graph import Graph, Value
from bbrt.compiler.primitives.views import concatenate, inverse, transposed
from bbrt.compiler.schedule.actions import Extension, view_with_room
from bbrt.compiler.schedule.buffers import Storage
from bbrt.compiler.schedule.strides import View


def _untransposed(value: Value) -> tuple[Value, tuple[int, ...]]:
    node = made_by(value, transposed)
    return (node.inputs[0], node.attributes["permutation"]) if node else (value, tuple(range(value.rank)))


def find_extensions(graph: Graph) -> list[Extension]:
    unclaimed = {value: index for index, value in enumerate(graph.inputs) if value.element not in (OBJECT, STRING)}
    extensions = []
    for index, output in enumerate(graph.outputs):
        whole, order = _untransposed(output)
        node = made_by(whole, concatenate)
        if node is None or any(symbol.input is None for symbol in dims.symbols_of(*output.shape)):
            continue
        first, first_order = _untransposed(node.inputs[0])
        axis = order.index(node.attributes["axis"])
        if first in unclaimed and first_order == inverse(order) and not isinstance(first.shape[axis], int):
            capacity = Symbol(f"{first.name}.capacity", input=first.name)
            extensions.append(Extension(unclaimed.pop(first), index, axis, capacity))
    return extensions


def view_of_cache(value: Value, extension: Extension) -> View:
    capacity = dims.maximum(value.shape[extension.axis], extension.capacity.size)
    return view_with_room(value, extension.axis, capacity, 0, Storage.GIVEN)
