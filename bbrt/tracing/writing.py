"""From recorded scopes to ONNX's messages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx

from bbrt import __version__
from bbrt.compiler.frontend.half_precision import HALVES, does_arithmetic
from bbrt.compiler.frontend.ports import NAMED_SIZES
from bbrt.compiler.ir.elements import FLOAT32, OBJECT
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.ir.interface import public_shape
from bbrt.tracing.errors import TraceError
from bbrt.tracing.recording import Names, Record, Scope, Trace
from bbrt.tracing.specs import Spec, fixed_spec
from bbrt.tracing.values import Traced

MODULE_DOMAIN = "module"
IR_VERSION = 10
LARGEST_INLINE = 64  # elements of a constant inside a function. Larger ones are passed in, and so stored once.


def _container_proto(container: Sequence[Any]) -> onnx.TypeProto:
    if container[0] == "tensor":
        return onnx.helper.make_tensor_type_proto(container[1], container[2])
    if container[0] == "map":
        return onnx.helper.make_map_type_proto(container[1], _container_proto(container[2]))
    return getattr(onnx.helper, f"make_{container[0]}_type_proto")(_container_proto(container[1]))


def _port(name: str, value: Value, with_formulas: bool = False) -> onnx.ValueInfoProto:
    if value.element == OBJECT:
        return onnx.helper.make_value_info(name, _container_proto(value.container))
    spec = Spec(value.element, public_shape(value.shape)) if with_formulas else fixed_spec(value)
    return onnx.helper.make_value_info(name, spec.proto)


class Writer:
    """Writes a graph or a function, and its subgraphs, in one space of names."""

    def __init__(self, ports: Iterable[str]) -> None:
        self.names: dict[Traced, str] = {}
        self.value_names, self.node_names = Names(ports), Names()

    def name(self, value: Traced, stem: str) -> str:
        if value not in self.names:
            self.names[value] = self.value_names.new(stem)
        return self.names[value]

    def tensor(self, value: Traced) -> onnx.TensorProto:
        return onnx.numpy_helper.from_array(np.asarray(value.value.constant), self.name(value, "constant"))

    def attribute(self, name: str, item: Any) -> onnx.AttributeProto:
        if isinstance(item, Scope):
            item = self.subgraph(item, name)
        elif isinstance(item, np.ndarray):
            item = onnx.numpy_helper.from_array(item)
        elif isinstance(item, list | tuple) and not item:
            return onnx.helper.make_attribute(name, item, attr_type=onnx.AttributeProto.INTS)
        return onnx.helper.make_attribute(name, item)

    def node(self, record: Record) -> onnx.NodeProto:
        node = onnx.NodeProto(
            op_type=record.operator,
            domain=record.domain,
            name=self.node_names.new(record.operator),
            input=["" if value is None else self.names[value] for value in record.inputs],
            output=[self.name(value, record.operator.lower()) for value in record.outputs],
            attribute=[self.attribute(name, item) for name, item in record.attributes.items()],
        )
        for key, text in record.metadata.items():
            node.metadata_props.add(key=key, value=text)
        return node

    def rounding_nodes(self, record: Record) -> list[onnx.NodeProto]:
        """NumPy rounds after each operation on float16. A model rounds only where it casts, so casts are written."""
        node, names_its_type = self.node(record), "output_dtype" in record.attributes
        if names_its_type or not does_arithmetic(record.domain, record.operator, record.attributes):
            return [node]

        def cast(source: str, target: str, element: int) -> onnx.NodeProto:
            step = onnx.helper.make_node("Cast", [source], [target], self.node_names.new("Cast"), to=element)
            step.metadata_props.extend(node.metadata_props)
            return step

        before, after = [], []
        for index, value in enumerate(record.inputs):
            if value is not None and value.value.element in HALVES:
                node.input[index] = self.value_names.new("widened")
                before.append(cast(self.names[value], node.input[index], FLOAT32))
        for index, value in enumerate(record.outputs):
            if before and value.value.element in HALVES:
                node.output[index] = self.value_names.new("unrounded")
                after.append(cast(node.output[index], self.names[value], value.value.element))
        return [*before, node, *after]

    def nodes(self, scope: Scope, outputs: Sequence[str]) -> list[onnx.NodeProto]:
        """The scope's nodes, which leave its results under the names in `outputs`."""
        for value, name in zip(scope.outputs, outputs):
            if value.scope is scope:
                self.names.setdefault(value, name)
        nodes = [node for record in scope.records for node in self.rounding_nodes(record)]
        for value, name in zip(scope.outputs, outputs):
            if self.names[value] != name:
                nodes.append(onnx.helper.make_node("Identity", [self.names[value]], [name]))
        return nodes

    def subgraph(self, scope: Scope, name: str) -> onnx.GraphProto:
        inputs = [_port(self.name(value, "parameter"), value.value) for value in scope.inputs]
        outputs = [_port(self.value_names.new("result"), value.value) for value in scope.outputs]
        return onnx.helper.make_graph(self.nodes(scope, [port.name for port in outputs]), name, inputs, outputs)


