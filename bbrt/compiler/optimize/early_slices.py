"""Moves a slice or gather of a few positions up through the row-wise work before it, attention's queries included.

A classifier's last layer then runs on one token, and so does a language model's head under `logits[:, -1]`.
"""

from __future__ import annotations

from typing import NamedTuple

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.ir.guards import requirement
from bbrt.compiler.optimize.prune import prune
from bbrt.compiler.optimize.rewriting import rewrite
from bbrt.compiler.optimize.row_wise import PRODUCTS, OperandAxes, operand_axes, rebuilt
from bbrt.compiler.primitives.attention import Masks, attention
from bbrt.compiler.primitives.indexing import gathered
from bbrt.compiler.primitives.views import broadcast_to, replaced, reshape, reshaped, slice_axis, sliced

FEW_POSITIONS = 32  # of an open axis. A longer slice is often a cap on the length, which leaves out nothing.


class Selection(NamedTuple):
    """`kept` of `size` positions: those at `indices`, or else a slice."""

    size: Dim
    kept: Dim
    start: Dim = 0
    step: Dim = 1
    indices: Value | None = None

    def fits(self, x: Value, axis: int) -> bool:
        """Whether the axis holds all the positions, once or in several runs. If not, it broadcasts to them."""
        return x.shape[axis] // self.size * self.size == x.shape[axis]

    def of(self, x: Value, axis: int) -> Value:
        if x.shape[axis] == 1:
            return x
        if not self.fits(x, axis):
            x = broadcast_to(x, replaced(x.shape, axis, self.size))
        if x.shape[axis] != self.size:
            runs, rest = x.shape[0] // self.size, x.shape[1:]
            return reshape(self.of(reshape(x, (runs, self.size, *rest)), 1), (runs * self.kept, *rest))
        if self.indices:
            taken: Value = gathered(x, reshape(self.indices, (self.kept,)), axis=axis)
            return taken
        return slice_axis(x, axis, self.start, self.kept, self.step)


Need = tuple[int, Selection]  # all that is read of a value: an axis, and some positions of it


def _is_known_at_start(*sizes: Dim) -> bool:
    return all(symbol.input is not None for symbol in dims.symbols_of(*map(dims.resolve, sizes)))


def _selected_by(node: Node, graph: Graph) -> Need | None:
    if node.op is not sliced and node.op is not gathered:
        return None
    axis = node.attributes["axis"]
    size = node.inputs[0].shape[axis]
    if node.op is sliced:
        count, start, step = (dims.resolve(node.attributes[name]) for name in ("count", "start", "step"))
        selection = Selection(size, count, start, step)
    elif (indices := node.inputs[1]).constant is not None or indices in graph.inputs:
        selection = Selection(size, indices.size, indices=indices)
    else:
        return None
    most = size // 2 if isinstance(size, int) else FEW_POSITIONS
    is_few = selection.kept != 0 and dims.is_at_most(selection.kept, most)
    return (axis, selection) if is_few and _is_known_at_start(*selection[:4]) else None


def _axes_before(node: Node, axis: int, selection: Selection) -> OperandAxes | None:
    if node.op is not attention:
        axes = operand_axes(node, axis, selection.size)
        is_lost = axes and node.op is reshaped and not selection.fits(node.inputs[0], axes[0] or 0)
        return None if is_lost else axes
    scoring, masks = node.attributes["scoring"], Masks(*node.inputs[3:])
    keeps_places = not selection.indices and selection.step == 1 and not (masks.positions and masks.positions.rank)
    if axis != 1 or (max(scoring.left, scoring.right) >= 0 and not keeps_places):
        return None
    return [2, None, None, *(2 if x.rank == 4 else None for x in node.inputs[3:])]


def _find_narrowed(graph: Graph) -> dict[Node, tuple[Need, OperandAxes]]:
    """The nodes of which every reader needs the same few positions, from the first product among them on."""
    needs: dict[Value, Need | None] = dict.fromkeys(graph.outputs)
    possible = []

    def record(value: Value, need: Need | None) -> None:
        needs[value] = need if needs.get(value, need) == need else None

    for node in reversed(graph.nodes):
        need = needs.get(node.output) if len(node.outputs) == 1 else None
        if need and (axes := _axes_before(node, *need)):
            possible.append((node, need, axes))
            for x, axis in zip(node.inputs, axes):
                record(x, (axis, need[1]) if axis is not None and need[1].fits(x, axis) else None)
        else:
            for position, x in enumerate(node.reads):
                record(x, None if position else _selected_by(node, graph))
    narrowed: dict[Node, tuple[Need, OperandAxes]] = {}
    for node, need, axes in reversed(possible):
        if node.op in (*PRODUCTS, attention) or any(x.node in narrowed for x in node.inputs):
            narrowed[node] = need, axes
    return narrowed


def _check_sizes_first(graph: Graph) -> None:
    """What requires that a slice's positions exist must still come before it."""
    graph.nodes.sort(
        key=lambda node: (
            not (
                node.op is requirement and _is_known_at_start(node.attributes["condition"], *node.attributes["details"])
            )
        )
    )


def move_slices_up(graph: Graph) -> None:
    if not (narrowed := _find_narrowed(graph)):
        return
    parts: dict[Value, Value] = {}

    def narrow(node: Node) -> Value | None:
        if node not in narrowed:
            return (
                reshape(parts[node.inputs[0]], node.output.shape) if node.inputs and node.inputs[0] in parts else None
            )
        (axis, selection), axes = narrowed[node]
        inputs = [x if each is None else parts.get(x) or selection.of(x, each) for x, each in zip(node.inputs, axes)]
        if node.op is attention:
            scoring = node.attributes["scoring"]
            parts[node.output] = attention(
                *inputs, scoring=scoring._replace(position=scoring.position + selection.start)
            )
        else:
            length = node.output.shape[axis] // selection.size * selection.kept
            parts[node.output] = rebuilt(node, inputs, {axis: length})
        return None

    _check_sizes_first(graph)
    rewrite(graph, narrow)
    prune(graph)
