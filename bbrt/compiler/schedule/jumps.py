"""Lays out branches and loops as jumps.

A value whose size differs from one path or iteration to the next is a *variable*. Whoever writes it also sets the
symbols that its shape is made of.
"""

from __future__ import annotations

from collections.abc import Sequence

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.constants import constant, scalar_of
from bbrt.compiler.ir.dims import Dim, Symbol
from bbrt.compiler.ir.elements import INT64
from bbrt.compiler.ir.graph import Graph, Node, Type
from bbrt.compiler.primitives.sizes import fresh_symbol
from bbrt.compiler.schedule.actions import DECLARE, Action, Scope, Stretch, dense_view, move, region_of
from bbrt.compiler.schedule.buffers import Buffer, Storage
from bbrt.compiler.schedule.growth import Growth, find_growth
from bbrt.compiler.schedule.placer import Placer
from bbrt.compiler.schedule.strides import View

Sizes = list[tuple[Symbol, Dim]]
Axes = Sequence[tuple[Symbol, int, int]]  # a symbol, and the value and axis whose size it is


def _assign(placer: Placer, source: View, target: View) -> None:
    if target.buffer.storage is Storage.VARIABLE:
        target = dense_view(source)._replace(buffer=target.buffer)
    placer.copy(source, target)


def _sizes_of(values: Sequence[View], axes: Axes) -> Sizes:
    return [(symbol, values[index].shape[axis]) for symbol, index, axis in axes]


def _set_sizes(placer: Placer, sizes: Sizes) -> None:
    if sizes:
        note = ", ".join(f"{symbol.name} = {size}" for symbol, size in sizes)
        placer.act("set_sizes", parameters=[item for pair in sizes for item in pair], note=note)


def _place_arm(placer: Placer, arm: Graph, results: Sequence[View], merged: Axes) -> None:
    fixed = {index: view for index, view in enumerate(results) if view.buffer.storage is not Storage.VARIABLE}
    outputs = placer.place_graph(arm, [], fixed)
    if outputs:  # an arm that can only fail has none
        for view, result in zip(outputs, results):
            _assign(placer, view, result)
        _set_sizes(placer, _sizes_of(outputs, merged))


def place_branch(placer: Placer, node: Node) -> None:
    merged: Axes = node.attributes["merged"]
    variables = {index for _, index, _ in merged}
    for index, value in enumerate(node.outputs):
        if index in variables:
            placer.views[value] = dense_view(value, Storage.VARIABLE)
        else:
            placer.destination(value, "strided")
    results = [placer.views[value] for value in node.outputs]

    scope = placer.stretch.scope
    after = Stretch(scope)
    if_true, if_false = Stretch(Scope(scope, after)), Stretch(Scope(scope, after))
    placer.act(DECLARE, results)
    placer.act("jump", [placer.view(node.inputs[0])], parameters=[if_false])
    placer.start(if_true)
    _place_arm(placer, node.attributes["if_true"], results, merged)
    placer.act("jump", parameters=[after])
    placer.start(if_false)
    _place_arm(placer, node.attributes["if_false"], results, merged)
    placer.start(after, [symbol for symbol, _, _ in merged])


def _uses(views: Sequence[View], buffer: Buffer) -> bool:
    return any(view.buffer is buffer for view in views)


def _compute_in_place(actions: Sequence[Action], result: View, target: View) -> bool:
    """Has a body compute a result in the carried value's place, if the old value is not needed once that is begun."""
    is_whole = result.buffer.size == target.buffer.size and result.is_same_as(target._replace(buffer=result.buffer))
    writers = [position for position, action in enumerate(actions) if _uses(action.outputs, result.buffer)]
    if not is_whole or not writers or result.buffer.loan or 0 in result.shape:
        return False
    first, *later = actions[writers[0] :]
    for position, view in enumerate(first.inputs):
        harmless = position in first.overwritable and view.is_same_as(target) and first.outputs[0].is_same_as(result)
        if view.buffer is target.buffer and not harmless:
            return False
    if any(_uses(action.inputs, target.buffer) for action in later):
        return False

    def redirected(views: Sequence[View]) -> list[View]:
        return [view._replace(buffer=target.buffer) if view.buffer is result.buffer else view for view in views]

    for action in (first, *later):
        action.inputs, action.outputs = redirected(action.inputs), redirected(action.outputs)
    return True


