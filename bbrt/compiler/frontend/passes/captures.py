"""Turns each outer value that a body uses into a parameter of that body, and puts nodes after what they read."""

from __future__ import annotations

from typing import Any

from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.errors import ModelError


def lift(graph: Graph) -> Graph:
    """For a graph whose own bodies are lifted already. Constants and lazy values belong to no graph."""
    parameters = dict(graph.captures)
    own = {*graph.inputs, *parameters.values(), *(value for node in graph.nodes for value in node.outputs)}

    def inside(value: Any) -> Any:
        if value is None or value in own or value.is_lazy or (value.constant is not None and value.node is None):
            return value
        if value not in parameters:
            parameters[value] = Value(value.type, value.name)
        return parameters[value]

    for node in graph.nodes:
        node.inputs = [inside(value) for value in node.inputs]
        for body in node.bodies:
            body.captures = [(inside(outer), inner) for outer, inner in body.captures]
    graph.outputs = [inside(value) for value in graph.outputs]
    graph.captures = list(parameters.items())
    return graph


def _sorted(nodes: list[Node]) -> list[Node]:
    """Files ought to list nodes in order, but graph editors often leave them out of it."""
    placed: dict[Node, None] = {}
    started: set[Node] = set()
    waiting = nodes[::-1]
    while waiting:
        node = waiting[-1]
        before = [value.node for value in node.reads if value.node is not None and value.node not in placed]
        if not before:
            placed[waiting.pop()] = None
        elif node in started:
            raise ModelError(f"{node.sources[0]}: it depends on its own output")
        started.add(node)
        waiting += before
    return list(placed)


def lift_captures(graph: Graph) -> None:
    for each in graph.graphs():
        if each is not graph:
            lift(each)
        each.nodes = _sorted(each.nodes)
