"""Fills in default attributes, and turns the attributes of older opsets into the inputs that replaced them."""

from __future__ import annotations

import numpy as np

from bbrt.compiler.frontend.registry import operator_of
from bbrt.compiler.frontend.schemas import schema_of
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.graph import Graph, Node


def _is_hint(attribute: str) -> bool:
    """Opset 1's advice on working in place, or a tool's private note, which ONNX's checker lets pass."""
    return attribute == "consumed_inputs" or attribute.startswith("__")


def expand_node(node: Node) -> None:
    schema = schema_of(node.op)
    node.attributes = (schema.defaults if schema else {}) | node.attributes
    for name in [*filter(_is_hint, node.attributes)]:
        del node.attributes[name]
    while node.inputs and node.inputs[-1] is None:
        node.inputs.pop()
    operator = operator_of(node.op)
    for position, name in enumerate(operator.inputs if operator else ()):
        if name in node.attributes:
            array = np.asarray(node.attributes.pop(name))
            if array.dtype == np.float64:  # float attributes are float32, and an empty list is taken for integers
                array = array.astype(np.float32 if array.size else np.int64)
            node.inputs += [None] * (position + 1 - len(node.inputs))  # type: ignore[list-item]
            node.inputs[position] = node.inputs[position] or constant(array)


def expand(graph: Graph) -> None:
    for each in graph.graphs():
        for node in each.nodes:
            expand_node(node)
