"""Turns each outer value that a body uses into a parameter of that body."""

from __future__ import annotations

from typing import Any

from bbrt.compiler.ir.graph import Graph, Value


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
