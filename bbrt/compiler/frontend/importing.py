"""From ONNX's messages to graphs. Names are resolved here, so later passes need not think about scopes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bbrt.compiler.frontend.messages import AttributeProto, attribute_value
from bbrt.compiler.frontend.ports import declared_sizes
from bbrt.compiler.frontend.reading import Source
from bbrt.compiler.frontend.schemas import OPSETS, schema_of
from bbrt.compiler.ir.building import MAX_NESTING
from bbrt.compiler.ir.elements import element_of
from bbrt.compiler.ir.graph import Graph, Node, Operation, Type, Value
from bbrt.errors import ModelError

if TYPE_CHECKING:
    import onnx

MAX_SPARSE_ELEMENTS = 1 << 31


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Some exporters repeat a domain; the highest version counts."""
    return {domain_of(entry.domain): entry.version for entry in sorted(imports, key=lambda entry: entry.version)}


def _named_constant(array: np.ndarray, name: str) -> Value:
    return Value(Type(element_of(array.dtype), array.shape), name, array)


def _check_type(attribute: AttributeProto, operation: Operation, label: str) -> None:
    """Whole numbers may stand for floats, as they do when a node is made in Python."""
    schema, found = schema_of(operation), attribute.type
    expected = schema.attribute_types.get(attribute.name, found) if schema else found
    if found == expected != AttributeProto.UNDEFINED:
        return
    widened = {AttributeProto.INT: AttributeProto.FLOAT, AttributeProto.INTS: AttributeProto.FLOATS}.get(found)
    if found == AttributeProto.UNDEFINED or expected != widened:
        wanted, given = (AttributeProto.AttributeType.Name(kind) for kind in (expected, found))
        raise ModelError(f"{label}: attribute {attribute.name!r} is {given}" + f", not {wanted}" * (wanted != given))


class Scope(dict[str, Value]):
    """The values of one graph by name, and behind them those of the graphs around it."""

    def __init__(self, values: Mapping[str, Value] | None = None, outer: Scope | None = None) -> None:
        super().__init__(values or {})
        self.outer = outer
        self.depth: int = 1 if outer is None else outer.depth + 1

    def __missing__(self, name: str) -> Value:
        if self.outer is None:
            raise KeyError(name)
        return self.outer[name]


