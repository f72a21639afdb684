"""Merges nodes that compute the same thing, and drops those that nothing needs."""

from __future__ import annotations

from collections.abc import Hashable

from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.ir.guards import GUARD, requirement
from bbrt.compiler.primitives.control import branched, looped
from bbrt.compiler.primitives.kernels import host_call


def _identity(node: Node) -> Hashable | None:
    if not node.outputs or not node.op.pure or not node.attributes.get("pure", True) or node.bodies:
        return None
    return (node.op, *node.inputs, *sorted(node.attributes.items()))


def _has_guard(node: Node) -> bool:
    """What follows may rest on the guess, even if it reads only the shapes of the node's outputs."""
    inner = (each for body in node.bodies for graph in body.graphs() for each in graph.nodes)
    return any(each.op is requirement and each.attributes["message"] == GUARD for each in inner)


def _is_needed_anyway(node: Node) -> bool:
    """Checks, calls that may have effects, and nodes that set sizes, which others use without reading their outputs."""
    if node.op is branched or node.op is looped:
        return any(node.attributes.get(name) for name in ("merged", "varying", "trips")) or _has_guard(node)
    return not node.outputs or (node.op is host_call and not node.attributes["pure"])


def _merge_common(graph: Graph) -> None:
    first: dict[Hashable, Node] = {}
    same: dict[Value, Value] = {}
    for node in graph.nodes:
        if not same.keys().isdisjoint(node.inputs):
            node.inputs = [same.get(value, value) for value in node.inputs]
        for body in node.bodies:
            body.captures = [(same.get(outer, outer), inner) for outer, inner in body.captures]
        if (key := _identity(node)) is None:
            continue
        try:
            earlier = first.setdefault(key, node)
        except TypeError:  # an attribute cannot be hashed
            continue
        if earlier is not node:
            same.update(zip(node.outputs, earlier.outputs))
    graph.outputs = [same.get(value, value) for value in graph.outputs]


def _remove_dead(graph: Graph) -> None:
    needed = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or _is_needed_anyway(node):
            kept.append(node)
            needed.update(node.reads)
    graph.nodes = kept[::-1]
    graph.captures = [(outer, inner) for outer, inner in graph.captures if inner in needed]


def prune(graph: Graph) -> None:
    for each in graph.graphs():
        _merge_common(each)
        _remove_dead(each)
