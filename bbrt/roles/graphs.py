"""Cutting pieces out of an ONNX model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx

from bbrt.compiler.frontend.messages import nodes_in


def reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and the outer values that its subgraphs use."""
    names = [name for name in node.input if name]
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {*(port.name for port in graph.input), *stored_names(graph), *producers(graph.node)}
        used = [*(name for inner in graph.node for name in reads(inner)), *(port.name for port in graph.output)]
        names += [name for name in used if name not in own]
    return names


def stored_names(graph: onnx.GraphProto) -> list[str]:
    return [*(each.name for each in graph.initializer), *(each.values.name for each in graph.sparse_initializer)]


def producers(nodes: Sequence[onnx.NodeProto]) -> dict[str, int]:
    return {name: position for position, node in enumerate(nodes) for name in node.output if name}


def needed(nodes: Sequence[onnx.NodeProto], made_by: Mapping[str, int], names: Iterable[str]) -> set[int]:
    """The positions of the nodes that compute `names`. The search stops at a value that is not in `made_by`."""
    found: set[int] = set()
    waiting = list(names)
    while waiting:
        position = made_by.get(waiting.pop())
        if position is not None and position not in found:
            found.add(position)
            waiting += reads(nodes[position])
    return found


def called(model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.FunctionProto]:
    """The model's functions that these nodes call, directly or not."""
    remaining = {(each.domain, each.name, each.overload): each for each in model.functions}
    waiting = [nodes]
    while waiting:
        for node in nodes_in(waiting.pop()):
            if function := remaining.pop((node.domain, node.op_type, node.overload), None):
                waiting.append(function.node)
                yield function


def piece(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    """A model of these nodes, with only the weights and functions that they use."""
    whole, given = model.graph, {port.name for port in inputs}
    used = {*(name for node in nodes for name in reads(node)), *(port.name for port in outputs)} - given
    weights = [each for each in whole.initializer if each.name in used]
    optional = [port for port in whole.input if port.name in used]
    graph = onnx.helper.make_graph(nodes, whole.name, [*inputs, *optional], outputs, weights)
    graph.sparse_initializer.extend(each for each in whole.sparse_initializer if each.values.name in used)
    graph.metadata_props.extend(whole.metadata_props)
    return onnx.ModelProto(
        graph=graph,
        functions=called(model, nodes),
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        metadata_props=model.metadata_props,
        producer_name="bbrt",
    )
