"""Gradients and batching, as rules on primitives. Both build ordinary primitives, so they nest in any order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from bbrt.compiler.ir.building import builder, each_output
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.primitives.control import subgraph


def closed(graph: Graph) -> Graph:
    """`graph` with the values that it captures as further inputs."""
    return Graph([*graph.inputs, *(inner for _, inner in graph.captures)], graph.nodes, graph.outputs)


def captured(graph: Graph) -> list[Value]:
    return [outer for outer, _ in graph.captures]


def recorded(function: Callable[..., Value | Sequence[Value]], inputs: Sequence[Value]) -> tuple[Graph, list[Value]]:
    """What `function` builds from values like `inputs`, as a closed graph, and the values for that graph's inputs."""

    def in_line(*parameters: Value) -> list[Value]:
        builder().depth -= 1  # it runs whenever its surroundings do, so the sizes that it equates are equal there too
        return each_output(function(*parameters))

    graph = subgraph(in_line, [value.type for value in inputs])
    return closed(graph), [*inputs, *captured(graph)]


def dependents(graph: Graph, sources: Iterable[Value], counts: Callable[[Value], bool] = bool) -> set[Value]:
    """`sources`, and what depends on them through values that count."""
    found = set(filter(counts, sources))
    for node in graph.nodes:
        if not found.isdisjoint(node.reads):
            found.update(filter(counts, node.outputs))
    return found


def loop_dependents(
    body: Graph, carried: int, sources: set[Value], counts: Callable[[Value], bool] = bool
) -> set[Value]:
    """`dependents` in a loop's body, after any number of iterations."""
    while True:
        found = dependents(body, sources, counts)
        more = {before for before, after in zip(body.inputs[2 : 2 + carried], body.outputs[1:]) if after in found}
        if more <= sources:
            return found
        sources = sources | more


def nodes_within(node: Node) -> Iterator[Node]:
    return (inner for body in node.bodies for graph in body.graphs() for inner in graph.nodes)


def described(node: Node) -> str:
    """What a user would call a node."""
    if slot := node.attributes.get("keywords", {}).get("slot"):
        return f"the Python function in slot {slot!r}"
    return f"{', '.join(node.sources)} ({node.attributes.get('name', node.op)})"
