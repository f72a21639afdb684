"""The operators that Python runs between pieces, where the rank of what they give follows from data."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bbrt.compiler.ir.elements import FLOAT32, element_of
from bbrt.compiler.ir.graph import Graph
from bbrt.compiler.pieces import Datum
from bbrt.errors import RunError
from bbrt.program import dtype_of
from bbrt.runtime.containers import Items
from bbrt.runtime.hosted import objects


class Body(NamedTuple):
    graph: Graph
    run: Callable[..., list[Datum]]


def _stacks(body: Body, count: int, rows: list[list[Datum]]) -> list[np.ndarray]:
    """The body's last `count` outputs over all iterations. With none, they have the types that it declares."""
    if rows:
        return [np.stack([item.content for item in column]) for column in zip(*rows)]
    stacks = []
    for value in body.graph.outputs[len(body.graph.outputs) - count :]:
        element, sizes = body.graph.declared.get(value, (FLOAT32, None))
        shape = [size if isinstance(size, int) else 0 for size in sizes or ()]
        stacks.append(np.zeros([0, *shape], dtype_of(element or FLOAT32)))
    return stacks


def If(condition: Datum, *, then_branch: Body, else_branch: Body) -> list[Datum]:
    return (then_branch if condition.content.item() else else_branch).run()


def Loop(limit: Datum | None = None, condition: Datum | None = None, *initial: Datum, body: Body) -> list[Datum]:
    counter_shape, condition_shape = (body.graph.scalar_shape(value) for value in body.graph.inputs[:2])
    going, carried, rows = condition is None or condition.content.item(), list(initial), []
    for counter in itertools.count() if limit is None else range(limit.content.item()):
        if not going:
            break
        test, *results = body.run(
            Datum(np.full(counter_shape, counter, np.int64)), Datum(np.full(condition_shape, True)), *carried
        )
        going, carried = test.content.item(), results[: len(initial)]
        rows.append(results[len(initial) :])
    return carried + [Datum(stack) for stack in _stacks(body, len(body.graph.outputs) - 1 - len(initial), rows)]


def Scan(
    *values: Datum,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Datum]:
    states, zeros, rows = list(values[:-num_scan_inputs]), itertools.repeat(0), []
    inputs = zip(values[-num_scan_inputs:], scan_input_axes or zeros, scan_input_directions or zeros)
    scanned = [np.moveaxis(x.content, axis, 0)[:: -1 if backward else 1] for x, axis, backward in inputs]
    if len({len(x) for x in scanned}) > 1:
        raise RunError(f"the scanned axes differ in length: {[len(x) for x in scanned]}")
    for index in range(len(scanned[0])):
        results = body.run(*states, *(Datum(x[index, ...]) for x in scanned))
        states = results[: len(states)]
        rows.append(results[len(states) :])
    stacks = _stacks(body, len(body.graph.outputs) - len(states), rows)
    outputs = zip(stacks, scan_output_axes or zeros, scan_output_directions or zeros)
    return states + [Datum(np.moveaxis(x[:: -1 if backward else 1], 0, axis)) for x, axis, backward in outputs]


def SequenceMap(*inputs: Datum, body: Body) -> list[Datum]:
    lengths = {len(each.content) for each in inputs if each.container}
    if len(lengths) != 1:
        raise RunError(f"expected sequences of one length, found {sorted(lengths)}")
    rows = [
        body.run(*(_item(each, each.content[index]) if each.container else each for each in inputs))
        for index in range(lengths.pop())
    ]
    sequences = []
    for number, value in enumerate(body.graph.outputs):
        items = [row[number].content for row in rows]
        element = element_of(items[0].dtype) if items else body.graph.declared.get(value, (FLOAT32, None))[0]
        sequences.append(Datum(Items(items), ["sequence", ["tensor", element, None]]))
    return sequences


def _item(holder: Datum, content: Any) -> Datum:
    container = holder.container[1]
    if container[0] == "sequence" and not isinstance(content, Items):  # an optional that stands for its sequence
        container = container[1]
    return Datum.of(content, container)


def SequenceAt(sequence: Datum, position: Datum) -> list[Datum]:
    return [_item(sequence, *objects.at(sequence.content, position.content))]


def ConcatFromSequence(sequence: Datum, *, axis: int, new_axis: int = 0) -> list[Datum]:
    return [Datum(*objects.join(sequence.content, axis=axis, new_axis=bool(new_axis)))]


def OptionalGetElement(optional: Datum) -> list[Datum]:
    return [_item(optional, *objects.present(optional.content))]


INTERPRETED: dict[str, Callable[..., list[Datum]]] = {
    function.__name__: function
    for function in (If, Loop, Scan, SequenceMap, SequenceAt, ConcatFromSequence, OptionalGetElement)
}
