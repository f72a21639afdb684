"""Merges the products that one value has with several constant matrices, such as attention's Q, K and V."""

from __future__ import annotations

from collections.abc import Hashable

from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.optimize.prune import prune
from bbrt.compiler.optimize.rewriting import rewrite
from bbrt.compiler.primitives.block_quantized import block_quantized_dense
from bbrt.compiler.primitives.elementwise import mapped
from bbrt.compiler.primitives.integers import byte_dense
from bbrt.compiler.primitives.products import dense
from bbrt.compiler.primitives.views import concatenate, split

# How many inputs after its first a product has that are constants with a last axis of columns.
PER_COLUMN = {dense: 2, block_quantized_dense: 2, byte_dense: 4}


def _shared(node: Node) -> Hashable:
    x, weights = node.inputs[:2]
    others = node.inputs[1 + PER_COLUMN[node.op] :]
    return (node.op, x, weights.element, weights.shape[:-1], *others, *node.attributes.items())


def _families(graph: Graph) -> dict[Hashable, list[Node]]:
    """Products by their input. One that feeds element-wise work is better left alone, to take that as its epilogue."""
    families: dict[Hashable, list[Node]] = {}
    for each in graph.graphs():
        finished = {value for node in each.nodes if node.op is mapped for value in node.inputs}
        for node in each.nodes:
            if node.op in PER_COLUMN and node.output not in finished and node.output not in each.outputs:
                families.setdefault(_shared(node), []).append(node)
    return families


def merge_products(graph: Graph) -> None:
    prune(graph)
    family_of = {node: family for family in _families(graph).values() if len(family) > 1 for node in family}
    parts: dict[Node, Value] = {}

    def merge(node: Node) -> Value | None:
        if node in family_of and node not in parts:
            family = family_of[node]
            inputs = list(node.inputs)
            for index in range(1, 1 + PER_COLUMN[node.op]):
                inputs[index] = concatenate(*(member.inputs[index] for member in family), axis=inputs[index].rank - 1)
            widths = [member.output.shape[-1] for member in family]
            parts.update(zip(family, split(node.op(*inputs, **node.attributes), -1, widths)))
        return parts.get(node)

    if family_of:
        rewrite(graph, merge)
