"""Replaces each call of a model's own function by its body."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from bbrt.compiler.frontend.importing import Importer, domain_of
from bbrt.compiler.frontend.messages import nodes_in
from bbrt.compiler.ir.graph import Graph, Node, Operation
from bbrt.errors import ModelError

if TYPE_CHECKING:
    import onnx

MAX_NODES = 2_000_000
MAX_CALL_DEPTH = 100

Key = tuple[str, str, str]


def _calls(nodes: Iterable[onnx.NodeProto]) -> Iterator[Key]:
    return ((domain_of(node.domain), node.op_type, node.overload) for node in nodes_in(nodes))


def _check_growth(model: onnx.ModelProto, functions: dict[Key, onnx.FunctionProto]) -> None:
    """Counts before expanding, since a few kilobytes of nested calls can stand for billions of nodes."""

    @functools.cache
    def size(key: Key, depth: int) -> int:
        if key not in functions:
            return 1
        if depth > MAX_CALL_DEPTH:
            raise ModelError(f"function {key[1]!r} calls itself, or calls are nested over {MAX_CALL_DEPTH} deep")
        return 1 + sum([size(call, depth + 1) for call in _calls(functions[key].node)])

    if sum(size(call, 0) for call in _calls(model.graph.node)) > MAX_NODES:
        raise ModelError(f"the model's functions expand to over {MAX_NODES} nodes")


def inline_functions(graph: Graph, importer: Importer) -> None:
    model = importer.source.proto
    functions = {(domain_of(each.domain), each.name, each.overload): each for each in model.functions}
    if not functions:
        return
    _check_growth(model, functions)
    graphs = [graph]
    while graphs:
        graph = graphs.pop()
        waiting, graph.nodes = graph.nodes[::-1], []
        while waiting:
            node = waiting.pop()
            function = functions.get((node.op.domain, node.op.name, node.op.overload))
            if function is None:
                graph.nodes.append(node)
                graphs += node.bodies
                continue
            body = importer.call(function, node)
            for result, output in zip(body.outputs, node.outputs):
                waiting.append(Node(Operation("", "Identity", 1), [result], [output], {}, node.sources))
            waiting += body.nodes[::-1]
