"""From ONNX's messages to graphs. Names are resolved here, so later passes need not think about scopes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bbrt.compiler.frontend.messages import AttributeProto, attribute_value
from bbrt.compiler.frontend.ports import declared_sizes
from bbrt.compiler.frontend.reading import Source
from bbrt.compiler.frontend.schemas import schema_of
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
    widened = {AttributeProto.INT: AttributeProto.FLOAT, AttributeProto.INTS: AttributeProto.FLOATS}.get(found)
    if found == AttributeProto.UNDEFINED or expected not in (found, widened):
        wanted, given = (AttributeProto.AttributeType.Name(kind) for kind in (expected, found))
        raise ModelError(f"{label}: attribute {attribute.name!r} is {given}" + f", not {wanted}" * (wanted != given))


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

    def attribute(self, proto: AttributeProto, scope: ChainMap[str, Value]) -> Any:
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

    def node(self, proto: onnx.NodeProto, outputs: list[Value], scope: ChainMap[str, Value]) -> Node:
        label = f"{proto.op_type} {self.prefix + (proto.name or next(iter(proto.output), ''))!r}"
        if missing := [name for name in proto.input if name and name not in scope]:
            raise ModelError(f"{label}: nothing defines its input {missing[0]!r}")
        domain = domain_of(proto.domain)
        operation = Operation(domain, proto.op_type, self.opsets.get(domain, 0), proto.overload)
        attributes = {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                _check_type(attribute, operation, label)
                attributes[attribute.name] = self.attribute(attribute, scope)
            elif attribute.ref_attr_name in self.bound:
                attributes[attribute.name] = self.bound[attribute.ref_attr_name]
        inputs: list[Any] = [scope[name] if name else None for name in proto.input]
        return Node(operation, inputs, outputs, attributes, (label,))

    def body(self, protos: Sequence[onnx.NodeProto], outputs: Iterable[str], scope: ChainMap[str, Value]) -> Graph:
        if len(scope.maps) > MAX_NESTING:
            raise ModelError(f"subgraphs are nested over {MAX_NESTING} deep")
        results = [[Value(name=name) for name in proto.output] for proto in protos]
        for value in (value for values in results for value in values if value.name):
            if scope.maps[0].setdefault(value.name, value) is not value:
                raise ModelError(f"the value {value.name!r} is defined twice")
        nodes = [self.node(proto, values, scope) for proto, values in zip(protos, results)]
        if missing := [name for name in outputs if name not in scope]:
            raise ModelError(f"nothing defines the output {missing[0]!r}")
        return Graph([], nodes, [scope[name] for name in outputs])

    def graph(self, proto: onnx.GraphProto, outer: ChainMap[str, Value]) -> Graph:
        """An input that has an initializer too holds it as its `constant`."""
        arrays = {tensor.name: self.source.array(tensor) for tensor in proto.initializer}
        arrays |= {sparse.values.name: self.dense(sparse) for sparse in proto.sparse_initializer}
        names = {name: _named_constant(array, name) for name, array in arrays.items()}
        inputs = [names.setdefault(name, Value(name=name)) for name in dict.fromkeys(port.name for port in proto.input)]
        graph = self.body(proto.node, [port.name for port in proto.output], outer.new_child(names))
        graph.inputs = inputs
        return graph

    def call(self, function: onnx.FunctionProto, node: Node) -> Graph:
        """The body of `function`, with the node's inputs and attributes put in."""
        if len(node.inputs) > len(function.input) or len(node.outputs) > len(function.output):
            raise ModelError(f"{node.sources[0]}: it has more inputs or outputs than its function")
        bound = {default.name: self.attribute(default, ChainMap()) for default in function.attribute_proto}
        prefix = node.sources[0].partition(" ")[2][1:-1] + "/"
        inner = Importer(
            self.source, {**self.opsets, **opsets_of(function.opset_import)}, bound | node.attributes, prefix
        )
        names: dict[str, Any] = dict.fromkeys(function.input) | dict(zip(function.input, node.inputs))
        return inner.body(function.node, list(function.output), ChainMap(names))


def import_model(source: Source) -> tuple[Graph, Importer]:
    importer = Importer(source, opsets_of(source.proto.opset_import))
    graph = importer.graph(source.proto.graph, ChainMap())
    graph.outputs = list(dict.fromkeys(graph.outputs))
    return graph, importer