class _Loop:
    """The condition counts as the first carried value. The body's other outputs are items, which are stacked."""

    def __init__(self, placer: Placer, node: Node) -> None:
        self.placer = placer
        self.body: Graph = node.attributes["body"]
        count = len(node.inputs) - 2  # of the node's outputs that are carried
        varying: Axes = node.attributes["varying"]
        self.carried_axes = [(symbol, index + 1, axis) for symbol, index, axis in varying if index < count]
        self.item_axes = [(symbol, index - count, axis - 1) for symbol, index, axis in varying if index >= count]
        self.has_items = fresh_symbol("whether the loop has run")
        self.symbols = [self.has_items, *(symbol for symbol, _, _ in varying)]
        self.counter = dense_view(Type(INT64, ()))
        self.stacks = [dense_view(value, Storage.VARIABLE) for value in node.outputs[count:]]
        self.carried: list[View] = []
        self.growths: dict[int, Growth] = {}
        variables = {index for _, index, _ in self.carried_axes}
        for index, value in enumerate(self.body.inputs[1:]):
            if index not in variables:
                self.carried.append(dense_view(value))
            elif growth := find_growth(value, self.body.outputs[index]):
                self.carried.append(growth.old)
                self.growths[index] = growth
                self.symbols += [growth.capacity, growth.start]
            else:
                self.carried.append(dense_view(value, Storage.VARIABLE))

    def begin(self, initial: Sequence[View]) -> None:
        placer = self.placer
        placer.act(DECLARE, [*self.carried, *self.stacks])
        placer.copy(placer.view(constant(-1, INT64)), self.counter)
        for view, target in zip(initial, self.carried):
            _assign(placer, view, target)
        sizes = _sizes_of(initial, self.carried_axes)
        for index, growth in self.growths.items():
            sizes += growth.first_sizes(initial[index])
        if self.item_axes:
            sizes += [(self.has_items, 0), *((symbol, 0) for symbol, _, _ in self.item_axes)]
        _set_sizes(placer, sizes)

    def iterate(self) -> None:
        placer, first = self.placer, self.placer.stretch
        targets = {index: growth.new for index, growth in self.growths.items()}
        outputs = placer.place_graph(self.body, [self.counter, *self.carried], targets)
        results, items = outputs[: len(self.carried)], outputs[len(self.carried) :]
        sizes = _sizes_of(results, self.carried_axes) + self._stack(items)
        for growth in self.growths.values():
            growth.skip_copy(action for stretch in placer.stretches[first.number :] for action in stretch.actions)
            sizes += growth.next_sizes()
        if scalar_of(self.body.outputs[0]):
            results[0] = self.carried[0]  # it is true already, or the body would not have run
        self._update_in_place(results, placer.stretches[first.number : placer.stretch.number])
        self._carry(results)
        _set_sizes(placer, sizes)

    def _stack(self, items: Sequence[View]) -> Sizes:
        for item, stack in zip(items, self.stacks):
            dense = item if item.has_layout("dense") else self.placer.copy(item, dense_view(item))
            self.placer.act("append", [dense, self.counter], [region_of(stack.buffer)])
        sizes = _sizes_of(items, self.item_axes)
        for symbol, size in sizes:
            unchanged = dims.select(self.has_items.size, dims.equal(symbol.size, size), 1)
            self.placer.require(unchanged, "a scan output's size changes from {0} to {1}", (symbol.size, size))
        return [*sizes, (self.has_items, 1)] if sizes else []

    def _update_in_place(self, results: list[View], earlier: Sequence[Stretch]) -> None:
        """For results that are written wholly in the body's last stretch, which follows the `earlier` ones."""
        begun = [view for stretch in earlier for action in stretch.actions for view in action.outputs]
        for index, target in enumerate(self.carried):
            result, others = results[index], results[:index] + results[index + 1 :]
            if target.buffer.storage is Storage.VARIABLE or _uses(self.carried, result.buffer):
                continue
            if _uses(others, result.buffer) or _uses(others, target.buffer) or _uses(begun, result.buffer):
                continue
            if _compute_in_place(self.placer.stretch.actions, result, target):
                results[index] = target

    def _carry(self, results: Sequence[View]) -> None:
        placer = self.placer
        changes = []
        for index, (view, target) in enumerate(zip(results, self.carried)):
            if index in self.growths or view.is_same_as(target):
                continue
            if _uses(self.carried, view.buffer):  # it is set aside before any carried value is overwritten
                view = placer.copy(view, dense_view(view))
            changes.append((view, target))
        for view, target in changes:
            _assign(placer, view, target)
        for growth in self.growths.values():  # last, since other results may lie in these
            new, old = growth.new.buffer, growth.old.buffer
            placer.stretch.actions.append(move(new, old, new.size, placer.sources))


def place_loop(placer: Placer, node: Node) -> None:
    loop = _Loop(placer, node)
    limit, *initial = [placer.view(value) for value in node.inputs]
    loop.begin(initial)

    after = Stretch(placer.stretch.scope)
    test = placer.start(Stretch(Scope(after.scope, after, repeats=True)), loop.symbols)
    placer.act("loop", [limit, loop.carried[0]], [loop.counter], [after])
    # The body is bound apart from the test, since the last sizes need not suit another iteration.
    placer.start(Stretch(Scope(test.scope, after, repeats=True)))
    loop.iterate()
    placer.act("jump", parameters=[test])

    placer.start(after, loop.symbols)
    if trips := node.attributes["trips"]:
        placer.read_sizes(loop.counter, [trips])
    placer.views.update(zip(node.outputs, loop.carried[1:] + loop.stacks))
