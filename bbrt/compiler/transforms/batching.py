"""Batching: builds a graph once for a whole batch, whose axis comes first in every value that depends on it.

A rule takes the batch's size, which inputs have the batch axis, and the primitive's own arguments. Where there is no
rule, or it gives None, the node runs in a loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import builder, each_output
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOATS
from bbrt.compiler.ir.graph import Graph, Node, Type, Value
from bbrt.compiler.primitives import convolution, elementwise, indexing, products, reductions, triangular, views
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.control import branched, loop, looped, replay, subgraph, with_inputs
from bbrt.compiler.primitives.indexing import INDEXED, choose, gather
from bbrt.compiler.primitives.products import matmul, swap_last_axes
from bbrt.compiler.primitives.views import along, broadcast_to, move_axis, reshape, with_rank
from bbrt.compiler.transforms import captured, closed, dependents, loop_dependents, nodes_within, recorded
from bbrt.compiler.transforms.definitions import DEFINITIONS

Flags = Sequence[bool]
RULES: dict[Any, Callable[..., Value | None]] = {}


def _rule(primitive: Any) -> Callable[[Any], Any]:
    return lambda function: RULES.setdefault(primitive, function)


def _spread(x: Value, size: Dim, flag: bool = False) -> Value:
    return x if flag else broadcast_to(x, (size, *x.shape))


def _aligned(x: Value, flag: bool, rank: int) -> Value:
    """`x` with a batch axis, which may be of size 1, and `rank` axes after it."""
    return reshape(x, (x.shape[0], *(1,) * (rank + 1 - x.rank), *x.shape[1:])) if flag else with_rank(x, rank + 1)


def _shift_axes(node: Node, size: Dim, flags: Flags, *inputs: Value, **attributes: Any) -> Value | None:
    """For the primitives that follow any layout."""
    if node.op in (views.concatenate, reductions.reduce):
        operands = [_spread(x, size, flag) for x, flag in zip(inputs, flags)]
    elif node.op in (elementwise.mapped, elementwise.step) or not any(flags[1:]):
        operands = [_aligned(x, flag, x.rank - flag) for x, flag in zip(inputs, flags)]
    else:
        return None
    if "axis" in attributes:
        attributes["axis"] += 1
    if "axes" in attributes:
        attributes["axes"] = tuple(axis + 1 for axis in attributes["axes"])
    return node.op(*operands, **attributes)  # type: ignore[no-any-return]


_rule(views.reshaped)(lambda size, flags, x, shape: reshape(x, (size, *shape)))
_rule(views.broadcasted)(lambda size, flags, x, shape: views.broadcasted(x, shape=(size, *shape)))
_rule(views.transposed)(lambda size, flags, x, permutation: views.transpose(x, (0, *(a + 1 for a in permutation))))
_rule(products.dense)(lambda size, flags, *inputs: products.dense(*inputs))
_rule(triangular.cholesky)(lambda size, flags, a: triangular.cholesky(a))


@_rule(products.product)
def _product(size: Dim, flags: Flags, a: Value, b: Value) -> Value:
    if not flags[1] and b.rank == 2:
        return reshape(matmul(reshape(a, (size * a.shape[1], a.shape[2])), b), (size, a.shape[1], b.shape[1]))
    if not flags[0] and a.rank == 2 and b.shape[-1] == 1:
        return reshape(matmul(reshape(b, b.shape[:2]), swap_last_axes(a)), (size, a.shape[0], 1))
    return matmul(a, b)


@_rule(triangular.solve_triangular)
def _solve_triangular(size: Dim, flags: Flags, a: Value, b: Value, *, lower: bool) -> Value:
    rank = max(a.rank - flags[0], b.rank - flags[1])
    return triangular.solve_triangular(_aligned(a, flags[0], rank), _aligned(b, flags[1], rank), lower=lower)  # type: ignore[no-any-return]


@_rule(convolution.convolved)
def _convolved(size: Dim, flags: Flags, x: Value, *weights: Value, **attributes: Any) -> Value | None:
    if any(flags[1:]):
        return None
    y = convolution.convolved(reshape(x, (size * x.shape[1], *x.shape[2:])), *weights, **attributes)
    return reshape(y, (*x.shape[:2], *y.shape[1:]))


def _following(follows: Sequence[int], flag: bool) -> tuple[int, ...]:
    return (0,) * flag + tuple(INDEXED if axis == INDEXED else axis + 1 for axis in follows)


@_rule(indexing.take)
def _take(size: Dim, flags: Flags, x: Value, indices: Value, *, follows: Any, shape: Any) -> Value:
    indices = _aligned(indices, flags[1], len(shape) + 1)
    return indexing.take(x, indices, follows=_following(follows, flags[0]), shape=(size, *shape))  # type: ignore[no-any-return]


@_rule(indexing.gathered)
def _gathered(size: Dim, flags: Flags, x: Value, indices: Value, *, axis: int) -> Value | None:
    if all(flags):
        return _through(indexing.gathered.implementation, size, flags, x, indices, axis=axis)
    return gather(x, indices, axis=axis + 1) if flags[0] else move_axis(gather(x, indices, axis=axis), axis, 0)


@_rule(indexing.scatter)
def _scatter(size: Dim, flags: Flags, x: Value, indices: Value, updates: Value, *, follows: Any, reduction: str) -> Any:
    x, updates = _spread(x, size, flags[0]), _spread(updates, size, flags[2])
    indices = _aligned(indices, flags[1], updates.rank)
    return indexing.scatter(x, indices, updates, follows=_following(follows, True), reduction=reduction)


def _through(definition: Callable[..., Value], size: Dim, flags: Flags, *inputs: Value, **attributes: Any) -> Value:
    entries = [Value(Type(x.element, x.shape[flag:])) for x, flag in zip(inputs, flags)]
    graph, _ = recorded(functools.partial(definition, **attributes), entries)
    return batched(graph, inputs, [value for value, flag in zip(graph.inputs, flags) if flag], size)[0]


def _cannot_fail(node: Node) -> bool:
    """Whether a node may run on entries of the batch that its branch was not meant for."""
    if node.op is elementwise.mapped:
        return node.inputs[-1].element in FLOATS or not node.attributes["function"].name.endswith(
            ("DIVIDE", "REMAINDER")
        )
    safe = (views.reshaped, views.broadcasted, views.transposed, products.product, products.dense, branched)
    return bool(node.op.follows_layout) or node.op in safe


def _batched_types(node: Node, size: Dim, carried: int) -> tuple[Type, ...]:
    """The batch axis comes after the axis of iterations, in the results that have one."""
    return tuple(
        Type(value.element, (*value.shape[: index >= carried], size, *value.shape[index >= carried :]))
        for index, value in enumerate(node.outputs)
    )


class _Batch:
    def __init__(self, values: dict[Value, Value], mapped: Collection[Value], size: Dim) -> None:
        self.values, self.mapped, self.size = values, set(mapped), size

    def value(self, recorded: Value) -> Value:
        return self.values.get(recorded, recorded)

    def spread(self, recorded: Value) -> Value:
        return _spread(self.value(recorded), self.size, recorded in self.mapped)

    def build(self, graph: Graph) -> _Batch:
        own = builder().sources
        for node in graph.nodes:
            builder().sources = node.sources
            if self.mapped.isdisjoint(node.reads):
                self.values.update(zip(node.outputs, replay(node, self.values)))
            else:
                self.values.update(zip(node.outputs, each_output(self.at_once(node) or self.one_by_one(node))))
                self.mapped.update(node.outputs)
        builder().sources = own
        return self

    def body(self, graph: Graph, inputs: Sequence[Value] = (), mapped: Collection[Value] = ()) -> _Batch:
        values = dict(zip(closed(graph).inputs, [*inputs, *map(self.value, captured(graph))], strict=True))
        inner = [inner for outer, inner in graph.captures if outer in self.mapped]
        return _Batch(values, [*inner, *mapped], self.size).build(graph)

    def at_once(self, node: Node) -> Any:
        if node.bodies:
            return self.branch(node) if node.op is branched else self.loop(node)
        arguments: Any = (self.size, [value in self.mapped for value in node.inputs], *map(self.value, node.inputs))
        if node.op in RULES:
            return RULES[node.op](*arguments, **node.attributes)
        if node.op.follows_layout:
            return _shift_axes(node, *arguments, **node.attributes)
        return _through(DEFINITIONS[node.op], *arguments, **node.attributes) if node.op in DEFINITIONS else None

    def one_by_one(self, node: Node) -> list[Value]:
        def entry(counter: Value, going: Value) -> list[Value]:
            values = {value: self.value(value) for value in node.reads}
            values |= {value: gather(values[value], counter, axis=0) for value in values if value in self.mapped}
            return [going, *replay(node, values)]

        return loop(tensor_of(self.size), None, [], entry)

    def branch(self, node: Node) -> list[Value] | None:
        def results(arm: Graph) -> list[Value]:
            return [*map(self.body(arm).spread, arm.outputs)]

        arms, condition = {name: node.attributes[name] for name in ("if_true", "if_false")}, self.value(node.inputs[0])
        if node.inputs[0] not in self.mapped:
            graphs = {name: subgraph(functools.partial(results, arm)) for name, arm in arms.items()}
            return branched(condition, **graphs, types=_batched_types(node, self.size, len(node.outputs)), merged=())  # type: ignore[no-any-return]
        if not all(map(_cannot_fail, nodes_within(node))):
            return None
        pairs = zip(*map(results, arms.values()), strict=True)
        return [choose(along(condition, 0, a.rank), a, b) for a, b in pairs]

    def loop(self, node: Node) -> list[Value] | None:
        inputs, attributes = with_inputs(node, self.values)
        body, carried = node.attributes["body"], len(node.inputs) - 2
        pairs = [*zip(node.inputs[2:], body.inputs[2:]), *body.captures]
        mapped = loop_dependents(body, carried, {inner for outer, inner in pairs if outer in self.mapped})
        if body.outputs[0] in mapped or not self.mapped.isdisjoint(node.inputs[:2]):
            return None
        flags = [value in mapped for value in body.inputs[2:]]
        initial = [self.spread(value) if flag else self.value(value) for value, flag in zip(node.inputs[2:], flags)]

        def iteration(*parameters: Value) -> list[Value]:
            inside = self.body(body, parameters, mapped.intersection(body.inputs))
            wanted = [False, *flags, *[True] * (len(node.outputs) - carried)]
            return [inside.spread(value) if flag else inside.value(value) for value, flag in zip(body.outputs, wanted)]

        attributes["body"] = subgraph(iteration, [value.type for value in [*body.inputs[:2], *initial]])
        attributes["types"] = (*(x.type for x in initial), *_batched_types(node, self.size, carried)[carried:])
        results = looped(*inputs[:2], *initial, **attributes)
        finals = [_spread(value, self.size, flag) for value, flag in zip(results, flags)]
        return finals + [move_axis(stack, 1, 0) for stack in results[carried:]]


def is_ragged(graph: Graph, mapped: Collection[Value]) -> bool:
    """Whether a size may differ between entries of the batch. `batched` cannot take such a graph."""
    varying = dependents(graph, mapped)
    nodes = (each for node in graph.nodes if not varying.isdisjoint(node.reads) for each in (node, *nodes_within(node)))
    return any(node.attributes.get(name) for node in nodes for name in ("symbols", "merged", "varying", "trips"))


def batched(graph: Graph, operands: Sequence[Value], mapped: Collection[Value], size: Dim) -> list[Value]:
    """Builds a closed graph on `operands`, of which those for its `mapped` inputs have a batch axis of this size."""
    batch = _Batch(dict(zip(graph.inputs, operands, strict=True)), mapped, dims.resolve(size)).build(graph)
    return [batch.spread(output) for output in graph.outputs]
