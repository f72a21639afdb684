"""The container of a part and of a node's saved state: a header, plain data, and aligned blocks."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bbrt.errors import ModelError
from bbrt.runtime import file
from bbrt.runtime.encoding import decode, encode

HEADER = struct.Struct("<8sIIQQ")  # magic, version, checksum of the rest, and the lengths of the data and of the whole
_CHECKED_FROM = 16


class Envelope(NamedTuple):
    what: str
    magic: bytes
    version: int

    def pack(self, contents: Any, blocks: Sequence[np.ndarray] = ()) -> np.ndarray:
        data = encode((contents, [len(block) for block in blocks]))
        pieces: list[file.Buffer] = [data]
        end = HEADER.size + len(data)
        for block in blocks:
            padding = -end % file.ALIGNMENT
            pieces += [bytes(padding), block]
            end += padding + len(block)
        checksum = file.checksum([struct.pack("<QQ", len(data), end), *pieces])
        return file.join([HEADER.pack(self.magic, self.version, checksum, len(data), end), *pieces])

    def unpack(self, data: np.ndarray, name: str) -> tuple[Any, list[np.ndarray]]:
        if data[: len(self.magic)].tobytes() != self.magic:
            raise ModelError(f"{name} is not {self.what}")
        if len(data) < HEADER.size:
            raise ModelError(f"{name} is truncated: it ends within its header")
        _, version, checksum, length, size = HEADER.unpack_from(data.data)
        if version != self.version:
            raise ModelError(f"{name} is in format {version}, and this bbrt reads format {self.version}")
        if len(data) != size:
            raise ModelError(f"{name} is truncated or damaged: it has {len(data):,} bytes, and should have {size:,}")
        if file.checksum([data[_CHECKED_FROM:]]) != checksum:
            raise ModelError(f"{name} is damaged: its checksum is wrong")
        end, blocks = HEADER.size + length, []
        try:
            contents, lengths = decode(data[HEADER.size : end])
            for length in lengths:
                end += -end % file.ALIGNMENT + length
                blocks.append(data[end - length : end])
        except (ValueError, TypeError) as error:
            raise ModelError(f"{name} is damaged: {error}") from None
        return contents, blocks


PART = Envelope("a part of a bbrt program", b"\x89BBPT\r\n\x1a", 1)
SAVED_STATE = Envelope("the saved state of a bbrt node", b"\x89BBST\r\n\x1a", 1)
