"""Applies the rules of bbrt/compiler/optimize/patterns."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.optimize.merged_products import merge_products
from bbrt.compiler.optimize.rewriting import RULES, rewrite
from bbrt.discovery import import_all


def _first_match(node: Node, after_layouts: bool) -> Value | Sequence[Value] | None:
    for function in RULES.get((node.op, after_layouts), ()):
        if (result := function(node)) is not None:
            return result
    return None


def recognise(graph: Graph) -> None:
    import_all("bbrt.compiler.optimize.patterns")
    rewrite(graph, functools.partial(_first_match, after_layouts=False))


def fold_weights(graph: Graph) -> None:
    rewrite(graph, functools.partial(_first_match, after_layouts=True))
    merge_products(graph)
