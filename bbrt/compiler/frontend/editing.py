"""Models as the `onnx` package's own messages, for what builds one from another. Plain compiling needs none of it."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import Message

from bbrt.compiler.frontend.messages import attributes_of, converted, nodes_in
from bbrt.compiler.frontend.reading import read_model
from bbrt.errors import ModelError
from bbrt.runtime.hosted.slots import filled_in


def _tensors_in(message: Message) -> Iterator[onnx.TensorProto]:
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for inner in [value] if isinstance(value, Message) else value:
                yield from [inner] if isinstance(inner, onnx.TensorProto) else _tensors_in(inner)


def whole_model(model: Any, inline: bool = True) -> onnx.ModelProto:
    """A copy of a model, with its weights in it and its own functions inlined, from a path, bytes or a ModelProto."""
    source = read_model(model)
    whole = converted(source.proto, onnx.ModelProto)
    for tensor in _tensors_in(whole):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.raw_data = source.block(tensor).tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    if not inline or not whole.functions:
        return whole
    try:
        return onnx.inliner.inline_local_functions(whole, convert_version=True)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"the model's functions cannot be inlined: {error}") from None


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


def slot_body(
    name: str, node: onnx.NodeProto, filling: Any, function_name: str
) -> tuple[onnx.AttributeProto, onnx.FunctionProto]:
    """The attribute that makes `filling` the body of a Slot node, and the function that this calls."""
    attributes = attributes_of(node)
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
    labels = attributes.get("names", [])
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
    body = onnx.helper.make_graph([inner], name, parameter_ports, result_ports)
    return onnx.helper.make_attribute("body", body), function
