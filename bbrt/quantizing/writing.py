"""Writes copies of a model in which chosen layers are quantised, as ordinary nodes that any release can compile."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx
from onnx.helper import make_graph, make_node, make_opsetid, make_tensor_value_info

from bbrt.compiler.frontend.messages import nodes_in
from bbrt.compiler.primitives.block_quantized import packed_fields
from bbrt.compiler.primitives.scaled_rows import levels_of
from bbrt.kernels.products.byte_tile import LARGEST_QUICK_WEIGHT
from bbrt.quantizing.calibration import Ranges, smoothing_factors
from bbrt.quantizing.layers import Kind, Layer

BLOCK = 32  # 4-bit weights that share a scale, which then adds a bit to each
MICROSOFT = "com.microsoft"  # whose conversions take an axis, whatever the model's opset
PREFIX = "bbrt.quantize/"  # of every new name


def _reads(node: onnx.NodeProto) -> set[str]:
    nodes = list(nodes_in([node]))
    results = {port.name for each in nodes for attribute in each.attribute for port in attribute.g.output}
    return results.union(*(each.input for each in nodes))


def _copy(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], tensors: Iterable[onnx.TensorProto] = ()
) -> onnx.ModelProto:
    """With other nodes and more tensors, and without the weights that nothing reads any longer."""
    graph, live = model.graph, []
    needed = {port.name for port in graph.output}
    for node in reversed(nodes):
        if node.op_type not in ("Constant", "Identity", "Transpose") or needed.intersection(node.output):
            live.append(node)
            needed |= _reads(node)
    unread = {tensor.name for tensor in graph.initializer} - needed
    inputs = [port for port in graph.input if port.name not in unread]
    kept = [tensor for tensor in [*graph.initializer, *tensors] if tensor.name in needed]
    copy = onnx.ModelProto(**{field.name: value for field, value in model.ListFields() if field.name != "graph"})
    copy.graph.name = graph.name
    copy.graph.node.extend(reversed(live))
    copy.graph.input.extend(inputs)
    copy.graph.output.extend(graph.output)
    copy.graph.initializer.extend(kept)
    copy.graph.sparse_initializer.extend(graph.sparse_initializer)
    imported = {opset.domain for opset in model.opset_import}
    copy.opset_import.extend(make_opsetid(domain, 1) for domain in ("bbrt", MICROSOFT) if domain not in imported)
    return copy


def with_outputs(model: onnx.ModelProto, names: Collection[str]) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    added = sorted(set(names) - {port.name for port in model.graph.output})
    copy.graph.output.extend(make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in added)
    return copy


def switch_of(layer: Layer) -> str:
    return f"{PREFIX}{layer.position}/switch"


def _arm(nodes: Sequence[onnx.NodeProto], name: str) -> onnx.GraphProto:
    arm = make_graph(nodes, name, [], [make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)])
    arm.node[-1].output[0] = name
    return arm


class Writer:
    """Quantises each layer once, for all the copies."""

    def __init__(self, model: onnx.ModelProto, layers: Sequence[Layer], ranges: Ranges, bits: int) -> None:
        self._model, self._ranges, self._bits = model, ranges, bits
        self._factors = smoothing_factors(layers, ranges)
        self._tensors: dict[str, onnx.TensorProto] = {}
        self._nodes = {layer: self._quantized(layer) for layer in layers}

    def with_quantized(self, layers: Iterable[Layer]) -> onnx.ModelProto:
        return self._replacing({layer.position: self._nodes[layer] for layer in layers})

    def with_switches(self) -> onnx.ModelProto:
        """One model to try any layer in: each is quantised if the input that `switch_of` names is true."""
        choices = {}
        for layer, nodes in self._nodes.items():
            switch = switch_of(layer)
            arms = {"then_branch": _arm(nodes, f"{switch}/on"), "else_branch": _arm([layer.node], f"{switch}/off")}
            choices[layer.position] = [make_node("If", [switch], layer.node.output, **arms)]  # type: ignore[arg-type]
        model = self._replacing(choices)
        model.graph.input.extend(
            make_tensor_value_info(switch_of(each), onnx.TensorProto.BOOL, []) for each in self._nodes
        )
        return model

    def _replacing(self, replacements: dict[int, list[onnx.NodeProto]]) -> onnx.ModelProto:
        nodes = [
            new for position, old in enumerate(self._model.graph.node) for new in replacements.get(position, [old])
        ]
        return _copy(self._model, nodes, self._tensors.values())

    def _stored(self, *arrays: np.ndarray) -> list[str]:
        """Names them by their contents, so that shared weights are stored once."""
        names = []
        for array in arrays:
            tensor = onnx.numpy_helper.from_array(array)
            tensor.name = PREFIX + hashlib.sha256(tensor.SerializeToString()).hexdigest()[:24]
            self._tensors[tensor.name] = tensor
            names.append(tensor.name)
        return names

    def _quantized(self, layer: Layer) -> list[onnx.NodeProto]:
        """The nodes that replace a layer's. The last makes its output."""
        stem = f"{PREFIX}{layer.position}/"
        if layer.kind is Kind.PRODUCT:
            bias = layer.node.input[2] if len(layer.node.input) > 2 else ""
            if not bias:
                return [self._product(layer, layer.node.output[0])]
            return [self._product(layer, stem + "sums"), make_node("Add", [stem + "sums", bias], layer.node.output)]
        top = 127 if layer.kind is Kind.TABLE else LARGEST_QUICK_WEIGHT
        stored = self._stored(*levels_of(layer.weights, axis=0, top=top))
        weights = make_node("DequantizeLinear", stored, [stem + "weights"], domain=MICROSOFT, axis=0)
        node = onnx.NodeProto()
        node.CopyFrom(layer.node)
        if layer.kind is Kind.TABLE:
            node.input[0] = stem + "weights"
            return [weights, node]
        node.input[:2] = stem + "rounded", stem + "weights"
        scale_and_zero = self._stored(*self._scale_and_zero(layer))
        return [
            make_node("QuantizeLinear", [layer.input, *scale_and_zero], [stem + "bytes"], domain=MICROSOFT),
            make_node("DequantizeLinear", [stem + "bytes", *scale_and_zero], [stem + "rounded"], domain=MICROSOFT),
            weights,
            node,
        ]

    def _scale_and_zero(self, layer: Layer) -> tuple[np.ndarray, np.ndarray]:
        lows, highs = self._ranges[layer.input, layer.kind]
        low, high = float(lows.min()), float(highs.max())
        scale = (high - low) / 255 or 1.0
        return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)

    def _product(self, layer: Layer, output: str) -> onnx.NodeProto:
        depth, columns = layer.weights.shape
        if self._bits == 4:
            inputs = [layer.input, *self._stored(*_blocks_of(layer.weights))]
            return make_node(
                "MatMulNBits", inputs, [output], layer.name, domain=MICROSOFT, K=depth, N=columns, block_size=BLOCK
            )
        factors = self._factors.get(layer, np.ones(depth, np.float32))
        stored = self._stored(*levels_of(layer.weights / factors[:, None], axis=1), factors)
        return make_node("RowScaledMatMul", [layer.input, *stored], [output], layer.name, domain="bbrt")


def _blocks_of(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The fields and scales of MatMulNBits. Each block's largest weight gets the level -8, which has no opposite."""
    depth, columns = weights.shape
    blocks = np.pad(weights.T, [(0, 0), (0, -depth % BLOCK)]).reshape(columns, -1, BLOCK)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1) / -8
    levels = np.clip(np.rint(blocks / np.where(scales == 0, 1, scales)), -8, 7) + 8
    return packed_fields(levels.astype(np.uint8).reshape(columns, -1), 4, BLOCK), scales[..., 0]
