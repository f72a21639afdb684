"""Replaces each primitive by its implementation, until only kernels, views and control flow are left."""

from __future__ import annotations

from bbrt.compiler.ir.graph import Graph
from bbrt.compiler.optimize.rewriting import rewrite


def implement(graph: Graph) -> None:
    rewrite(
        graph, lambda node: None if node.op.final else node.op.implementation(*node.inputs, **node.attributes), True
    )
