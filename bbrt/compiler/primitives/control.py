"""Branches and loops. Their bodies are given as Python functions, which may use outer values freely."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import builder, building, each_output, given_types, primitive
from bbrt.compiler.ir.captures import lift
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim, Symbol
from bbrt.compiler.ir.elements import BOOL, INT64, OBJECT
from bbrt.compiler.ir.graph import Graph, Node, Type, Value
from bbrt.compiler.ir.guards import GUARD, Undecided, decide, in_example, requirement
from bbrt.compiler.primitives.contents import contents_of
from bbrt.compiler.primitives.objects import covering, pack
from bbrt.compiler.primitives.sizes import fresh_symbol
from bbrt.compiler.primitives.views import reshape
from bbrt.errors import ModelError

Body = Callable[..., Sequence[Value]]


class RanksDiffer(Undecided):
    """The arms of a branch give values of different ranks."""


class RankChanges(Undecided):
    """A loop's body changes the rank of a value that it carries."""


def subgraph(function: Body, types: Sequence[Type] = ()) -> Graph:
    """Records what `function` builds from parameters of these types."""
    with building() as inner:
        inputs = [Value(type) for type in types]
        outputs = list(function(*inputs))
    return lift(Graph(inputs, inner.nodes, outputs))


def with_inputs(node: Node, values: Mapping[Value, Value]) -> tuple[list[Value], dict[str, Any]]:
    """A recorded node's inputs and attributes, with what it reads replaced as `values` says."""
    attributes = dict(node.attributes)
    for name, body in node.attributes.items():
        if isinstance(body, Graph):
            captures = [(values.get(outer, outer), inner) for outer, inner in body.captures]
            attributes[name] = Graph(body.inputs, body.nodes, body.outputs, captures)
    return [values.get(value, value) for value in node.inputs], attributes


def replay(node: Node, values: Mapping[Value, Value]) -> list[Value]:
    """Builds a recorded node again. Its bodies are built again too, since passes change a body in place."""
    inputs, attributes = with_inputs(node, values)
    for name, body in attributes.items():
        if isinstance(body, Graph):
            attributes[name] = copied(body)
    return each_output(node.op(*inputs, **attributes))


def copied(graph: Graph) -> Graph:
    return subgraph(lambda *inputs: inline(graph, inputs), [value.type for value in graph.inputs])


