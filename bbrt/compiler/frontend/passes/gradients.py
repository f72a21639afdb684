"""Gives each Gradient node, as its body, the part of the graph from the tensors that it names to its `y`."""

from __future__ import annotations

from bbrt.compiler.frontend.lower import Lowering
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.errors import ModelError


def _attach(graph: Graph, node: Node) -> None:
    values = [*graph.inputs, *(value for each in graph.nodes for value in [*each.reads, *each.outputs])]
    named = {value.name: value for value in values}
    try:
        inputs = [named[name] for name in [*node.attributes["xs"], *node.attributes.get("zs", ())]]
        y = named[node.attributes["y"]]
    except (KeyError, TypeError) as error:
        raise ModelError(f"{node.sources[0]}: it lacks an attribute, or names no tensor: {error}") from None
    seen: set[Value] = set(inputs)
    needed, waiting = set(), [y]
    while waiting:
        value = waiting.pop()
        if value in seen or value.constant is not None:
            continue
        if value.node is None or value.node is node:
            raise ModelError(f"{node.sources[0]}: {y.name!r} depends on {value.name!r}, which is not in xs or zs")
        seen.add(value)
        needed.add(value.node)
        waiting += value.node.reads
    body = Graph(inputs, [each for each in graph.nodes if each in needed], [y])
    # The body shares the graph's nodes, so it is lowered apart from them.
    node.attributes["body"] = lambda *arguments: Lowering().lower(body, arguments)


def attach_gradient_bodies(graph: Graph) -> None:
    for each in graph.graphs():
        for node in each.nodes:
            if (node.op.domain, node.op.name) == ("ai.onnx.preview.training", "Gradient"):
                _attach(each, node)
