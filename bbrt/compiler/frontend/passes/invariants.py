"""Turns what a Loop carries unchanged into captures. TensorFlow passes weights so, which hides that they are fixed."""

from __future__ import annotations

from bbrt.compiler.ir.graph import Graph, Node, Value

ANY_TYPE_OPSET = 16  # from here on, Identity takes sequences and optionals


def _is_standard(node: Node, name: str) -> bool:
    return (node.op.domain, node.op.name) == ("", name)


def _source(value: Value) -> Value:
    while value.node and _is_standard(value.node, "Identity") and len(value.node.inputs) == 1 and value.node.inputs[0]:
        value = value.node.inputs[0]
    return value


def _capture_invariants(loop: Node) -> list[Node]:
    """Gives the nodes that now make the outputs which the loop has lost."""
    body, count, moved = loop.attributes.get("body"), len(loop.inputs) - 2, []
    if not isinstance(body, Graph) or len(body.inputs) != count + 2 or len(body.outputs) <= count:
        return []  # lowering says what is wrong
    identity = loop.op._replace(name="Identity", opset=max(loop.op.opset, ANY_TYPE_OPSET))
    for index in reversed(range(min(count, len(loop.outputs)))):
        if loop.inputs[index + 2] and _source(body.outputs[index + 1]) is body.inputs[index + 2]:
            initial = loop.inputs.pop(index + 2)
            body.captures.append((initial, body.inputs.pop(index + 2)))
            del body.outputs[index + 1]
            moved.append(Node(identity, [initial], [loop.outputs.pop(index)], {}, loop.sources))
    return moved


def capture_invariants(graph: Graph) -> None:
    for each in graph.graphs():
        nodes = []
        for node in each.nodes:
            nodes += [*(_capture_invariants(node) if _is_standard(node, "Loop") else ()), node]
        each.nodes = nodes