def inline(graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    """Builds a recorded graph's nodes again, on inputs of the same types."""
    values = dict(zip(graph.inputs, inputs, strict=True)) | {inner: outer for outer, inner in graph.captures}
    own = builder().sources
    for node in graph.nodes:
        builder().sources = node.sources
        values.update(zip(node.outputs, replay(node, values)))
    builder().sources = own
    return [values.get(value, value) for value in graph.outputs]


def _scalar(value: Value, element: int, what: str) -> Value:
    require(value.element == element, "{0} must be {1}, but is {2}", what, Type(element, ()), value)
    same_size(value.size, 1, f"the number of elements of {what} and 1")
    return reshape(value, ())


def _known(scalar: Value) -> Dim | None:
    contents = contents_of(scalar)
    return None if contents is None else contents.item()


@primitive(given_types, final=True)
def branched(
    condition: Value,
    *,
    if_true: Graph,
    if_false: Graph,
    types: Sequence[Type],
    merged: Sequence[tuple[Symbol, int, int]],
) -> None:
    """Each of `merged` is a symbol, and the output and axis from which the arm that runs sets it."""


def _failing_arm(error: ModelError) -> Graph:
    """An arm that cannot be compiled is an error only when it is taken. It never gets as far as giving outputs."""

    def fail() -> list[Value]:
        is_in_doubt = isinstance(error, Undecided) or builder().compilation.guesses_late
        requirement(condition=0, message=GUARD if is_in_doubt else f"this branch cannot run: {error}", details=())
        return []

    return subgraph(fail)


def only_arm(condition: Value, taken: bool, error: ModelError) -> bool:
    """Requires that the other arm, which has this error, is not taken. False if only data can tell."""
    known = _known(_scalar(condition, BOOL, "the condition"))
    if known is None:
        return False
    if isinstance(error, Undecided) or builder().compilation.guesses_late:
        decide(known, "the condition", guess=int(taken))
    else:
        require(known if taken else dims.equal(known, 0), "this branch cannot run: {0}", error)
    return True


def guess_true(condition: Value) -> bool:
    """Leaves a guard that the condition holds. False if only data can tell, for then either way is as likely."""
    known = _known(_scalar(condition, BOOL, "the condition"))
    return known is not None and decide(known, "the condition", guess=1) == 1


def _pack_unlike_outputs(first: Graph, second: Graph) -> None:
    for index, (a, b) in enumerate(zip(first.outputs, second.outputs)):
        if a.rank != b.rank or (a.element == OBJECT) != (b.element == OBJECT):
            for arm in (first, second):
                with building() as inner:
                    arm.outputs[index] = pack(arm.outputs[index])
                arm.nodes += inner.nodes


def branch(condition: Value, if_true: Body, if_false: Body, ends_model: bool = False) -> list[Value]:
    """If the results are the model's outputs, their ranks may differ: they then leave as objects."""
    condition = _scalar(condition, BOOL, "the condition")
    known = _known(condition)
    if isinstance(known, int) or (known is not None and in_example(known) is not None):
        return list(if_true() if decide(known, "the condition") else if_false())
    first_inner = fresh_symbol().serial
    arms: list[Graph | ModelError] = []
    for function in (if_true, if_false):
        try:
            arms.append(subgraph(function))
        except ModelError as error:
            is_piece = builder().compilation.example is not None  # whose guards must all be checked as it starts
            if isinstance(error, RanksDiffer) or (isinstance(error, Undecided) and is_piece):
                raise
            arms.append(error)
    survivors = [arm for arm in arms if isinstance(arm, Graph)]
    errors = [arm for arm in arms if isinstance(arm, ModelError)]
    if not survivors:
        raise next((error for error in errors if isinstance(error, Undecided)), errors[0])
    if errors and only_arm(condition, arms[0] is survivors[0], errors[0]):
        return list(if_true() if arms[0] is survivors[0] else if_false())
    if ends_model and not errors:
        _pack_unlike_outputs(*survivors)

    first, second = survivors[0].outputs, survivors[-1].outputs
    require(len(first) == len(second), "the branches give {0} and {1} values", len(first), len(second))
    types, merged = [], []
    for index, (a, b) in enumerate(zip(first, second)):
        require(a.element == b.element, "the branches give {0} and {1}", a, b)
        if a.rank != b.rank:
            raise RanksDiffer(f"the branches give values of different ranks, {a} and {b}")
        shape = list(a.shape)
        for axis, (size, other) in enumerate(zip(a.shape, b.shape)):
            if size != other or _is_newer(size, first_inner):
                merged.append((fresh_symbol(), index, axis))
                shape[axis] = merged[-1][0].size
        types.append(Type(a.element, shape, covering(a.container, b.container)))
    graphs = [arm if isinstance(arm, Graph) else _failing_arm(arm) for arm in arms]
    return branched(condition, if_true=graphs[0], if_false=graphs[1], types=tuple(types), merged=tuple(merged))


def _is_newer(size: Dim, serial: int) -> bool:
    return any(symbol.serial >= serial for symbol in dims.symbols_of(size))


@primitive(given_types, final=True)
def looped(
    limit: Value,
    condition: Value,
    *initial: Value,
    body: Graph,
    types: Sequence[Type],
    varying: Sequence[tuple[Symbol, int, int]],
    trips: Symbol | None,
) -> None:
    """`body` maps (counter, condition, carried...) to (condition, carried..., items...); the outputs are the last
    carried values and the items stacked. Each of `varying` is a symbol, and the output and axis whose size it is.
    `trips` is set to the number of iterations, if that is needed and is not known beforehand.
    """


def _varying_symbol() -> Symbol:
    symbol = fresh_symbol()
    symbol.varies = True
    return symbol


def loop(
    limit: Value | None, condition: Value | None, initial: Sequence[Value], body: Body, identity: Hashable = None
) -> list[Value]:
    """Runs `body` while the counter is under `limit` and the condition holds; either may be None.

    A loop inside another is built several times. With an `identity`, each time starts from what the last one found to
    change, or the time would double with every level.
    """
    limit = constant(dims.LARGEST, INT64) if limit is None else _scalar(limit, INT64, "the trip count")
    condition = constant(True) if condition is None else _scalar(condition, BOOL, "the condition")
    first_inner = fresh_symbol().serial
    containers = [value.container for value in initial]
    memory = {} if identity is None else builder().compilation.memory
    key = "loop", identity, repr(containers), *(value.rank for value in initial)
    opened, containers = memory.setdefault(key, ([], containers))
    varying = {place: _varying_symbol() for place in opened}
    shapes = [list(value.shape) for value in initial]
    for (index, axis), symbol in varying.items():
        shapes[index][axis] = symbol.size

    def iteration(counter: Value, going: Value, *carried: Value) -> list[Value]:
        builder().counters += (counter,)
        keep_going, *results = body(counter, constant(True), *carried)  # the condition holds whenever the body runs
        require(len(results) >= len(initial), "the body gives {0} values for {1} carried", len(results), len(initial))
        return [_scalar(keep_going, BOOL, "the body's condition"), *results]

    settled = False
    while not settled:  # each round opens the axes that the last one saw change
        types = [Type(value.element, tuple(shape), kind) for value, shape, kind in zip(initial, shapes, containers)]
        graph = subgraph(iteration, [Type(INT64, ()), Type(BOOL, ()), *types])
        settled = True
        for index, (before, after) in enumerate(zip(graph.inputs[2:], graph.outputs[1:])):
            if (before.element, before.rank) != (after.element, after.rank):
                error = RankChanges if before.element == after.element else ModelError
                raise error(f"a carried value changes from {before} to {after}")
            containers[index] = covering(before.container, after.container)
            settled = settled and containers[index] == before.container
            for axis, (size, other) in enumerate(zip(before.shape, after.shape)):
                if size != other and (index, axis) not in varying:
                    opened.append((index, axis))
                    varying[index, axis] = _varying_symbol()
                    shapes[index][axis], settled = varying[index, axis].size, False

    items = graph.outputs[1 + len(initial) :]
    count = _known(limit) if _known(condition) == 1 == _known(graph.outputs[0]) else None
    trips = fresh_symbol() if items and count is None else None
    for index, item in enumerate(items, len(initial)):
        require(item.element != OBJECT, "a scan output must be a tensor")
        shape = [trips.size if trips else dims.maximum(count, 0), *item.shape]  # type: ignore[arg-type]
        for axis, size in enumerate(item.shape, 1):
            if _is_newer(size, first_inner):
                varying[index, axis] = _varying_symbol()
                shape[axis] = varying[index, axis].size
        types.append(Type(item.element, shape))
    places = tuple((symbol, index, axis) for (index, axis), symbol in varying.items())
    return looped(limit, condition, *initial, body=graph, types=tuple(types), varying=places, trips=trips)
