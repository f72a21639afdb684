"""Lays out branches and loops as jumps.

A value whose size differs from one path or iteration to the next is a *variable*: it has a region of its own, which
each writer reserves at a point where the region holds nothing that is still needed.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.constants import constant, scalar_of
from bbrt.compiler.ir.dims import Dim, Symbol
from bbrt.compiler.ir.elements import INT64
from bbrt.compiler.ir.graph import Graph, Node, Type, Value
from bbrt.compiler.primitives.sizes import fresh_symbol
from bbrt.compiler.schedule.actions import Scope, Stretch, dense_view
from bbrt.compiler.schedule.strides import View

if TYPE_CHECKING:
    from bbrt.compiler.schedule.place import Placer

Places = Sequence[tuple[Symbol, int, int]]


def _variable(placer: Placer, value: Value) -> View:
    view = dense_view(value, pooled=False)
    view.buffer.home = placer.stretch
    return view


def _assign(placer: Placer, source: View, variable: View) -> None:
    own = dense_view(source)
    placer.stretch.reserved.append((variable.buffer, own.buffer.size))
    placer.copy(source, own._replace(buffer=variable.buffer))


def _set_sizes(placer: Placer, sizes: Sequence[tuple[Symbol, Dim]]) -> None:
    if sizes:
        note = ", ".join(f"{symbol.name} = {size}" for symbol, size in sizes)
        placer.act("set_sizes", (), (), *(item for pair in sizes for item in pair), note=note)


def place_branched(placer: Placer, node: Node, if_true: Graph, if_false: Graph, merged: Places, **others: Any) -> None:
    scope = placer.stretch.scope
    variables = {index for _, index, _ in merged}
    for index, value in enumerate(node.outputs):
        if index in variables:
            placer.views[value] = _variable(placer, value)
        else:
            placer.destination(value, "strided")
    results = [placer.views[value] for value in node.outputs]
    otherwise, after = Stretch(Scope(scope)), Stretch(scope)
    placer.act("", (), results)
    placer.act("jump", [placer.view(node.inputs[0])], (), otherwise)
    for arm, stretch in ((if_true, Stretch(Scope(scope))), (if_false, otherwise)):
        placer.start(stretch)
        if arm.outputs:
            placer.wanted.update(
                (value, view) for index, (value, view) in enumerate(zip(arm.outputs, results)) if index not in variables
            )
        outputs = placer.place_graph(arm, [])
        for index, (view, result) in enumerate(zip(outputs, results)):
            if index in variables:
                _assign(placer, view, result)
            else:
                placer.copy(view, result)
        _set_sizes(placer, [(symbol, outputs[index].shape[axis]) for symbol, index, axis in merged if outputs])
        if arm is if_true:
            placer.act("jump", (), (), after)
    placer.start(after, [symbol for symbol, _, _ in merged])


def _compute_in_place(body: Stretch, results: Sequence[View], index: int, target: View) -> bool:
    """Moves a carried result into its variable, if the old value is not needed once that result is begun."""
    result = results[index]
    sharing = [view for view in results if view.buffer in (result.buffer, target.buffer)]
    whole = result.buffer.size == target.buffer.size and result.is_same_as(target._replace(buffer=result.buffer))
    if len(sharing) > 1 or not whole or not result.buffer.pooled or result.buffer.home is not body or 0 in result.shape:
        return False
    first, *later = itertools.dropwhile(
        lambda action: all(v.buffer is not result.buffer for v in action.outputs), body.actions
    )
    for position, view in enumerate(first.inputs):
        harmless = position in first.overwritable and view.is_same_as(target)
        if view.buffer is target.buffer and not (harmless and first.outputs[0].is_same_as(result)):
            return False
    if any(view.buffer is target.buffer for action in later for view in action.inputs):
        return False
    for action in (first, *later):
        action.inputs, action.outputs = (
            [view._replace(buffer=target.buffer) if view.buffer is result.buffer else view for view in views]
            for views in (action.inputs, action.outputs)
        )
    return True


def place_looped(placer: Placer, node: Node, body: Graph, varying: Places, trips: Symbol | None, **others: Any) -> None:
    scope, count = placer.stretch.scope, len(node.inputs) - 2
    limit, *initial = [placer.view(value) for value in node.inputs]  # the condition is carried like the rest
    variables = {index + 1 for _, index, _ in varying if index < count}
    carried = [
        _variable(placer, value) if index in variables else dense_view(value)
        for index, value in enumerate(body.inputs[1:])
    ]
    stacks = [_variable(placer, value) for value in node.outputs[count:]]
    counter = placer.copy(placer.view(constant(-1, INT64)), dense_view(Type(INT64, ())))
    item_sizes = [(symbol, index - count, axis - 1) for symbol, index, axis in varying if index >= count]
    started = fresh_symbol("the loop's iterations")

    def carry(values: Sequence[View], sizes: Sequence[tuple[Symbol, Dim]]) -> None:
        for index, (view, target) in enumerate(zip(values, carried)):
            if index in variables:
                _assign(placer, view, target)
            else:
                placer.copy(view, target)
        _set_sizes(
            placer, [*sizes] + [(s, values[index + 1].shape[axis]) for s, index, axis in varying if index < count]
        )

    carry(initial, [(symbol, 0) for symbol, _, _ in item_sizes] + [(started, 0)] * bool(item_sizes))
    symbols = [started, *(symbol for symbol, _, _ in varying)]
    head, after = placer.start(Stretch(Scope(scope)), symbols), Stretch(scope)
    placer.act("loop", [limit, carried[0]], [counter], after)
    # Bound apart from the test, since the last sizes need not suit another iteration.
    inside = placer.start(Stretch(Scope(head.scope)))
    outputs = placer.place_graph(body, [counter, *carried])
    items = outputs[count + 1 :]
    for item, stack in zip(items, stacks):
        dense = item if item.has_layout("dense") else placer.copy(item, dense_view(item))
        placer.act("append", [dense, counter], (), stack.buffer)
    sizes = [(symbol, items[index].shape[axis]) for symbol, index, axis in item_sizes]
    for symbol, size in sizes:
        unchanged = dims.select(started.size, dims.equal(symbol.size, size), 1)
        placer.require(unchanged, "a scan output's size changes from {0} to {1}", (symbol.size, size))
    if scalar_of(body.outputs[0]):
        outputs[0] = carried[0]  # it is true already, or the body would not have run
    if placer.stretch is inside:
        for index, target in enumerate(carried):
            if index not in variables and _compute_in_place(inside, outputs[: count + 1], index, target):
                outputs[index] = target
    # What is still to be read from a carried value is set aside before any of them is overwritten.
    overwritten = {view.buffer for view in carried}
    following = [
        view
        if view.buffer not in overwritten or (view.is_same_as(target) and index not in variables)
        else placer.copy(view, dense_view(view))
        for index, (view, target) in enumerate(zip(outputs, carried))
    ]
    if variables:
        placer.start(Stretch(inside.scope))
    carry(following, sizes + [(started, 1)] * bool(sizes))
    placer.act("jump", (), (), head)
    placer.act("", [limit, counter, *carried, *(placer.views[inner] for _, inner in body.captures)])
    placer.start(after, symbols)
    if trips:
        placer.act("read_sizes", [counter], (), trips, note=trips.name)
        placer.start(Stretch(scope), [trips])
    placer.views.update(zip(node.outputs, carried[1:] + stacks))
