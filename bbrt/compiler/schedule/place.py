"""Gives every value a view of a buffer, and lays the graph out as one list of actions with jumps."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bbrt._kernels import find
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.constants import compact, contiguous, identity_of
from bbrt.compiler.ir.dims import Dim, Symbol
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.optimize.epilogue import ADDEND
from bbrt.compiler.optimize.fuse import Chain
from bbrt.compiler.primitives import chains
from bbrt.compiler.primitives.kernels import FOLDED_BYTES
from bbrt.compiler.primitives.views import concatenate, inverse, reshaped, transposed
from bbrt.compiler.schedule import jumps
from bbrt.compiler.schedule.actions import Action, Buffer, Extension, HostCall, Schedule, Scope, Stretch, dense_view
from bbrt.compiler.schedule.key_value_cache import find_extensions, view_with_room
from bbrt.compiler.schedule.strides import View, dense_strides


def _parts_of(node: Node, whole: View) -> Iterable[tuple[Value, View]]:
    axis, start = node.attributes["axis"], 0
    for part in node.inputs:
        yield part, whole.sliced(axis, start, part.shape[axis])
        start += part.shape[axis]


class Placer:
    def __init__(self) -> None:
        self.stretches: list[Stretch] = []
        self.views: dict[Value, View] = {}
        self.wanted: dict[Value, View] = {}  # where a later node would otherwise copy a value to
        self.known_from: dict[Symbol, Stretch] = {}  # for symbols other than the inputs'
        self.copies: ChainMap[View, View] = ChainMap()
        self.constants: dict[Any, tuple[np.ndarray, Buffer]] = {}
        self.sources: tuple[str, ...] = ()
        self.start(Stretch(Scope(None)))

    @property
    def stretch(self) -> Stretch:
        return self.stretches[-1]

    def start(self, stretch: Stretch, symbols: Iterable[Symbol] = ()) -> Stretch:
        """Goes on in `stretch`, from which `symbols` are known."""
        stretch.number = len(self.stretches)
        self.stretches.append(stretch)
        stretch.scope.stretches.append(stretch)
        self.known_from.update(dict.fromkeys(symbols, stretch))
        return stretch

    def earliest(self, *sizes: Dim, scope: Scope | None = None) -> Stretch | None:
        """The first stretch of the scope in which these sizes are known, or None if they are not known yet."""
        latest = (scope or self.stretch.scope).stretches[0]
        for symbol in dims.symbols_of(*sizes):
            if symbol.input is None:
                if symbol not in self.known_from:
                    return None
                latest = max(latest, self.known_from[symbol], key=lambda stretch: stretch.number)
        return latest

    def settle(self, view: View) -> View:
        """Gives a view's buffer its home."""
        buffer = view.buffer
        if buffer.home is None:
            buffer.home = self.earliest(buffer.size) or self.stretch
            if not buffer.pooled:
                buffer.home.reserved.append((buffer, buffer.size))
        return view

    def act(
        self, kernel: str, inputs: Sequence[View] = (), outputs: Sequence[View] = (), *parameters: Any, **more: Any
    ) -> None:
        outputs = [self.settle(view) for view in outputs]
        self.stretch.actions.append(Action(kernel, inputs, outputs, parameters, self.sources, **more))

    def require(self, condition: Dim, message: str, details: Sequence[Dim]) -> None:
        stretch = self.earliest(condition, *details) or self.stretch
        stretch.requirements.setdefault(
            condition, Action("require", (), (), (condition, message, *details), self.sources)
        )

    def copy(self, source: View, target: View) -> View:
        if not source.is_same_as(target) and 0 not in target.shape:
            self.act("movement.copy", [source], [target])
        return self.settle(target)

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
            self.constants[key] = array, Buffer(pooled=False, constant=contiguous(array))
        stored = View(self.constants[key][1], value.element, array.shape, dense_strides(array.shape))
        return self.arranged(stored.broadcast(value.shape), layout)

    def destination(self, value: Value, layout: str) -> View:
        """Where to compute a value: where it is wanted, if that is known by now and can be written in order."""
        view = self.wanted.get(value)
        usable = view and view.has_layout(layout) and view.runs_forward and view.shape == value.shape
        if view is None or not usable or not self.earliest(view.buffer.size, view.offset, *view.strides):
            view = dense_view(value)
        self.views[value] = self.settle(view)
        return view

    def find_wishes(self, graph: Graph, targets: Sequence[View]) -> None:
        self.wanted.update(zip(graph.outputs, targets))
        for node in reversed(graph.nodes):
            view = self.wanted.get(node.output) if node.outputs else None
            wishes: Iterable[tuple[Value, View | None]] = ()
            if node.op is concatenate:
                self.wanted[node.output] = view = view if view and view.runs_forward else dense_view(node.output)
                wishes = _parts_of(node, view)
            elif view and node.op is transposed:
                wishes = [(node.inputs[0], view.transposed(inverse(node.attributes["permutation"])))]
            elif view and node.op is reshaped:
                wishes = [(node.inputs[0], view.reshaped(node.inputs[0].shape))]
            for value, wish in wishes:
                if wish:
                    self.wanted.setdefault(value, wish)

    def place_graph(self, graph: Graph, inputs: Sequence[View], targets: Sequence[View] = ()) -> list[View]:
        """Lays out a graph in the current scope, and gives its outputs, which are in `targets` if there are any."""
        self.views.update(zip(graph.inputs, inputs))
        self.views.update((inner, self.view(outer)) for outer, inner in graph.captures)
        self.find_wishes(graph, targets)
        sources, self.copies = self.sources, self.copies.new_child()
        for node in graph.nodes:
            self.sources = node.sources
            place_node = getattr(jumps, f"place_{node.op}", None) or getattr(Placer, f"place_{node.op}")
            place_node(self, node, **node.attributes)
        self.sources = sources
        outputs = [self.view(value) for value in graph.outputs]
        self.copies = self.copies.parents
        return [self.copy(view, target) for view, target in zip(outputs, targets)] if targets else outputs

    def place_transposed(self, node: Node, permutation: Sequence[int]) -> None:
        self.views[node.output] = self.view(node.inputs[0]).transposed(permutation)

    def place_sliced(self, node: Node, axis: int, start: Dim, count: Dim, step: Dim) -> None:
        self.views[node.output] = self.view(node.inputs[0]).sliced(axis, start, node.output.shape[axis], step)

    def place_broadcasted(self, node: Node, **attributes: Any) -> None:
        self.views[node.output] = self.view(node.inputs[0]).broadcast(node.output.shape)

    def place_reshaped(self, node: Node, **attributes: Any) -> None:
        x, shape = node.inputs[0], node.output.shape
        view = self.view(x).reshaped(shape) or self.copy(self.view(x), self.destination(x, "dense")).reshaped(shape)
        assert view is not None
        self.views[node.output] = view

    def place_concatenate(self, node: Node, axis: int) -> None:
        for part, target in _parts_of(node, self.destination(node.output, "strided")):
            self.copy(self.view(part), target)

    def call(self, node: Node, name: str, inputs: Sequence[Value], parameters: Iterable[Dim], note: str) -> None:
        kernel = find(name).contract
        layouts = [*kernel.input_layouts, *["strided"] * len(inputs)]
        views = [self.view(value, layout) for value, layout in zip(inputs, layouts)]
        outputs = [self.destination(value, layout) for value, layout in zip(node.outputs, kernel.output_layouts)]
        overwritable = (
            range(len(inputs)) if name == "elementwise.chain" else [ADDEND] * bool(node.attributes["activation"])
        )
        if node.attributes.get("in_place"):
            overwritable = [0]
        self.act(name, views, outputs, *map(dims.resolve, parameters), note=note, overwritable=overwritable)

    def place_kernel_call(
        self, node: Node, name: str, parameters: Sequence[Dim], note: str = "", **others: Any
    ) -> None:
        self.call(node, name, node.inputs, parameters, note)

    def place_step(self, node: Node, **attributes: Any) -> None:
        inputs, steps = Chain([node]).program()
        self.call(node, "elementwise.chain", inputs, chains.encode(steps, len(inputs))[0], chains.describe(steps))

    def place_host_call(self, node: Node, name: str, keywords: dict[str, Any], **others: Any) -> None:
        inputs = [self.view(value) for value in node.inputs]
        outputs = [self.destination(value, "strided") for value in node.outputs]
        self.act("host", inputs, outputs, HostCall(name, keywords), note=name)

    def place_requirement(self, node: Node, condition: Dim, message: str, details: Sequence[Dim]) -> None:
        self.require(condition, message, details)

    def place_read_sizes(self, node: Node, symbols: Sequence[Symbol]) -> None:
        self.act(
            "read_sizes", [self.view(node.inputs[0], "dense")], (), *symbols, note=" ".join(s.name for s in symbols)
        )
        self.start(Stretch(self.stretch.scope), symbols)


def _schedule(placer: Placer, graph: Graph, extensions: Sequence[Extension] = ()) -> Schedule:
    inputs = [dense_view(value, pooled=False) for value in graph.inputs]
    outputs = [dense_view(value, pooled=False) for value in graph.outputs]
    for each in extensions:
        inputs[each.input] = view_with_room(graph.inputs[each.input], each)
        outputs[each.output] = view_with_room(graph.outputs[each.output], each)
    placer.place_graph(graph, inputs, outputs)
    return Schedule(placer.stretches, inputs, outputs, [value.container for value in graph.outputs], extensions)


def place(graph: Graph) -> Schedule:
    first, second = Placer(), Placer()
    schedules = [_schedule(first, graph)]
    if extensions := find_extensions(graph):  # they get room to spare, unless that would cost plain runs a copy
        second.constants = first.constants
        schedules.insert(0, _schedule(second, graph, extensions))
    return min(schedules, key=lambda schedule: sum(len(stretch.actions) for stretch in schedule.stretches))
