"""Unrolls counted loops over small values, where counting, gathering and stacking would cost more than the body.

What depends on the counter but on nothing carried, such as a scan's inputs, is computed once for a block of iterations.
"""

from __future__ import annotations

from collections.abc import Sequence

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.constants import constant, scalar_of
from bbrt.compiler.ir.elements import INT64, OBJECT
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.optimize.rewriting import rewrite
from bbrt.compiler.primitives.control import inline, loop, looped
from bbrt.compiler.primitives.elementwise import mapped
from bbrt.compiler.primitives.indexing import arange, gather, gathered
from bbrt.compiler.primitives.views import concatenate, reshape, reshaped, stack

BLOCKS = range(25, 7, -1)  # iterations in a block: the first that divides the count, or else the first
MAX_NODES = 24
MAX_ELEMENTS = 512  # of a value that the body makes


def _is_small(body: Graph) -> bool:
    values = [*body.outputs, *(value for node in body.nodes for value in node.outputs)]
    plain = all(node.outputs and not node.bodies for node in body.nodes) and len(body.nodes) <= MAX_NODES
    return plain and all(value.element != OBJECT and dims.is_at_most(value.size, MAX_ELEMENTS) for value in values)


def _block(body: Graph, counters: Value, carried: Sequence[Value]) -> list[Value]:
    """What is carried out of the iterations with these counters, and then their items, stacked."""
    from bbrt.compiler.transforms import batching, captured  # these import every primitive, and few models have a loop

    counter, captures = body.inputs[0], [inner for _, inner in body.captures]
    fixed, early, late = set(captures), {counter: None}, []
    for node in body.nodes:
        is_ready = all(value in early or value in fixed or value.constant is not None for value in node.inputs)
        if is_ready and node.op in (mapped, gathered, reshaped) and not early.keys().isdisjoint(node.inputs):
            early[node.output] = None
        else:
            late.append(node)
    ahead = Graph([counter, *captures], [value.node for value in early if value.node], list(early))
    blocks = batching.batched(ahead, [counters, *captured(body)], [counter], counters.size)
    rest = Graph([*early, *body.inputs[1:]], late, body.outputs[1:], body.captures)
    items = []
    for index in range(counters.size):  # type: ignore[arg-type]
        entries = [gather(block, constant(index, INT64), axis=0) for block in blocks]
        results = inline(rest, [*entries, constant(True), *carried])
        carried = results[: len(carried)]
        items.append(results[len(carried) :])
    return [*carried, *(stack(column, 0) for column in zip(*items))]


def _unrolled(node: Node) -> list[Value] | None:
    if node.op is not looped or node.attributes["varying"] or node.attributes["trips"]:
        return None
    (limit, condition, *initial), body = node.inputs, node.attributes["body"]
    count, kept = scalar_of(limit), len(initial)
    is_counted = count is not None and scalar_of(condition) == 1 == scalar_of(body.outputs[0])
    if not is_counted or not 2 * BLOCKS[0] <= count <= dims.MAX_AXIS or not _is_small(body):
        return None
    size = next((size for size in BLOCKS if count % size == 0), BLOCKS[0])
    done = count - count % size

    def iteration(counter: Value, going: Value, *carried: Value) -> list[Value]:
        return [going, *_block(body, counter * size + arange(0, size), carried)]

    results = loop(constant(count // size, INT64), None, initial, iteration)
    carried, stacks = results[:kept], [reshape(blocks, (done, *blocks.shape[2:])) for blocks in results[kept:]]
    if done == count:
        return carried + stacks
    results = _block(body, arange(done, count - done), carried)
    return results[:kept] + [concatenate(*parts, axis=0) for parts in zip(stacks, results[kept:])]


def unroll_loops(graph: Graph) -> None:
    if any(node.op is looped for each in graph.graphs() for node in each.nodes):
        rewrite(graph, _unrolled)
