"""Shortens data, at the speed of memory, for a cryptographic hash to finish.

This is UMAC's first layer, NH (RFC 4418), run twice with the key shifted. Two different blocks give the same result
under one key in 2^64, however they were chosen, provided that the key is random and secret.
"""
cimport numpy as cnp
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy, memset

cnp.import_array()


cdef enum:
    BLOCK = 4096  # bytes, which become 16
    HALF = BLOCK // 8  # in words; each word is paired with the one half a block on

KEY_BYTES = BLOCK + 4


cdef void add_block(const char* block, const uint32_t* key, char* target) noexcept nogil:
    cdef uint64_t first = 0, second = 0
    cdef uint32_t a = 0, b = 0
    cdef Py_ssize_t index
    for index in range(HALF):
        memcpy(&a, block + 4 * index, 4)
        memcpy(&b, block + 4 * (index + HALF), 4)
        first += <uint64_t><uint32_t>(a + key[index]) * <uint32_t>(b + key[index + HALF])
        second += <uint64_t><uint32_t>(a + key[index + 1]) * <uint32_t>(b + key[index + HALF + 1])
    memcpy(target, &first, 8)
    memcpy(target + 8, &second, 8)


def shorten(cnp.ndarray array not None, bytes key not None):
    """16 bytes for each 4,096 of a contiguous array. The last block is filled with zeros, so hash the length too."""
    if not cnp.PyArray_IS_C_CONTIGUOUS(array) or len(key) != KEY_BYTES:
        raise ValueError("the array is not contiguous, or the key has the wrong length")
    cdef size_t size = cnp.PyArray_NBYTES(array), index
    cdef bytearray result = bytearray(16 * ((size + BLOCK - 1) // BLOCK))
    cdef char* target = result
    cdef uint32_t[2 * HALF + 1] words
    cdef char[BLOCK] last
    memcpy(words, <char*>key, sizeof(words))
    with nogil:
        for index in range(size // BLOCK):
            add_block(array.data + index * BLOCK, words, target + 16 * index)
        if size % BLOCK:
            memset(last, 0, BLOCK)
            memcpy(last, array.data + size - size % BLOCK, size % BLOCK)
            add_block(last, words, target + 16 * (size // BLOCK))
    return result
