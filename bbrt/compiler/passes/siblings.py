"""Merges the products that one value has with several constant matrices, such as attention's Q, K and V."""

from __future__ import annotations

from bbrt.compiler.ir import Graph, Node, Value
from bbrt.compiler.passes.prune import prune
from bbrt.compiler.primitives.elementwise import mapped
from bbrt.compiler.primitives.products import dense
from bbrt.compiler.primitives.views import concatenate, split
from bbrt.compiler.rewriting import rewrite


def _families(graph: Graph) -> dict[Value, list[Node]]:
    """Products by their input. One that feeds element-wise work is better left alone, to take that as its epilogue."""
    families: dict[Value, list[Node]] = {}
    for each in graph.graphs():
        finished = {value for node in each.nodes if node.op is mapped for value in node.inputs}
        for node in each.nodes:
            if node.op is dense and node.output not in finished and node.output not in each.outputs:
                families.setdefault(node.inputs[0], []).append(node)
    return families


def merge_sibling_products(graph: Graph) -> None:
    prune(graph)
    family_of = {node: family for family in _families(graph).values() if len(family) > 1 for node in family}
    parts: dict[Node, Value] = {}

    def merge(node: Node) -> Value | None:
        if node in family_of and node not in parts:
            family = family_of[node]
            weights = concatenate(*(member.inputs[1] for member in family), axis=1)
            bias = concatenate(*(member.inputs[2] for member in family), axis=0)
            widths = [member.output.shape[-1] for member in family]
            parts.update(zip(family, split(dense(node.inputs[0], weights, bias), -1, widths)))
        return parts.get(node)

    if family_of:
        rewrite(graph, merge)
