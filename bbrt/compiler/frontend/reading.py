"""Reads ONNX models without copying their weights.

Protobuf copies whatever it parses, and stops at 2 GB. So the data of large tensors is lifted out of the wire format
first and stays where it is, as a *block*. Such a tensor, like one whose data is in another file, is left with the
external location "#N", which means block N.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, EncodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from bbrt.compiler.frontend.messages import AttributeProto, ModelProto, TensorProto, has_valid_text, is_model
from bbrt.compiler.ir.elements import bit_width
from bbrt.errors import ModelError, UnreadableModel
from bbrt.program import ELEMENT_NAMES, MAX_RANK, dtype_of
from bbrt.runtime.mapping import Snapshots

SMALLEST_BLOCK = 1024  # bytes; less is not worth a walk in Python
MAX_DEPTH = 100  # of messages, as in protobuf's own parser; a subgraph takes three

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_GRAPH = ModelProto.DESCRIPTOR.fields_by_name["graph"].message_type
# On the wire, these fields hold the same bytes that raw_data would.
_PLAIN_FIELDS = {
    TensorProto.FLOAT_DATA_FIELD_NUMBER: (TensorProto.FLOAT, TensorProto.COMPLEX64),
    TensorProto.DOUBLE_DATA_FIELD_NUMBER: (TensorProto.DOUBLE, TensorProto.COMPLEX128),
    TensorProto.RAW_DATA_FIELD_NUMBER: range(len(ELEMENT_NAMES)),
}
# Long lists with one field per item. A message that has one holds no block, and is left to protobuf.
_LISTS = {
    AttributeProto.DESCRIPTOR: {
        AttributeProto.FLOATS_FIELD_NUMBER,
        AttributeProto.INTS_FIELD_NUMBER,
        AttributeProto.STRINGS_FIELD_NUMBER,
    },
    TensorProto.DESCRIPTOR: {TensorProto.STRING_DATA_FIELD_NUMBER},
}
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`",
    b"<!doctype html": "an HTML page; download the raw file instead",
    b"<html": "an HTML page; download the raw file instead",
    b"<?xml": "an XML document",
    b"pk\x03\x04": "a ZIP archive or a PyTorch checkpoint",
    b"\x1f\x8b": "compressed with gzip",
    b"\x89hdf": "an HDF5 file",
    b"gguf": "a GGUF file",
    b'{"': "JSON",
}


class Source:
    """A model as it was read."""

    def __init__(self, proto: ModelProto, blocks: Sequence[np.ndarray] = (), data_files: Sequence[str] = ()) -> None:
        self.proto = proto
        self.blocks = list(blocks)  # of bytes
        self.data_files = list(data_files)  # the external locations that blocks came from

    def array(self, tensor: TensorProto) -> np.ndarray:
        """A tensor's value, with narrow types at one element a byte. It may be a read-only, unaligned view."""
        try:
            shape = tensor.dims[:]
            return self._elements(tensor, shape).reshape(shape)
        except ValueError as error:
            raise ModelError(f"tensor {tensor.name!r} is damaged: {error}") from None

    def _elements(self, tensor: TensorProto, shape: list[int]) -> np.ndarray:
        element = tensor.data_type
        if not 0 < element < len(ELEMENT_NAMES):
            raise ModelError(f"tensor {tensor.name!r} has the unknown element type {element}")
        if len(shape) > MAX_RANK:
            raise ModelError(f"tensor {tensor.name!r} has {len(shape)} axes; the limit is {MAX_RANK}")
        if tensor.HasField("segment"):
            raise ModelError(f"tensor {tensor.name!r} is stored in segments, which is not supported")
        if shape and min(shape) < 0:
            raise ValueError(f"its shape is {shape}")
        if element == TensorProto.STRING:
            return np.array([text.decode() for text in tensor.string_data], object)
        dtype, count = dtype_of(element), math.prod(shape)
        bits = bit_width(element)
        if tensor.data_location == TensorProto.EXTERNAL:
            data = self.block(tensor)
        elif tensor.HasField("raw_data"):
            data = np.frombuffer(tensor.raw_data, np.uint8)
        else:
            data = _listed_numbers(tensor)
            data = (data.astype(f"u{dtype.itemsize}") if data.dtype.kind in "iu" else data).view(np.uint8)
            if bits == 6:  # the one narrow type that is not packed in this field
                data, bits = data & 63, 8
        if len(data) != (needed := (count * bits + 7) // 8):
            raise ValueError(f"{dtype}{shape} takes {needed} bytes, and it has {len(data)}")
        if element == TensorProto.BOOL and data.max(initial=0) > 1:
            return data.astype(bool)
        return (_unpack(data, bits)[:count] if bits < 8 else data).view(dtype)

    def block(self, tensor: TensorProto) -> np.ndarray:
        """The bytes of a tensor whose data is external."""
        location = _external_entries(tensor).get("location", "")
        if location[:1] != "#" or not location[1:].isdecimal() or int(location[1:]) >= len(self.blocks):
            raise ModelError(f"tensor {tensor.name!r} is damaged: its data is external, and has no location")
        return self.blocks[int(location[1:])]


def _raw_size(tensor: TensorProto) -> int:
    """How many bytes its type and shape call for. `Source.array` reports those that make no sense."""
    if not 0 < tensor.data_type < len(ELEMENT_NAMES) or len(tensor.dims) > MAX_RANK or min(tensor.dims, default=0) < 0:
        return 0
    return (math.prod(tensor.dims) * bit_width(tensor.data_type) + 7) // 8


def _listed_numbers(tensor: TensorProto) -> np.ndarray:
    """The field that holds a tensor of this type if it has no raw data."""
    match tensor.data_type:
        case TensorProto.FLOAT | TensorProto.COMPLEX64:
            return np.array(tensor.float_data, np.float32)
        case TensorProto.DOUBLE | TensorProto.COMPLEX128:
            return np.array(tensor.double_data, np.float64)
        case TensorProto.INT64:
            return np.array(tensor.int64_data, np.int64)
        case TensorProto.UINT32 | TensorProto.UINT64:
            return np.array(tensor.uint64_data, np.uint64)
    return np.array(tensor.int32_data, np.int32)


def _unpack(data: np.ndarray, bits: int) -> np.ndarray:
    """One byte per element, from a stream that fills each byte from its lowest bit."""
    if bits == 6:
        stream = np.unpackbits(data, count=len(data) * 8 // 6 * 6, bitorder="little")
        return np.packbits(stream.reshape(-1, 6), axis=1, bitorder="little").ravel()
    elements = np.empty((len(data), 8 // bits), np.uint8)
    for position in range(8 // bits):
        np.right_shift(data, position * bits, out=elements[:, position])
    elements &= (1 << bits) - 1
    return elements.ravel()


def _external_entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    if position < len(data) and data[position] < 128:
        return data[position], position + 1
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, position + count + 1
    raise DecodeError("it is truncated or damaged: a number has no end")


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview | None]]:
    """Each field's number, all of its bytes, and its contents if it has a length."""
    end = 0
    while end < len(data):
        start = end
        tag, position = _varint(data, start)
        kind = tag & 7
        if tag < 8 or kind not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise DecodeError("it is damaged, or in another format: a field is of no known kind")
        if kind in (_FIXED64, _FIXED32):
            end = position + (8 if kind == _FIXED64 else 4)
        else:
            value, position = _varint(data, position)
            end = position + (value if kind == _DELIMITED else 0)
        if end > len(data):
            raise DecodeError(f"it is truncated or damaged: a field lacks its last {end - len(data):,} bytes")
        yield tag >> 3, data[start:end], data[position:end] if kind == _DELIMITED else None


@functools.cache
def _inner_messages(kind: Descriptor) -> dict[int, Descriptor]:
    return {field.number: field.message_type for field in kind.fields if field.message_type}


def _delimited(number: int, contents: bytes) -> bytes:
    prefix = bytearray()
    for value in (number << 3 | _DELIMITED, len(contents)):
        while value >= 128:
            prefix.append(value & 127 | 128)
            value >>= 7
        prefix.append(value)
    return bytes(prefix) + contents


def _parse(kind: type[Message], data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise DecodeError(f"it is damaged, or nested too deeply: {error}") from None


def _repair_text(message: Message) -> None:
    """Escapes what is not UTF-8 in names and other text, for which protobuf would give bytes."""
    for descriptor, value in message.ListFields():
        if descriptor.type == descriptor.TYPE_MESSAGE:
            for inner in [value] if isinstance(value, Message) else value:
                _repair_text(inner)
        elif descriptor.type == descriptor.TYPE_STRING and not isinstance(value, str):
            if isinstance(value, bytes):
                setattr(message, descriptor.name, value.decode(errors="backslashreplace"))
            elif bytes in map(type, value):
                value[:] = [item if isinstance(item, str) else item.decode(errors="backslashreplace") for item in value]


def _refuse_other_formats(data: np.ndarray, name: str) -> None:
    start = data[:256].tobytes().removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for signature, description in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise UnreadableModel(f"{name} is {description}")


def _is_within(path: str, folder: str) -> bool:
    folder = os.path.abspath(folder)
    return os.path.commonpath([os.path.abspath(path), folder]) == folder


class _Reader:
    """Rewrites serialized messages so that their tensors refer to blocks."""

    def __init__(self, path: str | None, snapshots: Snapshots) -> None:
        self.path, self.snapshots = path, snapshots
        self.blocks: list[np.ndarray] = []
        self.files: dict[str, np.ndarray] = {}

    def lift(self, data: memoryview, kind: Descriptor, depth: int = 0) -> bytes:
        if depth > MAX_DEPTH:
            raise DecodeError(f"it is nested too deeply: the limit is {MAX_DEPTH} messages")
        pieces: list[bytes | memoryview] = []
        payloads = []
        lists, inner, is_tensor = _LISTS.get(kind, ()), _inner_messages(kind), kind is TensorProto.DESCRIPTOR
        for number, whole, contents in _fields(data):
            if number in lists:
                return bytes(data)
            if contents is None:
                pieces.append(whole)
            elif is_tensor and number in _PLAIN_FIELDS:
                payloads.append((number, contents))
            elif number in inner and (len(contents) >= SMALLEST_BLOCK or b"location" in bytes(contents)):
                pieces.append(_delimited(number, self.lift(contents, inner[number], depth + 1)))
            else:
                pieces.append(whole)
        if not is_tensor:
            return b"".join(pieces)
        tensor = _parse(TensorProto, b"".join(pieces))
        if tensor.data_location == TensorProto.EXTERNAL:
            self.blocks.append(self.external_block(tensor))
        elif len(payloads) == 1 and tensor.data_type in _PLAIN_FIELDS[payloads[0][0]]:
            self.blocks.append(np.frombuffer(payloads[0][1], np.uint8))
        else:
            return bytes(data)
        tensor.data_location = TensorProto.EXTERNAL
        del tensor.external_data[:]
        tensor.external_data.add(key="location", value=f"#{len(self.blocks) - 1}")
        return bytes(tensor.SerializeToString())

    def external_block(self, tensor: TensorProto) -> np.ndarray:
        entries = _external_entries(tensor)
        location = entries.get("location", "")
        try:
            if location not in self.files:
                self.files[location] = self.snapshots.read(self.locate(location))
            data = self.files[location]
            start = int(entries.get("offset", 0))
            end = start + (int(entries.get("length", 0)) or _raw_size(tensor))
            if not 0 <= start <= end <= len(data):
                _refuse_other_formats(data, "the file")
                raise ModelError(f"it takes bytes {start:,} to {end:,} of {len(data):,}; is the file truncated?")
        except (ModelError, ValueError) as error:
            raise ModelError(f"tensor {tensor.name!r} has its data in the file {location!r}: {error}") from None
        return data[start:end]

    def locate(self, location: str) -> str:
        if self.path is None:
            raise ModelError("load the model by its path, so that the file can be found")
        folder = os.path.dirname(self.path)
        if not location or os.path.isabs(location) or not _is_within(os.path.join(folder, location), folder):
            raise ModelError("a location must be a relative path that stays in the model's folder")
        path = os.path.realpath(os.path.join(folder, location))
        # Hugging Face's cache links a model and its data into one store, whose files may be in numbered subfolders.
        store = os.path.dirname(os.path.realpath(self.path))
        if os.path.islink(self.path) and os.path.basename(os.path.dirname(store)) == "blobs":
            store = os.path.dirname(store)
        if not any(_is_within(path, root) for root in (os.path.realpath(folder), store)):
            raise ModelError("it is a link that leads out of the model's folder")
        return path


def _serialize_without(message: Message, skipped: str) -> memoryview:
    fields = {descriptor.name: value for descriptor, value in message.ListFields() if descriptor.name != skipped}
    try:
        return memoryview(type(message)(**fields).SerializeToString())
    except (DecodeError, EncodeError) as error:
        raise EncodeError(f"it is nested too deeply, or over 2 GB besides its initializers: {error}") from None


def _lift_proto(reader: _Reader, proto: ModelProto) -> bytes:
    """Serializes the initializers one by one, because together they may be more than protobuf can."""
    if len(UnknownFieldSet(proto)) or len(UnknownFieldSet(proto.graph)):  # which copying field by field would lose
        return reader.lift(memoryview(proto.SerializeToString()), ModelProto.DESCRIPTOR)
    graph = [reader.lift(_serialize_without(proto.graph, "initializer"), _GRAPH)]
    for tensor in proto.graph.initializer:
        data = tensor.SerializeToString()
        if len(data) >= SMALLEST_BLOCK or tensor.data_location == TensorProto.EXTERNAL:
            data = reader.lift(memoryview(data), TensorProto.DESCRIPTOR)
        graph.append(_delimited(proto.graph.INITIALIZER_FIELD_NUMBER, data))
    rest = reader.lift(_serialize_without(proto, "graph"), ModelProto.DESCRIPTOR)
    return rest + _delimited(proto.GRAPH_FIELD_NUMBER, b"".join(graph)) if proto.HasField("graph") else rest


def read_model(source: Any, snapshots: Snapshots | None = None) -> Source:
    """Reads a path, bytes or a ModelProto, which is left as it was. A `Source` is returned as it is."""
    if isinstance(source, Source):
        return source
    path = os.fsdecode(source) if isinstance(source, str | os.PathLike) else None
    name, reader = "the model" if path is None else repr(path), _Reader(path, snapshots or Snapshots())
    try:
        if is_model(source):
            skeleton = _lift_proto(reader, source)
        elif path is not None or isinstance(source, bytes | bytearray | memoryview):
            data = np.frombuffer(bytes(source), np.uint8) if path is None else reader.snapshots.read(path)
            _refuse_other_formats(data, name)
            skeleton = reader.lift(data.data, ModelProto.DESCRIPTOR)
        else:
            raise ModelError(f"expected a path, bytes or an onnx.ModelProto, found {type(source).__name__}")
        needs_repair = not has_valid_text(skeleton)  # first, so that the two parsed models never coexist
        proto = _parse(ModelProto, skeleton)
    except (DecodeError, EncodeError, UnicodeDecodeError) as error:  # the last from protobuf in pure Python
        raise UnreadableModel(f"{name} cannot be read as ONNX: {error}") from None
    if not proto.HasField("graph"):
        raise UnreadableModel(f"{name} cannot be read as ONNX: it {'has no graph' if skeleton else 'is empty'}")
    if needs_repair:
        _repair_text(proto)
    return Source(proto, reader.blocks, list(reader.files))
