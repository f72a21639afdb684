"""Gives each body its captures, and puts nodes after what they read."""

from __future__ import annotations

from bbrt.compiler.ir.captures import lift
from bbrt.compiler.ir.graph import Graph, Node
from bbrt.errors import ModelError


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