def write_function(
    scope: Scope, inputs: Sequence[str], outputs: Sequence[str]
) -> tuple[onnx.FunctionProto, list[Traced]]:
    """The function, as yet without a name, and the outer values that it takes after its own inputs."""
    writer = Writer(())
    for value, name in zip(scope.inputs, inputs):
        writer.name(value, name)
    results = [writer.value_names.new(name) for name in outputs]
    inline = {each: None for each in scope.captures if each.scope is None and each.size <= LARGEST_INLINE}
    passed = [each for each in scope.captures if each not in inline]
    parameters = [writer.name(value, "captured") for value in scope.inputs + passed]
    nodes = [onnx.helper.make_node("Constant", [], [each.name], value=each) for each in map(writer.tensor, inline)]
    return onnx.FunctionProto(input=parameters, output=results, node=nodes + writer.nodes(scope, results)), passed


def define(trace: Trace, name: str, function: onnx.FunctionProto, operands: Sequence[Traced]) -> str:
    """Adds a function to the model, unless it has one of this name, body and types, and gives its name there."""
    key = (name, function.SerializeToString(deterministic=True), *(str(each.value) for each in operands))
    if key not in trace.functions:
        function.name, function.domain = trace.function_names.new(name), MODULE_DOMAIN
        trace.functions[key] = function
    return trace.functions[key].name


def write_model(trace: Trace, name: str, inputs: Sequence[tuple[str, Spec]], outputs: Sequence[str]) -> onnx.ModelProto:
    scope, input_names = trace.scope, [port for port, _ in inputs]
    writer = Writer([*input_names, *outputs])
    writer.names.update(zip(scope.inputs, input_names))
    passed_through = [port for port, value in zip(outputs, scope.outputs) if writer.names.get(value) == port]
    seen: set[str] = set()
    for port in [*input_names, *(port for port in outputs if port not in passed_through)]:
        if port in seen or not port:
            raise TraceError(f"each input and output of an ONNX model needs a name of its own; rename {port!r}")
        seen.add(port)
    opsets = [onnx.helper.make_opsetid(*pair) for pair in trace.opsets.items()]
    model = onnx.ModelProto(opset_import=opsets, producer_name="bbrt", producer_version=__version__)
    model.ir_version = max(IR_VERSION, onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    graph = model.graph
    graph.name = name
    graph.metadata_props.add(key=NAMED_SIZES, value="equal")
    graph.initializer.extend(map(writer.tensor, scope.captures))
    graph.input.extend(onnx.helper.make_value_info(port, spec.proto) for port, spec in inputs)
    graph.node.extend(writer.nodes(scope, outputs))
    graph.output.extend(_port(port, value.value, with_formulas=True) for port, value in zip(outputs, scope.outputs))
    model.functions.extend(trace.functions.values())
    for function in model.functions:
        if not function.opset_import:
            function.opset_import.extend(opsets)
    return model
