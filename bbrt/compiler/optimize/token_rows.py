"""Finds the values of a transformer that hold a row for each token, and the nodes that work on them row by row."""

from __future__ import annotations

from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.optimize.row_wise import PRODUCTS, OperandAxes, operand_axes
from bbrt.compiler.primitives.attention import attention
from bbrt.compiler.primitives.elementwise import equal, where
from bbrt.compiler.primitives.indexing import gathered
from bbrt.compiler.primitives.views import broadcast_to, reshaped


def has_mask(node: Node) -> bool:
    select, bias = node.inputs[3:5]
    return bool(select.rank or bias.rank)


def is_causal(node: Node) -> bool:
    scoring = node.attributes["scoring"]
    return bool(scoring.right == 0 and scoring.position == 0)


def is_limited_by_mask(node: Node) -> bool:
    """Whether an attention's masks alone say which keys a query sees."""
    scoring = node.attributes["scoring"]
    return has_mask(node) and scoring.left == scoring.right == -1


def bias_of(node: Node, tokens: Dim) -> Value:
    """Both of an attention's masks as one, with an element for each key."""
    (select, bias), scoring = node.inputs[3:5], node.attributes["scoring"]
    if select.rank:
        filled = where(equal(select, scoring.selected), constant(0, FLOAT32), scoring.fill)
        bias = filled + bias if bias.rank else filled
    return broadcast_to(bias, (*bias.shape[:3], tokens))


class TokenRows:
    """Follows rows from the lookups and products that first make them. primitives/packed_rows.py describes the axes."""

    def __init__(self, graph: Graph, batch: Dim, tokens: Dim) -> None:
        self.batch, self.tokens = batch, tokens
        self.axes: dict[Value, int] = {}  # where each value has its tokens
        self.operands: dict[Node, OperandAxes] = {}  # and where the inputs of its node have theirs
        self.late: set[Value] = set()  # what cannot be computed ahead of all the rows
        self.early: list[Node] = []
        can_move = True
        for node in graph.nodes:
            reads_rows = not self.late.isdisjoint(node.reads)
            if can_move and (reads_rows or self._makes_rows(node)):
                self._follow(node)
            if reads_rows or node in self.operands or not can_move:
                self.late.update(node.outputs)
                # Later nodes may need the sizes that this one sets, or come after its effects.
                can_move = can_move and node.op.pure and node.attributes.get("pure", True) and not node.bodies
            else:
                self.early.append(node)

    def _makes_rows(self, node: Node) -> bool:
        is_lookup = node.op is gathered and node.inputs[0].is_fixed and node.inputs[0].rank > 1
        return (is_lookup or node.op in PRODUCTS) and node.output.shape[:2] == (self.batch, self.tokens)

    def _token_axes(self, value: Value) -> list[int]:
        first, *others = value.shape or (None,)
        axes = [axis for axis, size in enumerate(others, 1) if first == self.batch and size == self.tokens]
        return [*axes, 0] if first == self.batch * self.tokens else axes

    def _attention_axes(self, node: Node, axis: int) -> OperandAxes | None:
        keys, *_, lengths, positions, _ = node.inputs[1:]
        is_plain = not lengths.rank and not positions.rank and self.late.isdisjoint(node.inputs[3:])
        if axis == 1 and keys.shape[2] == self.tokens and is_plain and (is_causal(node) or is_limited_by_mask(node)):
            return [2, 2, 2, *[None] * len(node.inputs[3:])]
        return None

    def _operand_axes(self, node: Node, axis: int) -> OperandAxes | None:
        if node.op is attention:
            return self._attention_axes(node, axis)
        axes = operand_axes(node, axis, self.tokens)
        if node.op is reshaped:
            return axes if node.inputs[0] in self.axes else None
        batch_axes = operand_axes(node, 0, self.batch if axis else self.tokens)
        return axes if batch_axes and not any(batch_axes) else None

    def _follow(self, node: Node) -> None:
        for axis in self._token_axes(node.output) if len(node.outputs) == 1 else ():
            axes = self._operand_axes(node, axis)
            if axes and all(self.axes.get(x, each) == each for x, each in zip(node.inputs, axes)):
                self.axes[node.output], self.operands[node] = axis, axes
                return

    def drop(self, node: Node) -> None:
        del self.axes[node.output], self.operands[node]
