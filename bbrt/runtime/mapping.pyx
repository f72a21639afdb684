"""Read-only file mappings. Unlike those of the `mmap` module, they keep no file descriptor open."""
cimport numpy as cnp
from posix.mman cimport MADV_DONTNEED, MAP_FAILED, MAP_SHARED, PROT_READ, madvise, mmap, munmap

from bbrt.runtime.arrays cimport make_array

import os
import stat

import numpy as np

from bbrt.errors import ModelError

cnp.import_array()


cdef extern from "Python.h":
    object PyErr_SetFromErrno(object type)


cdef class Pages:
    cdef void* data
    cdef Py_ssize_t size

    def __cinit__(self, int descriptor, Py_ssize_t size):
        cdef void* data = mmap(NULL, size, PROT_READ, MAP_SHARED, descriptor, 0)
        if data == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.data, self.size = data, size

    def __dealloc__(self):
        if self.size:
            munmap(self.data, self.size)


def evict(array):
    """If `array` views a mapped file, takes that file's pages out of this process until they are next read."""
    while array is not None and not isinstance(array, Pages):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    if array is not None:
        madvise((<Pages>array).data, (<Pages>array).size, MADV_DONTNEED)


def map_open_file(int descriptor):
    """The bytes of a regular file as a read-only array, which stays mapped while any view of it lives."""
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is a directory" if stat.S_ISDIR(status.st_mode) else "it is not a regular file")
    if status.st_size == 0:
        return np.zeros(0, np.uint8)
    cdef Pages pages = Pages(descriptor, status.st_size)
    cdef cnp.ndarray array = make_array(np.dtype(np.uint8), 1, &pages.size, NULL, pages.data, 0)
    cnp.set_array_base(array, pages)
    return array


def map_file(str path):
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a pipe would wait for its writer
        try:
            return map_open_file(descriptor)
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path!r}: {getattr(error, 'strerror', None) or error}") from error
