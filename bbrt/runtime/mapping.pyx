"""A file's bytes as a read-only array that stays the same, whatever happens to the file.

A large file is mapped, so that processes share it and it can leave memory. That is safe only under a lease, or where
nobody else writes. Any other file is copied.
"""
cimport numpy as cnp
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport uintptr_t
from posix.mman cimport MAP_FAILED, MAP_PRIVATE, PROT_READ, mmap, munmap
from posix.unistd cimport _SC_PAGESIZE, sysconf

from bbrt.runtime.arrays cimport make_array
from bbrt.runtime.leases cimport BUSY, LEASED, drop_pages, end_lease, lease

import os
import stat
import time

import numpy as np

from bbrt.errors import ModelError

cnp.import_array()

ALIGNMENT = 64
MAPPED_BYTES = 1 << 18  # a smaller file is quicker to read, and not worth sharing
SPILLED_BYTES = 1 << 25  # from here up, a copy goes to a temporary file, whose pages can leave memory
PIECE_BYTES = 1 << 21  # a file written in pieces of a huge page's size can be cached, and mapped, as huge pages


cdef class Pages:
    def __cinit__(self, int descriptor, size_t size, str name):
        # Read-only private pages are shared all the same, and some file systems refuse MAP_SHARED.
        cdef void* data = mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0)
        if data == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.mapping.data, self.mapping.size, self.name = data, size, name

    def __dealloc__(self):
        if self.mapping.size:
            end_lease(&self.mapping)
            munmap(self.mapping.data, self.mapping.size)

    cdef int check(self) except -1:
        if self.mapping.is_lost:
            raise ModelError(f"{self.name!r} was overwritten while this process could not copy it; load it again")
        return 0


cdef Pages pages_of(object array):
    """The mapping that an array views, or None."""
    while array is not None and not isinstance(array, Pages):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array


cdef cnp.ndarray array_over(Pages pages):
    cdef Py_ssize_t size = pages.mapping.size
    cdef cnp.ndarray array = make_array(np.dtype(np.uint8), 1, &size, NULL, pages.mapping.data, 0)
    cnp.set_array_base(array, pages)
    return array


def check_intact(array):
    """Raises if `array` views a file that a writer reached first, which takes a stopped process or a lack of memory."""
    cdef Pages pages = pages_of(array)
    if pages is not None:
        pages.check()


def evict(array):
    """If `array` views a mapped file, takes that file's pages out of this process until they are next read."""
    cdef Pages pages = pages_of(array)
    if pages is not None:
        drop_pages(&pages.mapping, 0, pages.mapping.size)


def passing_through(cnp.ndarray data):
    """An array of bytes in pieces. Of a mapped file, only the piece in hand counts towards the process's memory."""
    cdef Pages pages = pages_of(data)
    cdef size_t begin
    for start in range(0, len(data), PIECE_BYTES):
        yield (piece := data[start : start + PIECE_BYTES])
        if pages is not None:
            begin = data.data - <char*>pages.mapping.data + start
            drop_pages(&pages.mapping, begin - begin % sysconf(_SC_PAGESIZE), begin + len(piece))


def aligned_bytes(size):
    cdef cnp.ndarray block = np.empty(size + ALIGNMENT, np.uint8)
    start = -<uintptr_t>block.data % <uintptr_t>ALIGNMENT
    return block[start : start + size]


def identity(status):
    """What changes when a file is written or replaced, as far as its clock can tell."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


cdef bint has_changed(before, after) except -1:
    """A new name or link changes the ctime, and does no harm."""
    return identity(before)[:4] != identity(after)[:4]


cdef class OpenFile:
    """A regular file, for use in a `with` block. Its failures, there too, become a ModelError that names it."""

    cdef readonly str path
    cdef readonly int descriptor
    cdef readonly object status

    def __init__(self, str path):
        self.path, self.descriptor = path, -1

    def __enter__(self):
        try:
            self.descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would wait for its writer
            self.status = os.fstat(self.descriptor)
            if not stat.S_ISREG(self.status.st_mode):
                raise OSError("it is a directory" if stat.S_ISDIR(self.status.st_mode) else "it is not a regular file")
        except (OSError, ValueError) as error:
            self.__exit__(OSError, error if isinstance(error, OSError) else OSError(error), None)
        return self

    def __exit__(self, kind, error, traceback):
        if self.descriptor >= 0:
            os.close(self.descriptor)
        if isinstance(error, OSError):
            raise ModelError(f"cannot read {self.path!r}: {error.strerror or error}") from error

    def start(self, size):
        return np.frombuffer(os.pread(self.descriptor, size, 0), np.uint8)

    def pieces(self):
        """The contents, a piece at a time."""
        done = 0
        while piece := os.pread(self.descriptor, min(PIECE_BYTES, self.status.st_size - done), done):
            done += len(piece)
            yield piece
        if done != self.status.st_size:
            raise OSError("it was truncated while it was being read")

    def mapped(self, bint is_private=False):
        """None unless mapping is safe. `is_private` says that only bbrt writes here, and never into a named file."""
        cdef Pages pages
        try:
            pages = Pages(self.descriptor, self.status.st_size, self.path)
        except OSError:
            return None  # some file systems map nothing
        outcome = lease(&pages.mapping, self.descriptor)
        return array_over(pages) if outcome == LEASED or is_private and outcome != BUSY else None

    def contents(self, bint is_private=False):
        """Mapped if it is large and that is safe, or else copied."""
        if self.status.st_size >= MAPPED_BYTES and (data := self.mapped(is_private)) is not None:
            return data
        data = spill(self.pieces()) if self.status.st_size >= SPILLED_BYTES else None
        if data is None:
            data = self.in_memory()
        if not is_private and has_changed(self.status, os.fstat(self.descriptor)):
            raise OSError("it changed while it was being read")
        return data

    cdef in_memory(self):
        try:
            data, done = aligned_bytes(self.status.st_size), 0
        except MemoryError:
            raise OSError("there is not enough memory to hold it") from None
        while done < len(data):
            if not (count := os.preadv(self.descriptor, [data[done : done + PIECE_BYTES]], done)):
                raise OSError("it was truncated while it was being read")
            done += count
        data.flags.writeable = False
        return data


def spill(pieces):
    """The pieces, joined in an unlinked temporary file and mapped. None if that fails."""
    import tempfile

    from bbrt._forks import no_fork

    try:
        with no_fork:  # the module has a lock
            file = tempfile.TemporaryFile()
        with file:
            file.writelines(pieces)
            file.flush()
            return array_over(Pages(file.fileno(), file.tell(), "a temporary file"))
    except OSError:
        return None


class Snapshots:
    """The files of one model, each read once, so that what is hashed is what is compiled."""

    def __init__(self):
        self._files = {}  # by real path: the contents, the status, and the time just before it was read

    def read(self, str path):
        if (real := real_path(path)) not in self._files:
            started = time.time_ns()
            with OpenFile(path) as file:
                self._files[real] = file.contents(), file.status, started
                for other, (_, status, _) in self._files.items():  # or an old graph could be given new weights
                    if other != real and has_changed(status, os.stat(other)):
                        raise OSError(f"{other!r} changed while the model was being read")
        return self._files[real][0]

    def when_read(self, str path):
        """The file's status, and the time."""
        return self._files[real_path(path)][1:]


cdef str real_path(str path):
    return path if "\0" in path else os.path.realpath(path)  # opening such a path gives the error
