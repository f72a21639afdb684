"""The state of a graph that is being laid out: where each value lies, and the actions so far."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import Primitive
from bbrt.compiler.ir.constants import compact, contiguous, identity_of
from bbrt.compiler.ir.dims import Dim, Symbol
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.primitives.kernels import FOLDED_BYTES
from bbrt.compiler.primitives.views import concatenate, inverse, reshaped, transposed
from bbrt.compiler.schedule.actions import COPY, Action, Parameter, Scope, Stretch, dense_view
from bbrt.compiler.schedule.buffers import Buffer, Storage
from bbrt.compiler.schedule.strides import View, dense_strides

Rule = Callable[["Placer", Node], None]  # gives a node's outputs their views, and adds the actions that fill them
Constants = dict[Hashable, tuple[np.ndarray, Buffer]]  # by identity, which holds while the array is kept


def parts_of(node: Node, whole: View) -> Iterator[tuple[Value, View]]:
    """Each input of a concatenation, and its place in the result."""
    axis, start = node.attributes["axis"], 0
    for part in node.inputs:
        yield part, whole.sliced(axis, start, part.shape[axis])
        start += part.shape[axis]


class Placer:
    def __init__(self, rules: Mapping[Primitive, Rule], constants: Constants) -> None:
        self.rules, self.constants = rules, constants
        self.stretches: list[Stretch] = []
        self.views: dict[Value, View] = {}
        self.wanted: dict[Value, View] = {}  # where a later node would otherwise copy a value to
        self.known_from: dict[Symbol, Stretch] = {}  # for symbols other than the inputs'
        self.copies: ChainMap[View, View] = ChainMap()
        self.sources: tuple[str, ...] = ()
        self.start(Stretch(Scope()))

    def start(self, stretch: Stretch, symbols: Iterable[Symbol] = ()) -> Stretch:
        """Goes on in `stretch`, from which `symbols` are known."""
        self.stretch, stretch.number = stretch, len(self.stretches)
        self.stretches.append(stretch)
        stretch.scope.stretches.append(stretch)
        self.known_from.update(dict.fromkeys(symbols, stretch))
        return stretch

    def earliest(self, *sizes: Dim) -> Stretch | None:
        """The first stretch of this scope in which these sizes are known, or None if they are not known yet."""
        latest = self.stretch.scope.stretches[0]
        for symbol in dims.symbols_of(*sizes):
            if symbol.input is None:
                if symbol not in self.known_from:
                    return None
                latest = max(latest, self.known_from[symbol], key=lambda stretch: stretch.number)
        return latest

    def act(
        self,
        kernel: str,
        inputs: Sequence[View] = (),
        outputs: Sequence[View] = (),
        parameters: Sequence[Parameter] = (),
        note: str = "",
        overwritable: Sequence[int] = (),
    ) -> None:
        self.stretch.actions.append(Action(kernel, inputs, outputs, parameters, self.sources, note, overwritable))

    def require(self, condition: Dim, message: str, details: Sequence[Dim]) -> None:
        stretch = self.earliest(condition, *details) or self.stretch
        stretch.requirements.setdefault(
            condition, Action("require", (), (), (condition, message, *details), self.sources)
        )

    def read_sizes(self, view: View, symbols: Sequence[Symbol]) -> None:
        self.act("read_sizes", [view], (), symbols, note=" ".join(symbol.name for symbol in symbols))
        self.start(Stretch(self.stretch.scope), symbols)

    def copy(self, source: View, target: View) -> View:
        if not source.is_same_as(target) and 0 not in target.shape:
            self.act(COPY, [source], [target])
        return target

    def arranged(self, view: View, layout: str) -> View:
        if view.has_layout(layout):
            return view
        if view not in self.copies:
            self.copies[view] = self.copy(view, dense_view(view))
        return self.copies[view]

    def view(self, value: Value, layout: str = "strided") -> View:
        if value in self.views or value.constant is None:
            return self.arranged(self.views[value], layout)
        array = value.constant
        if layout == "strided" or array.nbytes > FOLDED_BYTES:
            array = compact(array)
        key = identity_of(array)
        if key not in self.constants:
            self.constants[key] = array, Buffer(storage=Storage.GIVEN, constant=contiguous(array))
        stored = View(self.constants[key][1], value.element, array.shape, dense_strides(array.shape))
        return self.arranged(stored.broadcast(value.shape), layout)

    def can_write(self, view: View, layout: str) -> bool:
        """Whether its place is known by now, and it can be written in order. A loan is worth having in any order."""
        in_order = view.runs_forward or (view.buffer.loan is not None and layout == "strided")
        return (
            in_order and view.has_layout(layout) and bool(self.earliest(view.buffer.size, view.offset, *view.strides))
        )

    def destination(self, value: Value, layout: str) -> View:
        """Where to compute a value: where it is wanted, if possible."""
        view = self.wanted.get(value)
        if view is None or view.shape != value.shape or not self.can_write(view, layout):
            view = dense_view(value)
        self.views[value] = view
        return view

    def find_wishes(self, graph: Graph) -> None:
        for node in reversed(graph.nodes):
            view = self.wanted.get(node.output) if node.outputs else None
            wishes: Iterable[tuple[Value, View | None]] = ()
            if node.op is concatenate:
                if view is None or not (view.runs_forward or view.buffer.loan):
                    self.wanted[node.output] = view = dense_view(node.output)
                wishes = parts_of(node, view)
            elif view and node.op is transposed:
                wishes = [(node.inputs[0], view.transposed(inverse(node.attributes["permutation"])))]
            elif view and node.op is reshaped:
                wishes = [(node.inputs[0], view.reshaped(node.inputs[0].shape))]
            for value, wish in wishes:
                if wish:
                    self.wanted.setdefault(value, wish)

    def place_graph(self, graph: Graph, inputs: Sequence[View], targets: Mapping[int, View]) -> list[View]:
        """Lays out a graph in the current scope, and gives its outputs. Those numbered in `targets` are put there."""
        self.views.update(zip(graph.inputs, inputs))
        self.views.update((inner, self.view(outer)) for outer, inner in graph.captures)
        self.wanted.update((value, targets[index]) for index, value in enumerate(graph.outputs) if index in targets)
        self.find_wishes(graph)
        sources, self.copies = self.sources, self.copies.new_child()
        for node in graph.nodes:
            self.sources = node.sources
            self.rules[node.op](self, node)
        self.sources = sources
        outputs = [self.view(value) for value in graph.outputs]
        self.copies = self.copies.parents
        return [self.copy(view, targets[index]) if index in targets else view for index, view in enumerate(outputs)]
