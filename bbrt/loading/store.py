"""The cache's folder, and the private copies in it that loaded files are mapped from.

A file here gets its name only when it is whole, is never written again, and is verified by whoever opens it. So any
number of processes may share the folder without locks, and nothing needs flushing to disk.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from bbrt.errors import ModelError
from bbrt.runtime.file import Buffer, bytes_of
from bbrt.runtime.mapping import MAPPED_BYTES, OpenFile, identity
from bbrt.runtime.options import number_from_environment

DEFAULT_MEGABYTES = 4096
_SMALLEST_FILE = 4096  # what a note takes on disk

Opened = TypeVar("Opened")


class Store:
    def __init__(self, folder: str, limit: int) -> None:
        self._folder, self._limit = folder, limit

    def open(self, name: str, verify: Callable[[np.ndarray], Opened]) -> Opened | None:
        """What `verify` makes of a file. If it raises ModelError, the file is removed, to be made again."""
        path = os.path.join(self._folder, name)
        try:
            with OpenFile(path) as file:
                with suppress(OSError):
                    os.utime(path)  # eviction goes by this
                return verify(file.contents(is_private=True))
        except ModelError as error:
            if not isinstance(error.__cause__, FileNotFoundError):  # another process may be adding it just now
                self.remove(name)
            return None

    def add(self, name: str, pieces: Iterable[Buffer], size: int) -> None:
        """Makes room for `size` bytes and adds the file, if it can. The first writer wins, so that all map one file."""
        if size > self._limit:
            return
        path, temporary = os.path.join(self._folder, name), os.path.join(self._folder, f".{os.urandom(8).hex()}")
        try:
            if size:
                self._evict(self._limit - size)
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.writelines(bytes_of(piece).data for piece in pieces)
            with suppress(OSError):  # which is also what a file system without links gives
                os.link(temporary, path)
            if not os.path.exists(path):
                os.replace(temporary, path)
        except OSError:
            pass
        finally:
            with suppress(OSError):
                os.unlink(temporary)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(os.path.join(self._folder, name))

    def _evict(self, room: int) -> None:
        """Removes the least recently used files until the rest fit. A process that has one mapped keeps it."""
        files: list[tuple[int, int, str]] = []
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime_ns, max(entry.stat().st_size, _SMALLEST_FILE), entry.name))
        for _, size, name in sorted(files, reverse=True):
            room -= size
            if room < 0:
                self.remove(name)


def _store_in(folder: str) -> Store | None:
    """The folder is ours alone, so that its mode is ours to choose and eviction meets nobody else's files."""
    megabytes = number_from_environment("BBRT_CACHE_MB", 0)
    try:
        if not os.path.lexists(folder):
            os.makedirs(folder, 0o700, exist_ok=True)
        status = os.lstat(folder)
    except OSError:
        return None
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        return None
    return Store(folder, (DEFAULT_MEGABYTES if megabytes is None else megabytes) << 20)


def find_store() -> Store | None:
    """None if the cache is off, cannot be made, or is open to other users."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("BBRT_CACHE_DIR", os.path.join(home, "bbrt") if os.path.isabs(home) else "")
    return _store_in(os.path.join(os.path.expanduser(root), f"models-{os.geteuid()}")) if root else None


def _temporary_store() -> Store | None:
    """For a service that has no home to write in, unless it has turned the cache off."""
    if os.environ.get("BBRT_CACHE_DIR") == "":
        return None
    return _store_in(os.path.join(os.environ.get("TMPDIR") or "/tmp", f"bbrt-models-{os.geteuid()}"))


def _open_copy(store: Store | None, file: OpenFile, verify: Callable[[np.ndarray], Opened]) -> Opened | None:
    if store is None:
        return None
    checksums = file.start(16).tobytes().hex()  # they tell apart what an identity alone might confuse
    name = "-".join(f"{number:x}" for number in identity(file.status)) + f"-{checksums}.copy"
    if (opened := store.open(name, verify)) is not None:
        return opened
    store.add(name, file.pieces(), file.status.st_size)
    return store.open(name, verify)


def open_shared(file: OpenFile, verify: Callable[[np.ndarray], Opened]) -> Opened:
    """What `verify` makes of a file that has checksums in its first 16 bytes, such as a .bbrt.

    A large file is best used through a copy in the cache, which processes go on sharing when the file is overwritten.
    """
    if file.status.st_size >= MAPPED_BYTES:
        if (opened := _open_copy(find_store(), file, verify)) is not None:
            return opened
        if (data := file.mapped()) is not None:
            return verify(data)
        if (opened := _open_copy(_temporary_store(), file, verify)) is not None:
            return opened
    return verify(file.contents())
