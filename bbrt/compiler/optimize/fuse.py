"""Gathers element-wise steps into chains, and hands each chain to the kernel before it where that can run one."""

from __future__ import annotations

import heapq
from collections import Counter

from bbrt.chain_functions import Function
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import made_by
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.optimize.epilogue import move_into_registers, producer_of, with_chain
from bbrt.compiler.optimize.prune import prune
from bbrt.compiler.optimize.rewriting import count_uses, either_order, rewrite
from bbrt.compiler.primitives import chains
from bbrt.compiler.primitives.elementwise import operands_of
from bbrt.compiler.primitives.epilogue_steps import Stage
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.steps import step
from bbrt.compiler.primitives.views import broadcast_to
from bbrt.kernels.tensors.elementwise import MAX_INPUTS, MAX_REGISTERS, MAX_STEPS

SHORT_AXIS = 64  # two such axes make blocks too small to repay a chain's work for each


def _multiply_add(node: Node) -> Value | None:
    for product, addend in either_order(node.output, Function.ADD) if node.op is step else ():
        factors = operands_of(product, Function.MULTIPLY)
        if factors and product.uses == 1 and product.shape == node.output.shape and product.element == FLOAT32:
            return step(*factors, addend, function=Function.MULTIPLY_ADD, element=FLOAT32)
    return None


class Chain:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes  # in order

    def program(self, produced: Value | None = None) -> tuple[list[Value], list[chains.Step]]:
        """Its inputs and steps. `produced` is the value that an epilogue finds in its output."""
        results = [node.output for node in self.nodes]
        inputs = [
            *dict.fromkeys(v for node in self.nodes for v in node.inputs if v not in results and v is not produced)
        ]
        numbers = {value: number for number, value in enumerate(inputs + results)} | {produced: chains.KERNEL_RESULT}
        return inputs, [
            chains.Step(node.attributes["function"], node.output.element, tuple(numbers[v] for v in node.inputs))
            for node in self.nodes
        ]

    def fits(self) -> bool:
        inputs, steps = self.program()
        registers = chains.assign_registers(steps, len(inputs))[1]
        return len(steps) <= MAX_STEPS and len(inputs) <= MAX_INPUTS and registers <= MAX_REGISTERS


def _grow(root: Node, positions: dict[Node, int]) -> Chain:
    """Takes in each step that nothing outside needs. One of a smaller shape stays out, or it would be repeated."""
    chain = Chain([])
    reads: Counter[Value] = Counter()
    waiting = [(0, root)]
    while waiting:
        node = heapq.heappop(waiting)[1]
        if chain.nodes and not Chain([node, *chain.nodes]).fits():
            break
        chain.nodes.insert(0, node)
        for value in node.inputs:
            reads[value] += 1
            if (maker := made_by(value, step)) and reads[value] == value.uses and value.shape == root.output.shape:
                heapq.heappush(waiting, (-positions[maker], maker))
    return chain


def _spread(value: Value, result: Value) -> Value:
    """A chain's blocks span two axes. Where both are short, as in group normalisation, they must merge into one."""
    if not value.rank == result.rank >= 3 or not all(dims.is_at_most(size, SHORT_AXIS) for size in result.shape[-2:]):
        return value
    (*_, repeats, groups, members), inner = value.shape, result.shape[-2:]
    if not (repeats == 1 != result.shape[-3] and groups != 1 and members == 1 != inner[1]):
        return value
    wider = broadcast_to(value, (*value.shape[:-2], *inner))
    return kernel("movement.copy", wider.type, x=wider)


def _build(chain: Chain) -> Value:
    result = chain.nodes[-1].output
    reads = Counter(value for node in chain.nodes for value in node.inputs)
    for value, count in reads.items():
        if call := producer_of(value, result, Stage.CHAIN, count):
            return with_chain(call, *chain.program(produced=value))
    inputs, steps = chain.program()
    return chains.chain([_spread(value, result) for value in inputs], steps, result.type)


def fuse(graph: Graph) -> None:
    rewrite(graph, move_into_registers)
    prune(graph)
    rewrite(graph, _multiply_add)
    prune(graph)
    roots: dict[Node, Chain] = {}
    for each in graph.graphs():
        count_uses(each)
        positions = {node: position for position, node in enumerate(each.nodes)}
        taken: set[Node] = set()
        for node in reversed(each.nodes):
            if node.op is step and node not in taken:
                roots[node] = _grow(node, positions)
                taken.update(roots[node].nodes)
    rewrite(graph, lambda node: _build(roots[node]) if node in roots else None)
