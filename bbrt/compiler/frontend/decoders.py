"""What a decoder's graph says about its cache, and its ports do not. A program keeps this for streams and `Decoder`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bbrt.compiler.frontend.messages import attributes_of, nodes_in
from bbrt.compiler.frontend.reading import Source
from bbrt.program import CacheRules

if TYPE_CHECKING:
    import onnx

COSINES = {"GroupQueryAttention": 7, "RotaryEmbedding": 2}  # which input of ONNX Runtime's operators is that table
PASTS = slice(3, 5)  # among GroupQueryAttention's inputs


def cache_rules(source: Source) -> CacheRules | None:
    graph = source.proto.graph
    if not any(each.domain == "com.microsoft" for each in source.proto.opset_import):
        return None
    nodes = [node for node in nodes_in(graph.node) if node.op_type in COSINES and node.domain == "com.microsoft"]
    if not nodes:
        return None
    makers = {name: node for node in graph.node for name in node.output}
    stored = {tensor.name: tensor for tensor in graph.initializer}

    def tensor_named(name: str) -> onnx.TensorProto | None:
        if (node := makers.get(name)) and node.op_type == "Constant":
            return next((each.t for each in node.attribute if each.name == "value"), None)
        return stored.get(name)

    def switch_of(table: str) -> int | None:
        """Long RoPE takes its tables from an If on `length > switch`."""
        choice = makers.get(table)
        test = makers.get(choice.input[0]) if choice and choice.op_type == "If" else None
        limit = tensor_named(test.input[1]) if test and test.op_type == "Greater" else None
        return int(source.array(limit).item()) if limit and set(limit.dims) <= {1} else None

    tables = {node.input[COSINES[node.op_type]] for node in nodes if len(node.input) > COSINES[node.op_type]}
    grouped = [(node, attributes_of(node)) for node in nodes if node.op_type == "GroupQueryAttention"]
    return CacheRules(
        pads_at_end=bool(grouped),
        windows={
            name: attributes.get("local_window_size", 0)
            for node, attributes in grouped
            if attributes.get("sliding_window_cache")
            for name in node.input[PASTS]
        },
        positions=min((table.dims[0] for table in map(tensor_named, tables) if table and table.dims), default=None),
        switch=min(filter(None, map(switch_of, tables)), default=None),
    )
