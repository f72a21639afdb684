"""Fills a model's slots. A model or module becomes the body of its Slot nodes; any other is left to the host."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from bbrt.compiler.frontend.reading import Source
from bbrt.errors import ModelError
from bbrt.runtime.hosted.slots import filled_in

MAX_FILLINGS = 2_000  # a filling may call slots too, and so itself


def nodes_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from nodes_in(attribute.g.node)


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def _open_slots(nodes: Iterable[onnx.NodeProto]) -> list[tuple[str, onnx.NodeProto]]:
    slots = [(_attributes(node), node) for node in nodes_in(nodes) if (node.domain, node.op_type) == ("bbrt", "Slot")]
    return [(attributes["slot"].decode(), node) for attributes, node in slots if "body" not in attributes]


def open_slots(model: onnx.ModelProto) -> list[tuple[str, onnx.NodeProto]]:
    """The name and the node of each call of a slot that has no body."""
    return [slot for graph in (model.graph, *model.functions) for slot in _open_slots(graph.node)]


def whole_model(source: Any, inline: bool = True) -> onnx.ModelProto:
    """A model with its weights in it and its own functions inlined, from a path, bytes or a ModelProto."""
    try:
        if isinstance(source, str | os.PathLike):
            source = onnx.load(source, format="protobuf")
        elif isinstance(source, bytes):
            source = onnx.load_from_string(source)
        if not isinstance(source, onnx.ModelProto) or not source.HasField("graph"):
            raise ModelError(f"expected an ONNX model as a path, bytes or a ModelProto; found {type(source).__name__}")
        if inline and source.functions:
            return onnx.inliner.inline_local_functions(source, convert_version=True)
        return source
    except (OSError, DecodeError, RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"the model cannot be read: {error}") from None


def required_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    stored = {tensor.name for tensor in graph.initializer}
    return [port for port in graph.input if port.name not in stored]


def function_of(model: onnx.ModelProto, passed: Collection[str] = ()) -> onnx.FunctionProto:
    """A model as a function of its inputs and then the initializers in `passed`. The others become constants."""
    graph, make_node = model.graph, onnx.helper.make_node
    nodes = [
        make_node("Constant", [], [each.name], value=each) for each in graph.initializer if each.name not in passed
    ]
    nodes += [make_node("Constant", [], [each.values.name], sparse_value=each) for each in graph.sparse_initializer]
    inputs = [*(port.name for port in required_inputs(graph)), *passed]
    taken = {*inputs, *(name for node in nodes_in([*nodes, *graph.node]) for name in node.output)}
    outputs, copies = [port.name for port in graph.output], []
    for position, name in enumerate(outputs):
        if name in inputs or name in outputs[:position]:  # a function's outputs are all new values
            while outputs[position] in taken:
                outputs[position] += "_"
            taken.add(outputs[position])
            copies.append(make_node("Identity", [name], [outputs[position]]))
    opsets = list(model.opset_import)
    return onnx.FunctionProto(input=inputs, output=outputs, node=[*nodes, *graph.node, *copies], opset_import=opsets)


def _positions(template: Any) -> list[int]:
    found: list[int] = []
    filled_in(template, found.append)
    return found


def _body(name: str, node: onnx.NodeProto, filling: Any, function_name: str) -> tuple[Any, onnx.FunctionProto]:
    attributes = _attributes(node)
    call, types = json.loads(attributes["call"]), attributes.get("arguments", [])
    if hasattr(filling, "to_onnx"):
        model, ports = whole_model(filling.to_onnx(*filled_in(call, int), types)), list(range(len(types)))
    else:
        model = whole_model(filling)
        positional, named = call["tuple"]
        ports = _positions(positional)
        for port in required_inputs(model.graph)[len(ports) :]:
            ports += _positions(named["dict"].get(port.name))
    inputs, results = required_inputs(model.graph), [port.name for port in model.graph.output]
    if not len(inputs) == len(ports) == len(types) or len(results) != len(node.output):
        raise ModelError(
            f"slot {name!r} has {len(types)} arguments and {len(node.output)} results, but is filled with a model "
            f"from {[port.name for port in inputs]} to {results}"
        )
    for port, index in zip(inputs, ports):
        wanted, given = port.type.tensor_type, types[index].tensor_type
        if wanted.elem_type != given.elem_type or len(wanted.shape.dim) not in (0, len(given.shape.dim)):
            found, expected = map(onnx.helper.printable_type, (types[index], port.type))
            raise ModelError(f"slot {name!r} is called with {found}, but its input {port.name!r} is {expected}")
    labels = [label.decode() for label in attributes.get("names", [])]
    order = [results.index(label) for label in labels] if set(labels) == set(results) else range(len(results))
    function = function_of(model)
    function.name, function.domain = function_name, "slot"
    parameters, outputs = (
        [f"argument{index}" for index in range(len(types))],
        [f"result{i}" for i in range(len(results))],
    )
    inner = onnx.helper.make_node(function.name, [parameters[index] for index in ports], outputs, name, domain="slot")
    parameter_ports, result_ports = (
        [onnx.ValueInfoProto(name=each) for each in names]
        for names in (parameters, [outputs[index] for index in order])
    )
    return onnx.helper.make_graph([inner], name, parameter_ports, result_ports), function


def is_for_host(filling: Any) -> bool:
    return callable(filling) and not hasattr(filling, "to_onnx")


def fill_slots(source: Source, bind: Mapping[str, Any]) -> Source:
    """A copy of the model in which each slot that `bind` fills with a model or a module has that as its body."""
    if not bind and not any(each.domain == "bbrt" for each in source.proto.opset_import):
        return source
    model = onnx.ModelProto()
    model.CopyFrom(source.proto)
    try:
        slots = open_slots(model)
        calls = len(slots)
        for name, node in slots:  # which grows meanwhile
            if len(slots) > calls + MAX_FILLINGS:
                raise ModelError(f"slot {name!r} is filled with something that calls it")
            if name in bind and not is_for_host(bind[name]):
                body, function = _body(name, node, bind[name], f"filling{len(model.functions)}")
                node.attribute.append(onnx.helper.make_attribute("body", body))
                model.functions.append(function)
                slots += _open_slots(model.functions[-1].node)
    except (LookupError, json.JSONDecodeError) as error:
        raise ModelError(f"a Slot node is damaged: {error!r}") from error
    names = dict.fromkeys(name for name, _ in slots)
    if unfilled := [name for name in names if name not in bind]:
        raise ModelError(f"nothing fills the slots {unfilled}; give each a module, a model or a function in bind=")
    if unknown := [name for name in bind if name not in names]:
        raise ModelError(f"bind names {unknown}, but the model's open slots are {list(names)}")
    return Source(model, source.blocks, source.data_files)
