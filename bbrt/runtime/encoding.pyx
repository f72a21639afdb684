"""Plain data to bytes and back: a tag, then the value. docs/format.md lists the tags. Decoding trusts nothing."""
cimport cython
cimport numpy as cnp
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

import numpy as np

from bbrt.errors import ModelError
from bbrt.program import ELEMENT_NAMES, STRING, dtype_of

cnp.import_array()


cdef enum:
    MAX_DEPTH = 64


cdef bytes word(object number):
    return number.to_bytes(8, "little", signed=number < 0)


cdef int write(list pieces, object value) except -1:
    cdef double real
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        pieces.append(b"N" if value is None else b"T" if value else b"F")
    elif isinstance(value, int):
        pieces += [b"i" if value < 2**63 else b"u", word(value)]
    elif isinstance(value, float):
        real = value
        pieces += [b"f", (<char*>&real)[:8]]
    elif isinstance(value, (str, bytes)):
        data = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value
        pieces += [b"s" if isinstance(value, str) else b"b", word(len(data)), data]
    elif isinstance(value, (list, tuple)):
        pieces += [b"l" if isinstance(value, list) else b"t", word(len(value))]
        for item in value:
            write(pieces, item)
    elif isinstance(value, dict):
        pieces += [b"d", word(len(value))]
        for key, item in value.items():
            write(pieces, key)
            write(pieces, item)
    elif isinstance(value, np.ndarray):
        is_text = value.dtype.kind in "OU"
        pieces += [b"a", word(STRING if is_text else ELEMENT_NAMES.index(value.dtype.name))]
        write(pieces, value.shape)
        write(pieces, value.ravel().tolist() if is_text else value.tobytes())
    else:
        raise ModelError(f"a file can hold only plain data, and this model holds a {type(value).__name__}")
    return 0


def encode(value):
    cdef list pieces = []
    write(pieces, value)
    return b"".join(pieces)


@cython.final
cdef class Decoder:
    cdef const char* position
    cdef uint64_t left

    cdef const char* take(self, uint64_t size) except NULL:
        if size > self.left:
            raise ValueError("a value is cut short")
        self.position += size
        self.left -= size
        return self.position - size

    cdef uint64_t word(self) except? 0:
        cdef uint64_t value = 0
        memcpy(&value, self.take(8), 8)
        return value

    cdef object array(self, int depth):
        element, shape, data = self.word(), self.value(depth), self.value(depth)
        if element >= <uint64_t>len(ELEMENT_NAMES):
            raise ValueError("an array is of no known type")
        array = np.fromiter(data, object) if element == STRING else np.frombuffer(data, dtype_of(element)).copy()
        return array.reshape(shape)

    cdef object value(self, int depth):
        cdef char tag = self.take(1)[0]
        cdef uint64_t number
        cdef double real = 0
        if depth > MAX_DEPTH:
            raise ValueError("values are nested too deeply")
        if tag in b"NTF":
            return None if tag == b"N" else tag == b"T"
        if tag == b"a":
            return self.array(depth + 1)
        number = self.word()
        if tag == b"i":
            return <int64_t>number
        if tag == b"u":
            return number
        if tag == b"f":
            memcpy(&real, &number, 8)
            return real
        if tag == b"s":
            return PyUnicode_DecodeUTF8(self.take(number), number, "surrogatepass")
        if tag == b"b":
            return self.take(number)[:number]
        if tag == b"d":
            keys_and_values = [(self.value(depth + 1), self.value(depth + 1)) for _ in range(number)]
            return dict(keys_and_values)
        if tag in b"lt":
            items = [self.value(depth + 1) for _ in range(number)]
            return items if tag == b"l" else tuple(items)
        raise ValueError("a value is of no known kind")


def decode(cnp.ndarray data):
    """The value that a contiguous array of bytes holds. Raises ValueError or TypeError if there is none."""
    cdef Decoder decoder = Decoder()
    decoder.position, decoder.left = data.data, cnp.PyArray_NBYTES(data)
    return decoder.value(0)
