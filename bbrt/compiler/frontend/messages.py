"""ONNX's protobuf messages, without the `onnx` package, whose import takes longer than compiling most models.

They live in a pool of their own, so they are not `onnx`'s classes, though the two have one wire format. Fields that a
newer ONNX adds are kept as they are.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from bbrt.compiler.frontend.tables.descriptor import ONNX_PROTO

_AS_PROTO3 = b"\x62\x06proto3"  # the descriptor's `syntax` field; proto3's parser checks that text is UTF-8
M = TypeVar("M", bound=Message)


def _message_classes(descriptor: bytes, *names: str) -> list[type[Message]]:
    file = DescriptorPool().AddSerializedFile(descriptor)
    return [GetMessageClass(file.message_types_by_name[name]) for name in names]


if TYPE_CHECKING:
    from onnx import AttributeProto as AttributeProto
    from onnx import ModelProto as ModelProto
    from onnx import NodeProto
    from onnx import TensorProto as TensorProto
    from onnx import TypeProto as TypeProto
else:
    AttributeProto, ModelProto, TensorProto, TypeProto = _message_classes(
        ONNX_PROTO, "AttributeProto", "ModelProto", "TensorProto", "TypeProto"
    )
(_CheckedModel,) = _message_classes(ONNX_PROTO + _AS_PROTO3, "ModelProto")


def is_model(message: object) -> bool:
    """Whether it is a ModelProto, ours or `onnx`'s."""
    return isinstance(message, Message) and message.DESCRIPTOR.full_name == ModelProto.DESCRIPTOR.full_name


def converted(message: Message, kind: type[M]) -> M:
    """A copy of a message, from our class to `onnx`'s or back."""
    return kind.FromString(message.SerializeToString())


def has_valid_text(model: bytes) -> bool:
    """Whether all the names and other text of a serialized model are UTF-8."""
    try:
        _CheckedModel.FromString(model)
    except DecodeError:
        return False
    return True


def _sharing_equal_items(numbers: list[int]) -> list[int]:
    """An int takes four times the memory of its place in a list, and a forest's long lists hold few different ones."""
    shared: dict[int, int] = {}
    return [*map(shared.setdefault, numbers, numbers)]


def attribute_value(proto: AttributeProto) -> object:
    """As `onnx.helper.get_attribute_value` gives it, but with text decoded. None if it has no type."""
    match proto.type:
        case AttributeProto.INT:
            return proto.i
        case AttributeProto.INTS:
            return _sharing_equal_items(proto.ints[:])
        case AttributeProto.FLOAT:
            return proto.f
        case AttributeProto.FLOATS:
            return proto.floats[:]
        case AttributeProto.STRING:
            return proto.s.decode()
        case AttributeProto.STRINGS:
            encoded = proto.strings[:]
            texts = {each: each.decode() for each in set(encoded)}  # a forest repeats two names for every node
            return [texts[each] for each in encoded]
        case AttributeProto.TENSOR:
            return proto.t
        case AttributeProto.TENSORS:
            return proto.tensors[:]
        case AttributeProto.SPARSE_TENSOR:
            return proto.sparse_tensor
        case AttributeProto.SPARSE_TENSORS:
            return proto.sparse_tensors[:]
        case AttributeProto.GRAPH:
            return proto.g
        case AttributeProto.GRAPHS:
            return proto.graphs[:]
        case AttributeProto.TYPE_PROTO:
            return proto.tp
        case AttributeProto.TYPE_PROTOS:
            return proto.type_protos[:]
    return None


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {each.name: attribute_value(each) for each in node.attribute}


def nodes_in(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from nodes_in(attribute.g.node)
