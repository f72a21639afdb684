"""Fills a model's slots. A model or module becomes the body of its Slot nodes; any other is left to the host."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from bbrt.compiler.frontend.messages import ModelProto, attributes_of, converted, nodes_in
from bbrt.compiler.frontend.reading import Source
from bbrt.errors import ModelError

if TYPE_CHECKING:
    import onnx

MAX_FILLINGS = 2_000  # a filling may call slots too, and so itself


def _open_slots(nodes: Iterable[onnx.NodeProto]) -> list[tuple[str, onnx.NodeProto]]:
    slots = [(attributes_of(node), node) for node in nodes_in(nodes) if (node.domain, node.op_type) == ("bbrt", "Slot")]
    return [(attributes["slot"], node) for attributes, node in slots if "body" not in attributes]


def open_slots(model: onnx.ModelProto) -> list[tuple[str, onnx.NodeProto]]:
    """The name and the node of each call of a slot that has no body."""
    return [slot for graph in (model.graph, *model.functions) for slot in _open_slots(graph.node)]


def is_for_host(filling: Any) -> bool:
    return callable(filling) and not hasattr(filling, "to_onnx")


def fill_slots(source: Source, bind: Mapping[str, Any]) -> Source:
    """A copy of the model in which each slot that `bind` fills with a model or a module has that as its body."""
    if not bind and not any(each.domain == "bbrt" for each in source.proto.opset_import):
        return source
    model = converted(source.proto, ModelProto)
    try:
        slots = open_slots(model)
        calls = len(slots)
        for name, node in slots:  # which grows meanwhile
            if len(slots) > calls + MAX_FILLINGS:
                raise ModelError(f"slot {name!r} is filled with something that calls it")
            if name in bind and not is_for_host(bind[name]):
                from bbrt.compiler.frontend.editing import slot_body  # which imports onnx

                body, function = slot_body(name, node, bind[name], f"filling{len(model.functions)}")
                node.attribute.add().MergeFromString(body.SerializeToString())
                model.functions.add().MergeFromString(function.SerializeToString())
                slots += _open_slots(model.functions[-1].node)
    except (LookupError, ValueError) as error:
        raise ModelError(f"a Slot node is damaged: {error!r}") from error
    names = dict.fromkeys(name for name, _ in slots)
    if unfilled := [name for name in names if name not in bind]:
        raise ModelError(f"nothing fills the slots {unfilled}; give each a module, a model or a function in bind=")
    if unknown := [name for name in bind if name not in names]:
        raise ModelError(f"bind names {unknown}, but the model's open slots are {list(names)}")
    return Source(model, source.blocks, source.data_files)
