"""The cache of compiled models: one .bbrt for each content, set of options and build.

An entry is named after the very bytes that were compiled. Small notes remember each file's digest by its path and
identity, and which data files a model names. They only help to find an entry, so a wrong note never makes a wrong one.
"""

import os
from _blake2 import blake2b  # hashlib's own, without the wait for OpenSSL
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

import bbrt.kernels
from bbrt._manifest import FINGERPRINT
from bbrt.errors import ModelError
from bbrt.kernels.base.digest import KEY_BYTES, shorten
from bbrt.loading.store import Store
from bbrt.program import Program
from bbrt.runtime.encoding import encode
from bbrt.runtime.file import File, SavedGraph, checksum, serialize, streamed
from bbrt.runtime.mapping import Snapshots, identity, passing_through

SETTLED_NANOSECONDS = 2 * 10**9  # a file younger than the coarsest clock's tick could change again and keep its times


def _hash(value: Any) -> str:
    return blake2b(encode(value), digest_size=32).hexdigest()


def _python_files(folder: str) -> Iterator[tuple[str, int, int]]:
    for entry in os.scandir(folder):
        if entry.name.endswith(".py"):
            yield entry.name, entry.stat().st_size, int(entry.stat().st_mtime)  # container images keep whole seconds
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _python_files(entry.path)


@cache
def _build() -> str:
    """Changes with the kernels, the compiler's source and the instruction set that folds constants."""
    sources = sorted(_python_files(os.path.dirname(bbrt.__file__)))
    return _hash([FINGERPRINT, sources, bbrt.kernels.BUILDS[0]])


def _seal(text: bytes) -> bytes:
    return checksum([b"note", text]).to_bytes(4, "little") + text


def _unseal(note: np.ndarray) -> bytes:
    if note.tobytes() != _seal(text := note[4:].tobytes()):
        raise ModelError("the note is damaged")
    return text


class Entry:
    """The place in the cache for a model with these options. Where the cache fails, it is skipped.

    `source` is a .bbrt, or the path of an ONNX model, which the compiler must read through `snapshots`.
    """

    def __init__(self, store: Store, source: str | File, options: dict[str, Any], snapshots: Snapshots) -> None:
        self._store, self._source, self._options, self._snapshots = store, source, options, snapshots
        self._digests: dict[str, str] = {}  # of snapshots
        # Where the key cannot be kept, no later process could find the entry anyway.
        self._key = self._read_note("key") or self._add_note("key", os.urandom(KEY_BYTES))

    def find(self) -> File | None:
        with suppress(OSError, ModelError):
            if isinstance(self._source, File):
                return self._open([self._digest_of(self._source.data)])
            digest = self._noted_digest(self._source)
            data_files = os.fsdecode(self._read_note(digest)).split("\0")[:-1]
            return self._open([digest, *(self._noted_digest(self._beside(name)) for name in data_files)])
        return None

    def store(self, program: Program, graph: SavedGraph, data_files: list[str]) -> File | None:
        """The stored model, mapped, unless it is too large."""
        with suppress(OSError, ModelError):
            if isinstance(self._source, File):
                digests = [self._digest_of(self._source.data)]
            else:
                digests = [self._digest(path) for path in [self._source, *map(self._beside, data_files)]]
            if data_files:
                self._add_note(digests[0], os.fsencode("".join(f"{name}\0" for name in data_files)))
            pieces = serialize(program, graph)
            self._store.add(self._name(digests), streamed(pieces), sum(map(len, pieces)))
            return self._open(digests, keep_mapped=False)  # `program` still holds the same weights
        return None

    def _beside(self, name: str) -> str:
        return os.path.join(os.path.dirname(str(self._source)), name)

    def _name(self, digests: list[str]) -> str:
        return f"{_hash([digests, self._options, _build()])}.bbrt"

    def _open(self, digests: list[str], keep_mapped: bool = True) -> File | None:
        return self._store.open(self._name(digests), lambda data: File(data, "the cached model", keep_mapped))

    def _digest_of(self, data: np.ndarray) -> str:
        if len(self._key) != KEY_BYTES:
            raise OSError("the cache cannot be written")
        digest = blake2b(len(data).to_bytes(8, "little"), digest_size=32)
        for piece in passing_through(data):
            digest.update(shorten(piece, self._key))
        return digest.hexdigest()

    def _digest(self, path: str) -> str:
        """Of the file's snapshot. It corrects the note, which damage to the file could have left behind."""
        if path not in self._digests:
            self._digests[path] = self._digest_of(self._snapshots.read(path))
            status, started = self._snapshots.when_read(path)
            if started - status.st_ctime_ns > SETTLED_NANOSECONDS:
                self._store.remove(f"{self._note_name(path, status)}.note")
                self._add_note(self._note_name(path, status), self._digests[path].encode())
        return self._digests[path]

    def _noted_digest(self, path: str) -> str:
        return self._read_note(self._note_name(path, os.stat(path))).decode() or self._digest(path)

    def _note_name(self, path: str, status: os.stat_result) -> str:
        return _hash([os.path.realpath(path), identity(status)])  # another mount may reuse a device and an inode

    def _read_note(self, name: str) -> bytes:
        return self._store.open(f"{name}.note", _unseal) or b""

    def _add_note(self, name: str, text: bytes) -> bytes:
        """What the note now says, which another process may have written first."""
        self._store.add(f"{name}.note", [_seal(text)], 0)
        return self._read_note(name)
