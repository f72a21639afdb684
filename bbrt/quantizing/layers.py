"""Finds the layers of a model's main graph that have float32 weights, and says which would gain from integers."""

from __future__ import annotations

import enum
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx

from bbrt.compiler.frontend.importing import domain_of
from bbrt.compiler.primitives.lazy_weights import MIN_SMALL_WEIGHTS
from bbrt.compiler.primitives.scaled_rows import suits_bytes

MIN_CHANNELS = 16  # with fewer, each pixel is too short a run of bytes; and a picture's own channels round badly


class Kind(enum.Enum):
    PRODUCT = enum.auto()
    CONVOLUTION = enum.auto()
    TABLE = enum.auto()


@dataclass(frozen=True, eq=False)
class Layer:
    kind: Kind
    position: int  # among the graph's nodes
    node: onnx.NodeProto
    weights: np.ndarray  # a product's are [depth, columns]
    is_shared: bool  # whether another layer of its kind has the same weights

    @property
    def name(self) -> str:
        return self.node.name or self.node.output[0]

    @property
    def input(self) -> str:
        """The activations, of a product or a convolution."""
        return self.node.input[0]

    @property
    def obstacle(self) -> str | None:
        """Why it stays in float whatever the tolerance."""
        shape = self.weights.shape
        if self.kind is Kind.TABLE:
            gains = self.weights.size >= MIN_SMALL_WEIGHTS and shape[1] >= MIN_CHANNELS
        elif self.kind is Kind.PRODUCT:
            gains = suits_bytes(*shape)
        else:
            is_wide = shape[1] >= MIN_CHANNELS and suits_bytes(self.weights[:1].size, shape[0])
            gains = is_wide and _integer(self.node, "group", 1) == 1
        if not gains:
            return "it would be no faster"
        return None if np.isfinite(self.weights).all() else "its weights are not finite"


def _integer(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((each.i for each in node.attribute if each.name == name), default)


def _float_constants(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    nodes = [node for node in graph.node if not domain_of(node.domain)]
    for node in nodes:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            tensors[node.output[0]] = node.attribute[0].t
    arrays = {
        name: onnx.numpy_helper.to_array(tensor)
        for name, tensor in tensors.items()
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1
    }
    for node in nodes:
        if node.op_type in ("Identity", "Transpose") and node.input[0] in arrays:
            array, order = arrays[node.input[0]], next((each.ints for each in node.attribute), None)
            arrays[node.output[0]] = array.transpose(order) if node.op_type == "Transpose" else array
    return arrays


def _weighted(node: onnx.NodeProto, constants: dict[str, np.ndarray]) -> tuple[Kind, str] | None:
    """The kind of layer that a node is, and the name of its weights."""
    if domain_of(node.domain) or len(node.input) < 2:
        return None
    first, second = node.input[:2]
    if node.op_type == "Gather" and first in constants and constants[first].ndim == 2:
        return (Kind.TABLE, first) if _integer(node, "axis", 0) == 0 else None
    if second not in constants:
        return None
    if node.op_type == "Conv":
        return Kind.CONVOLUTION, second
    is_unscaled = all(each.f == 1 for each in node.attribute if each.name in ("alpha", "beta"))
    is_product = node.op_type in ("MatMul", "Gemm") and is_unscaled and not _integer(node, "transA", 0)
    return (Kind.PRODUCT, second) if is_product and constants[second].ndim == 2 else None


def find_layers(graph: onnx.GraphProto) -> list[Layer]:
    constants = _float_constants(graph)
    found = {position: use for position, node in enumerate(graph.node) if (use := _weighted(node, constants))}
    uses, layers = Counter(found.values()), []
    for position, (kind, name) in found.items():
        node = graph.node[position]
        weights = constants[name].T if _integer(node, "transB", 0) else constants[name]
        layers.append(Layer(kind, position, node, weights, uses[kind, name] > 1))
    return layers
