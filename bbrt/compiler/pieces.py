"""Compiles a graph a piece at a time, for models in which a rank or size cannot be known ahead of a run.

A piece starts at any node of the main graph or of a body, takes values of the ranks that the run has, and ends before
the first node that needs to see data. loading/piecewise.py runs the pieces.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from bbrt.compiler import prepare, program_of
from bbrt.compiler.frontend.lower import Lowering, own_faults
from bbrt.compiler.frontend.ports import declare_inputs, open_axes
from bbrt.compiler.frontend.reading import Source
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import Compilation, builder, building
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import OBJECT, element_of
from bbrt.compiler.ir.graph import Graph, Type, Value
from bbrt.compiler.ir.guards import Undecided
from bbrt.compiler.ir.interface import Interface
from bbrt.compiler.ir.options import Options
from bbrt.compiler.primitives.contents import MAX_CONTENTS
from bbrt.errors import Error
from bbrt.program import Program

# These give other results each time, even from constants.
_VARYING = ("Random", "Bernoulli", "Multinomial", "Dropout", "Slot")


class Datum(NamedTuple):
    """What a value holds during a run: an array, or an object with its type."""

    content: Any
    container: Any = None

    @staticmethod
    def of(content: Any, container: Any) -> Datum:
        """A tensor needs no type beside it, even one that comes out of an object."""
        return Datum(content, None if container is None or container[0] == "tensor" else container)


Data = Mapping[Value, Datum]


class Piece(NamedTuple):
    program: Program
    stop: int  # the position of the first node that it leaves out
    inputs: list[Value]
    outputs: list[Value]
    fixed: list[Value]  # the inputs whose elements it was compiled for


class _Stopped(Error):
    """With the position of an undecided node, and the cause."""


def _is_small_integer(datum: Datum) -> bool:
    return datum.container is None and datum.content.dtype.kind in "iub" and datum.content.size <= MAX_CONTENTS


class Pieces:
    """A model's graph, from which pieces are cut. The caller can run the `interpreted` operators without one."""

    def __init__(self, source: Source, options: Options, interpreted: Collection[str]) -> None:
        self._source, self._options, self._interpreted = source, options, interpreted
        with building(Compilation(options)):
            self.main = prepare(source)
            self._fed = {value.name for value in declare_inputs(source, self.main).inputs}
        self._outer = {inner: outer for graph in self.main.graphs() for outer, inner in graph.captures}
        self._static: set[Value] = set()
        self._last_use: dict[Value, int] = {}
        self._survey(self.main)

    def _survey(self, graph: Graph) -> None:
        for position, node in enumerate(graph.nodes):
            self._last_use.update(dict.fromkeys(node.reads, position))
            if not node.bodies and not node.op.name.startswith(_VARYING) and all(map(self.is_static, node.reads)):
                self._static.update(node.outputs)
            for body in node.bodies:
                self._survey(body)
        self._last_use.update(dict.fromkeys(graph.outputs, len(graph.nodes)))

    def is_static(self, value: Value) -> bool:
        """Whether it follows from weights alone. Each piece works those out for itself, so they stay constants."""
        if value in self._outer:
            return self.is_static(self._outer[value])
        if value.constant is not None:
            return value.name not in self._fed or value not in self.main.inputs
        return value in self._static

    def is_needed(self, value: Value, position: int) -> bool:
        return self._last_use.get(value, -1) >= position

    def compile(self, graph: Graph, start: int, data: Data) -> Piece:
        """The longest piece from `start`. It is empty if the caller must interpret that node."""
        stop = len(graph.nodes)
        fixed: list[Value] = []
        while True:
            try:
                with own_faults("compiling"):
                    return self._compile(graph, start, stop, data, fixed)
            except _Stopped as stopped:
                position, cause = stopped.args
                node = graph.nodes[position]
                if position > start or (not node.op.domain and node.op.name in self._interpreted):
                    stop = position
                    continue
                small = [value for value in node.reads if value in data and _is_small_integer(data[value])]
                if fixed or not small:
                    raise cause from None
                fixed = small

    def _compile(self, graph: Graph, start: int, stop: int, data: Data, fixed: list[Value]) -> Piece:
        is_first = graph is self.main and start == 0
        options = self._with_ranks(data) if is_first else self._options
        if not is_first or stop < len(graph.nodes):  # its outputs are not the model's, or it lacks the mask
            options = options._replace(skip_padding=False)
        with building(Compilation(options, example={})) as built:
            lowering, interface, inputs = Lowering(), Interface([], {}, {}), []
            if is_first:
                interface = declare_inputs(self._source, graph)
                lowering.values.update(zip(graph.inputs, interface.arguments))
                originals = dict(zip(interface.arguments, graph.inputs))
                inputs = [originals[argument] for argument in interface.inputs]
                for value, argument in zip(inputs, interface.inputs):
                    _add_example(interface.axes[argument], data[value])
            lowering.values.update((value, constant(data[value].content.copy())) for value in fixed)

            def provide(value: Value) -> None:
                if value in lowering.values:
                    return
                if self.is_static(value):
                    self._lower_static(value, lowering)
                else:
                    argument = lowering.values[value] = _declare(value.name, data[value])
                    inputs.append(value)
                    interface.inputs.append(argument)
                    interface.axes[argument] = argument.shape

            nodes = [node for node in graph.nodes[start:stop] if self._static.isdisjoint(node.outputs)]
            for node in nodes:
                for value in node.reads:
                    provide(value)
                try:
                    lowering.lower_into(node)
                except Undecided as error:
                    raise _Stopped(graph.nodes.index(node), error) from None
            made = [value for node in nodes for value in node.outputs if self.is_needed(value, stop)]
            following = graph.outputs if stop == len(graph.nodes) else graph.nodes[stop].inputs
            outputs = made + [value for value in dict.fromkeys(following) if value and self.is_static(value)]
            for value in outputs:
                provide(value)
            interface.output_names, interface.frozen = [str(number) for number in range(len(outputs))], ()
            interface.defaults = {}
            results = [lowering.value(value) for value in outputs]
            return Piece(program_of(built.nodes, results, interface), stop, inputs, outputs, fixed)

    def _with_ranks(self, data: Data) -> Options:
        declared = {port.name: port.type.tensor_type for port in self._source.proto.graph.input}
        ranks = {
            value.name: (None,) * datum.content.ndim
            for value, datum in data.items()
            if datum.container is None and not declared[value.name].HasField("shape")
        }
        return self._options._replace(shapes=ranks | dict(self._options.shapes))

    def _lower_static(self, value: Value, lowering: Lowering) -> None:
        if value in self._outer:
            self._lower_static(self._outer[value], lowering)
            lowering.values[value] = lowering.value(self._outer[value])
        elif value.node is not None and value not in lowering.values:
            for each in value.node.reads:
                self._lower_static(each, lowering)
            lowering.lower_into(value.node)


def _add_example(shape: tuple[dims.Dim, ...], datum: Datum) -> None:
    example = builder().compilation.example
    for size, found in zip(shape, np.shape(datum.content) if shape else ()):
        if example is not None and isinstance(symbol := dims.sole_atom(size), dims.Symbol):
            example[symbol] = found


def _declare(name: str, datum: Datum) -> Value:
    if datum.container is not None:
        return Value(Type(OBJECT, (), datum.container), name)
    shape = tuple(open_axes(name, [None] * datum.content.ndim))
    _add_example(shape, datum)
    return Value(Type(element_of(datum.content.dtype), shape), name)