class Importer:
    """Imports graphs under one set of opsets. In a function's body, `bound` holds the call's attributes."""

    def __init__(
        self, source: Source, opsets: Mapping[str, int], bound: Mapping[str, Any] | None = None, prefix: str = ""
    ) -> None:
        self.source, self.opsets, self.bound, self.prefix = source, opsets, bound or {}, prefix

    def dense(self, sparse: onnx.SparseTensorProto) -> np.ndarray:
        values, indices = self.source.array(sparse.values), self.source.array(sparse.indices)
        shape = tuple(sparse.dims)
        try:
            if np.prod(shape, dtype=object) > MAX_SPARSE_ELEMENTS:
                raise ValueError(f"it has over {MAX_SPARSE_ELEMENTS} elements")
            array = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
            array[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, shape)] = values
        except (ValueError, IndexError, TypeError) as error:
            raise ModelError(f"sparse tensor {sparse.values.name!r} is damaged: {error}") from None
        return array

    def attribute(self, proto: AttributeProto, scope: Scope) -> Any:
        if proto.type == AttributeProto.GRAPH:
            body = self.graph(proto.g, scope)
            for value, port in [*zip(body.outputs, proto.g.output), *zip(body.inputs, proto.g.input)]:
                body.declared[value] = port.type.tensor_type.elem_type, declared_sizes(port.type.tensor_type)
            return body
        if proto.type == AttributeProto.TENSOR:
            return self.source.array(proto.t)
        if proto.type == AttributeProto.SPARSE_TENSOR:
            return self.dense(proto.sparse_tensor)
        try:
            return attribute_value(proto)
        except ValueError as error:
            raise ModelError(f"attribute {proto.name!r} is damaged: {error}") from None

    def node(self, proto: onnx.NodeProto, outputs: list[Value], scope: Scope) -> Node:
        label = f"{proto.op_type} {self.prefix + (proto.name or (outputs[0].name if outputs else ''))!r}"
        try:
            inputs: list[Any] = [scope[name] if name else None for name in proto.input[:]]
        except KeyError as error:
            raise ModelError(f"{label}: nothing defines its input {error.args[0]!r}") from None
        domain = domain_of(proto.domain)
        operation = Operation(domain, proto.op_type, self.opsets.get(domain, 0), proto.overload)
        attributes = {}
        for attribute in proto.attribute[:]:
            if not attribute.ref_attr_name:
                _check_type(attribute, operation, label)
                attributes[attribute.name] = self.attribute(attribute, scope)
            elif attribute.ref_attr_name in self.bound:
                attributes[attribute.name] = self.bound[attribute.ref_attr_name]
        return Node(operation, inputs, outputs, attributes, (label,))

    def tensor_in(self, proto: onnx.NodeProto) -> onnx.TensorProto | None:
        """What a plain Constant holds. Half of an exporter's nodes can be these, and no pass need see them."""
        if proto.op_type != "Constant" or proto.domain or not 0 < self.opsets.get("", 0) <= OPSETS[""]:
            return None
        if proto.input or len(proto.output) != 1 or len(proto.attribute) != 1:
            return None
        attribute = proto.attribute[0]
        is_plain = attribute.name == "value" and attribute.type == AttributeProto.TENSOR and not attribute.ref_attr_name
        return attribute.t if is_plain else None

    def body(self, protos: Sequence[onnx.NodeProto], outputs: Iterable[str], scope: Scope) -> Graph:
        if scope.depth > MAX_NESTING:
            raise ModelError(f"subgraphs are nested over {MAX_NESTING} deep")
        calls = []
        for proto in protos:
            if (tensor := self.tensor_in(proto)) is not None:
                values = [_named_constant(self.source.array(tensor), proto.output[0])]
            else:
                values = [Value(name=name) for name in proto.output[:]]
                calls.append((proto, values))
            for value in values:
                if value.name and scope.setdefault(value.name, value) is not value:
                    raise ModelError(f"the value {value.name!r} is defined twice")
        nodes = [self.node(proto, values, scope) for proto, values in calls]
        try:
            return Graph([], nodes, [scope[name] for name in outputs])
        except KeyError as error:
            raise ModelError(f"nothing defines the output {error.args[0]!r}") from None

    def graph(self, proto: onnx.GraphProto, outer: Scope) -> Graph:
        """An input that has an initializer too holds it as its `constant`."""
        arrays = {tensor.name: self.source.array(tensor) for tensor in proto.initializer}
        arrays |= {sparse.values.name: self.dense(sparse) for sparse in proto.sparse_initializer}
        names = {name: _named_constant(array, name) for name, array in arrays.items()}
        inputs = [names.setdefault(name, Value(name=name)) for name in dict.fromkeys(port.name for port in proto.input)]
        graph = self.body(proto.node, [port.name for port in proto.output], Scope(names, outer))
        graph.inputs = inputs
        return graph

    def call(self, function: onnx.FunctionProto, node: Node) -> Graph:
        """The body of `function`, with the node's inputs and attributes put in."""
        if len(node.inputs) > len(function.input) or len(node.outputs) > len(function.output):
            raise ModelError(f"{node.sources[0]}: it has more inputs or outputs than its function")
        bound = {default.name: self.attribute(default, Scope()) for default in function.attribute_proto}
        prefix = node.sources[0].partition(" ")[2][1:-1] + "/"
        inner = Importer(
            self.source, {**self.opsets, **opsets_of(function.opset_import)}, bound | node.attributes, prefix
        )
        names: dict[str, Any] = dict.fromkeys(function.input) | dict(zip(function.input, node.inputs))
        return inner.body(function.node, list(function.output), Scope(names))


def import_model(source: Source) -> tuple[Graph, Importer]:
    importer = Importer(source, opsets_of(source.proto.opset_import))
    graph = importer.graph(source.proto.graph, Scope())
    graph.outputs = list(dict.fromkeys(graph.outputs))
    return graph, importer
