"""The cache of compiled models: one .bbrt for each content, set of options and build.

Hashing a large file takes longer than loading it, so small notes remember each file's digest by its identity, and which
data files a model names. Every file appears by rename, so any number of processes may share the cache without locks.
"""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import bbrt.kernels
from bbrt._manifest import FINGERPRINT
from bbrt.errors import ModelError
from bbrt.program import Program
from bbrt.runtime import file
from bbrt.runtime.encoding import encode
from bbrt.runtime.mapping import map_file
from bbrt.runtime.options import number_from_environment

DEFAULT_MEGABYTES = 4096
SETTLED_NANOSECONDS = 2 * 10**9  # a file younger than the coarsest clock's tick could change again and keep its times
_SMALLEST_FILE = 4096  # what a note takes on disk


def _hash(value: Any) -> str:
    return hashlib.sha256(encode(value)).hexdigest()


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


def _identity(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _private_folder() -> str | None:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("BBRT_CACHE_DIR", os.path.join(home, "bbrt") if os.path.isabs(home) else "")
    if not root:
        return None
    # A folder of our own, so that its mode is ours to choose and eviction meets nobody else's files.
    folder = os.path.join(os.path.expanduser(root), f"models-{os.geteuid()}")
    os.makedirs(folder, 0o700, exist_ok=True)
    status = os.lstat(folder)
    return folder if status.st_uid == os.geteuid() and not status.st_mode & 0o077 else None


class Entry:
    """The place in the cache for the model at `path` with these options. Where the cache fails, it is skipped."""

    def __init__(self, path: str, options: dict[str, Any]) -> None:
        self._path, self._options = path, options
        self._identities: dict[str, tuple[int, ...]] = {}  # of every file hashed, as it was then
        self._digests: dict[str, str] = {}
        self._data_files: list[str] = []
        self._folder = ""
        megabytes = number_from_environment("BBRT_CACHE_MB", 0)
        self._limit = (DEFAULT_MEGABYTES if megabytes is None else megabytes) << 20
        with suppress(OSError):
            self._folder = _private_folder() or ""

    def find(self) -> file.File | None:
        with suppress(OSError, ModelError):
            if self._folder:
                self._data_files = self._read_note(self._digest(self._path)).split("\0")[:-1]
                return self._open()
        return None

    def depend_on(self, data_files: list[str]) -> None:
        """Hashes the model's data files, before they are compiled."""
        self._data_files = data_files
        try:
            if self._folder:
                self._name()
        except OSError:
            self._folder = ""

    def store(self, program: Program, graph: file.SavedGraph) -> file.File | None:
        """The stored model, mapped, unless it is too large or its files changed during the compile."""
        with suppress(OSError, ModelError):
            if not self._folder or any(_identity(path) != known for path, known in self._identities.items()):
                return None
            pieces = file.serialize(program, graph)
            if (size := sum(map(len, pieces))) <= self._limit:
                self._evict(self._limit - size)
                if self._data_files:
                    self._write_note(self._digest(self._path), "".join(f"{name}\0" for name in self._data_files))
                file.write(self._name(), pieces, 0o600)
                return self._open()
        return None

    def _name(self) -> str:
        paths = [self._path, *(os.path.join(os.path.dirname(self._path), name) for name in self._data_files)]
        key = _hash([[self._digest(path) for path in paths], self._options, _build()])
        return os.path.join(self._folder, f"{key}.bbrt")

    def _open(self) -> file.File:
        path = self._name()
        opened = file.File(map_file(path), repr(path))
        with suppress(OSError):
            os.utime(path)  # eviction goes by this
        return opened

    def _digest(self, path: str) -> str:
        if path not in self._digests:
            identity = self._identities[path] = _identity(path)
            digest = self._read_note(note := _hash(identity))
            if not digest:
                if not os.path.isfile(path):
                    raise OSError("not a regular file")
                is_settled = time.time_ns() - identity[-1] > SETTLED_NANOSECONDS
                with open(path, "rb") as contents:
                    digest = hashlib.file_digest(contents, "sha256").hexdigest()
                if is_settled and _identity(path) == identity:
                    self._write_note(note, digest)
            self._digests[path] = digest
        return self._digests[path]

    def _read_note(self, name: str) -> str:
        path, text = os.path.join(self._folder, f"{name}.note"), ""
        with suppress(OSError), open(path, "rb") as note:
            text = os.fsdecode(note.read())
            os.utime(path)
        return text

    def _write_note(self, name: str, text: str) -> None:
        with suppress(OSError):
            file.write(os.path.join(self._folder, f"{name}.note"), [os.fsencode(text)], 0o600)

    def _evict(self, room: int) -> None:
        """Removes the least recently used files until the rest fit. A process that has one mapped keeps it."""
        files: list[tuple[int, int, str]] = []
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime_ns, max(entry.stat().st_size, _SMALLEST_FILE), entry.path))
        for _, size, path in sorted(files, reverse=True):
            room -= size
            if room < 0:
                with suppress(FileNotFoundError):
                    os.unlink(path)
