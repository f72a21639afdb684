"""Chooses layouts, by moving transposes towards the outputs.

Convolutions and pools work channels-last between two transposes. Once the second has moved down to the next window, the
two cancel, and everything between them runs channels-last too. Element-wise work also moves up across reshapes, to
meet the kernel whose epilogue it can be.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import builder, each_output, made_by
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.graph import Graph, Node, Shape, Value
from bbrt.compiler.optimize.rewriting import Rule, rewrite
from bbrt.compiler.primitives.elementwise import mapped
from bbrt.compiler.primitives.views import axis_groups, broadcast_to, inverse, reshape, reshaped, transpose, transposed

MAX_MOVES = 4  # of one node
SPREAD_ELEMENTS = 4096  # how far a constant may be broadcast so that it can cross a reshape


def _permutation_of(value: Value) -> tuple[int, ...] | None:
    node = made_by(value, transposed)
    return node.attributes["permutation"] if node else None


def _sink_transpose(node: Node) -> list[Value] | None:
    """The inputs with the most axes of more than one element vote on the layout."""
    if not any(map(_permutation_of, node.inputs)):
        return None
    extents = {value: value.rank - value.shape.count(1) for value in node.inputs if value.constant is None}
    most = max(extents.values(), default=0)
    votes = Counter(_permutation_of(value) for value, extent in extents.items() if extent == most)
    untransposed = votes.pop(None, 0)
    if not votes or any(value.rank != node.output.rank for value in node.inputs + node.outputs):
        return None
    permutation, count = votes.most_common(1)[0]
    assert permutation is not None
    channels_first = permutation == (0, len(permutation) - 1, *range(1, len(permutation) - 1))
    if count + channels_first <= untransposed:
        return None
    attributes = dict(node.attributes)
    if "axis" in attributes:
        attributes["axis"] = permutation[attributes["axis"]]
    if "axes" in attributes:
        attributes["axes"] = tuple(permutation[axis] for axis in attributes["axes"])
    back = inverse(permutation)
    results = node.op(*(transpose(value, back) for value in node.inputs), **attributes)
    return [transpose(result, permutation) for result in each_output(results)]


def _reshape_before_transpose(node: Node) -> Value | None:
    x, shape = node.inputs[0], node.output.shape
    permutation = _permutation_of(x)
    if permutation is None or x.node is None:
        return None
    places: dict[int, tuple[int, int]] = {}  # where each new axis lies in memory
    spanning = sorted(permutation[axis] for axis, size in enumerate(x.shape) if size != 1)
    for old, new in axis_groups(x.shape, shape):
        ranks = [spanning.index(permutation[axis]) for axis in old]
        if not old or ranks != list(range(ranks[0], ranks[0] + len(old))):
            return None
        places |= {axis: (ranks[0], axis) for axis in new}
    # An axis of size 1 can go anywhere. Channels-last keeps the batch first, and the others just before the channels.
    innermost = (max(places.values(), default=(0, 0))[0], -1)
    order = sorted(range(len(shape)), key=lambda axis: places.get(axis, innermost if axis else (-1, 0)))
    return transpose(reshape(x.node.inputs[0], [shape[axis] for axis in order]), inverse(order))


def _operand_before(operand: Value, old: Shape, new: Shape) -> Callable[[], Value] | None:
    """What builds the operand that broadcasts against `old` as this one does against `new`, if there is one."""
    spread = list(operand.shape)
    shape: list[Dim] = [1] * len(old)
    for old_axes, new_axes in axis_groups(old, new):
        if any(operand.shape[axis] != 1 for axis in new_axes):
            for axes, sizes, wanted in ((old_axes, shape, old), (new_axes, spread, new)):
                for axis in axes:
                    sizes[axis] = wanted[axis]
    small = operand.constant is not None and dims.is_at_most(dims.product(spread), SPREAD_ELEMENTS)
    return (lambda: reshape(broadcast_to(operand, spread), shape)) if small or tuple(spread) == operand.shape else None


def _hoist_above_reshape(node: Node) -> Value | None:
    for value in node.inputs:
        view = made_by(value, reshaped)
        if view and view.inputs[0].node and view.inputs[0].node.inputs and value.shape == node.output.shape:
            builders = [_operand_before(operand, view.inputs[0].shape, value.shape) for operand in node.inputs]
            if all(builders):
                return reshape(mapped(*(build() for build in builders if build), **node.attributes), value.shape)
    return None


def _moves_for(node: Node) -> list[Rule]:
    if node.op is reshaped:
        return [_reshape_before_transpose]
    if node.op is mapped:
        return [_sink_transpose, _hoist_above_reshape]
    return [_sink_transpose] if node.op.follows_layout else []


def choose_layouts(graph: Graph) -> None:
    # A move gives the node's other operands the opposite view, so making the same move again would undo it.
    history: dict[Node, list[Rule]] = {}

    def move(node: Node) -> Value | Sequence[Value] | None:
        earlier, start = history.get(node, []), len(builder().nodes)
        for attempt in _moves_for(node) if len(earlier) < MAX_MOVES else ():
            if attempt not in earlier[-1:] and (result := attempt(node)) is not None:
                history.update(dict.fromkeys(builder().nodes[start:], [*earlier, attempt]))  # noqa: RUF024
                return result
        return None

    rewrite(graph, move, again=True)
