"""How an operator function receives a subgraph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bbrt.compiler.ir.graph import Graph, Value


class Subgraph(NamedTuple):
    """Calling it lowers the graph on these inputs, and gives its outputs."""

    graph: Graph
    lower: Callable[[Graph, Sequence[Value]], list[Value]]

    def __call__(self, *inputs: Value) -> list[Value]:
        return self.lower(self.graph, inputs)
