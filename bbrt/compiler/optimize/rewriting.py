"""Rewrites a lowered graph node by node, and helps rules to match what they are looking for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from bbrt.chain_functions import Function
from bbrt.compiler.ir.building import Primitive, builder, building, each_output
from bbrt.compiler.ir.constants import scalar_of
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.primitives.elementwise import operands_of
from bbrt.errors import ModelError

Rule = Callable[[Node], Value | Sequence[Value] | None]
MAX_SOURCES = 64
RULES: dict[tuple[Primitive, bool], list[Rule]] = {}


def rule(*roots: Primitive, after_layouts: bool = False) -> Callable[[Rule], Rule]:
    """Registers a function that is offered each node of these primitives, in order, after those that it reads.

    It returns None, or builds and returns what replaces the node's outputs, with the same types. `Value.uses` tells it
    whether anything else needs a value. After layouts are chosen, transposes no longer stand between a convolution and
    the element-wise work around it.
    """

    def register(function: Rule) -> Rule:
        for root in roots:
            RULES.setdefault((root, after_layouts), []).append(function)
        return function

    return register


def count_uses(graph: Graph) -> None:
    reads = list(graph.outputs)
    for node in graph.nodes:
        reads += node.reads
        for value in node.outputs:
            value.uses = 0
    for value in reads:
        value.uses = 0
    for value in reads:
        value.uses += 1


def _release(node: Node) -> list[str]:
    """Takes back a replaced node's uses, and those of the nodes that only it needed. Gives the sources of them all."""
    sources: list[str] = []
    dead = [node]
    while dead:
        node = dead.pop()
        sources += reversed(node.sources)
        for value in node.reads:
            value.uses -= 1
            if value.node is not None and not value.uses and not any(output.uses for output in value.node.outputs):
                dead.append(value.node)
    return sources[::-1]


def rewrite(graph: Graph, function: Rule, again: bool = False) -> None:
    """Offers every node, in bodies too, to `function`. With `again`, the nodes that it builds are offered as well."""
    count_uses(graph)
    current = builder()
    current.nodes, current.memory = [], {}
    replacements: dict[Value, Value] = {}

    def latest(value: Value) -> Value:
        while value in replacements:
            value = replacements[value]
        return value

    waiting = graph.nodes[::-1]
    while waiting:
        node = waiting.pop()
        has_new_inputs = not replacements.keys().isdisjoint(node.inputs)
        if has_new_inputs:
            node.inputs = [*map(latest, node.inputs)]
        current.sources = node.sources
        for body in node.bodies:
            body.captures = [(latest(outer), inner) for outer, inner in body.captures]
            with building():
                rewrite(body, function, again)
        start = len(current.nodes)
        try:
            result = function(node)
            if result is None and node.op.final and has_new_inputs:
                result = node.op.implementation(*node.inputs, **node.attributes)
        except ModelError as error:
            raise ModelError(f"{', '.join(node.sources)}: {error}") from error.__cause__
        if result is None:
            current.nodes.append(node)
            continue
        for old, new in zip(node.outputs, each_output(result), strict=True):
            replacements[old] = new
            new.uses += old.uses
        sources = tuple(dict.fromkeys(_release(node)))[:MAX_SOURCES]
        for built in current.nodes[start:]:
            built.sources = sources
        if again:
            waiting += reversed(current.nodes[start:])
            del current.nodes[start:]
    graph.nodes, graph.outputs = current.nodes, [latest(value) for value in graph.outputs]


def either_order(value: Value, function: Function) -> list[tuple[Value, Value]]:
    """For a commutative function, its two operands in both orders; empty if it did not make `value`."""
    operands = operands_of(value, function)
    return [(operands[0], operands[1]), (operands[1], operands[0])] if operands else []


def with_scalar(value: Value, function: Function) -> tuple[Value | None, Any]:
    """(x, c) if `value` is function(x, c) for a number c that does not change the shape of x.

    ADD and MULTIPLY match in either order, and MULTIPLY also matches a float's division by 1 / c.
    """
    operands = operands_of(value, function)
    commutes = function in (Function.ADD, Function.MULTIPLY, Function.MAXIMUM, Function.MINIMUM)
    for x, other in either_order(value, function)[: 1 + commutes] if operands else ():
        if (number := scalar_of(other)) is not None and x.shape == value.shape:
            return x, number
    if function == Function.MULTIPLY:
        dividend, divisor = with_scalar(value, Function.DIVIDE)
        if dividend is not None and isinstance(divisor, float) and divisor:
            return dividend, 1 / divisor
    return None, None
