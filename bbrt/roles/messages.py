"""A message's bytes, which docs/roles.md describes. Decoding trusts nothing, and copies nothing."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any
from zlib import crc32

import numpy as np

from bbrt.errors import InputError, RunError
from bbrt.program import MAX_AXIS, describe_tensor, dtype_of
from bbrt.roles.plan import Channel

MAGIC = b"BBRM"
VERSION = 1
DIGEST_BYTES = 14
MAX_CHANNELS = 1 << 16
ALIGNMENT = 8

# Magic, version, the checksum of the rest, program, channel, the sender's life and round, and the round it answers.
HEADER = struct.Struct(f"<4sII{DIGEST_BYTES}sHIQQ")
_LEAD = struct.Struct("<4sII")


class Codec:
    """Writes and reads the messages of one channel."""

    def __init__(self, program: bytes, number: int, channel: Channel) -> None:
        self.program, self.number, self.channel = program, number, channel
        self._dtypes = [dtype_of(element) for element, _ in channel.types]
        self._shapes = [shape for _, shape in channel.types]
        self._open = [
            (at, axis) for at, shape in enumerate(self._shapes) for axis, size in enumerate(shape) if size is None
        ]
        self._flags = [at for at, dtype in enumerate(self._dtypes) if dtype.kind == "b"]
        self._sizes = struct.Struct(f"<{len(self._open)}Q")
        self._rest = struct.Struct(f"<{DIGEST_BYTES}sHIQQ{len(self._open)}Q")
        self._last: tuple[Any, ...] = (None,)

    def _layout(self, sizes: tuple[int, ...]) -> tuple[Any, ...]:
        """The open sizes, each tensor's shape, type, offset and padding, and the length. The last one is kept."""
        if (last := self._last)[0] == sizes:
            return last
        remaining, end, tensors = iter(sizes), HEADER.size + self._sizes.size, []
        for dtype, declared in zip(self._dtypes, self._shapes):
            shape = tuple(next(remaining) if size is None else size for size in declared)
            length = math.prod(shape) * dtype.itemsize
            tensors.append((shape, dtype, end, bytes(-length % ALIGNMENT)))
            end += length + -length % ALIGNMENT
        self._last = layout = sizes, tensors, end
        return layout

    def encode(self, arrays: Sequence[np.ndarray], life: int, round: int, answers: int, limit: int) -> bytes:
        sizes = tuple([arrays[at].shape[axis] for at, axis in self._open]) if self._open else ()
        _, tensors, length = self._layout(sizes)
        if length > limit:
            raise RunError(f"{self.channel.name!r} takes {length:,} bytes, over max_message_bytes of {limit:,}")
        rest = self._rest.pack(self.program, self.number, life, round, answers, *sizes)
        checksum = crc32(rest)
        pieces: list[Any] = [None, rest]
        for array, (shape, _, _, padding) in zip(arrays, tensors):
            if array.shape != shape:
                raise RunError(f"{self.channel.name!r} holds a tensor of shape {shape}, and is given {array.shape}")
            checksum = crc32(padding, crc32(array, checksum))  # type: ignore[arg-type]
            pieces += array, padding
        pieces[0] = _LEAD.pack(MAGIC, VERSION, checksum)
        return b"".join(pieces)

    def tensors(self, data: memoryview) -> list[np.ndarray]:
        name = self.channel.name
        if len(data) < HEADER.size + self._sizes.size:
            raise InputError(f"it ends within the sizes of {name!r}")
        sizes, tensors, length = self._layout(self._sizes.unpack_from(data, HEADER.size))
        if len(data) != length or (sizes and max(sizes) > MAX_AXIS):
            types = ", ".join(describe_tensor(*each) for each in self.channel.types)
            raise InputError(f"its {len(data):,} bytes and sizes {list(sizes)} do not fit {name!r}, which is {types}")
        try:
            arrays = [np.ndarray(shape, dtype, data, offset) for shape, dtype, offset, _ in tensors]
        except ValueError:  # an empty tensor whose other axes multiply to too much
            raise InputError(f"the sizes {list(sizes)} in {name!r} are too large") from None
        for at in self._flags:
            if arrays[at].view(np.uint8).max(initial=0) > 1:
                raise InputError(f"a bool in {name!r} is neither 0 nor 1")
        return arrays


def decode(
    data: memoryview, program: bytes, codecs: Mapping[int, Codec]
) -> tuple[Codec, int, int, int, list[np.ndarray]]:
    """Its codec, its sender's life, its round, the round that it answers, and views of its tensors."""
    if len(data) < HEADER.size:
        raise InputError(f"it has {len(data)} bytes, fewer than a header")
    magic, version, checksum, digest, number, life, round, answers = HEADER.unpack_from(data)
    if magic != MAGIC:
        raise InputError("it is not a bbrt message")
    if version != VERSION:
        raise InputError(f"it is in format {version}, and this bbrt reads format {VERSION}")
    if crc32(data[_LEAD.size :]) != checksum:
        raise InputError("it is damaged or truncated: its checksum is wrong")
    if digest != program:
        raise InputError(f"it is for the program {digest.hex()}, and this node runs {program.hex()}")
    if (codec := codecs.get(number)) is None:
        raise InputError(f"this role receives no message number {number}")
    return codec, life, round, answers, codec.tensors(data)
