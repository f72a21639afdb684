"""zlib's CRC-32 at the speed of memory, so that every load can afford to check every weight.

The CRC's polynomial divides y^300 + y^155 + y^117 + y^89 + 1, where y is x or any repeated square of it (Russell's
"Chorba" method). Let y be a shift by one vector. Then a vector may be removed from the message by adding it to those
145, 183, 211 and 300 places later, which takes only exclusive ors. Tables finish the 300 vectors that are left.
"""
cimport numpy as cnp
from libc.stdint cimport uint8_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from bbrt.kernels.base.simd cimport prefetch, vi

cnp.import_array()


cdef enum:
    RING = 300  # vectors
    NEAR = 89
    MIDDLE = 117
    FAR = 155
    AHEAD_BYTES = 2048  # the hardware's own prefetching stops at the end of each page

cdef uint32_t POLYNOMIAL = 0xEDB88320U
cdef uint32_t[8][256] tables  # [n][byte]: the remainder of that byte followed by n zero bytes


cdef void fill_tables() noexcept nogil:
    cdef uint32_t value
    cdef int byte, zeros
    for byte in range(256):
        value = byte
        for _ in range(8):
            value = value >> 1 ^ POLYNOMIAL if value & 1 else value >> 1
        tables[0][byte] = value
    for zeros in range(1, 8):
        for byte in range(256):
            value = tables[zeros - 1][byte]
            tables[zeros][byte] = value >> 8 ^ tables[0][value & 255]


cdef uint32_t by_tables(uint32_t state, const uint8_t* data, size_t size) noexcept nogil:
    cdef uint64_t word = 0
    cdef size_t index
    cdef int byte
    for index in range(size // 8):
        memcpy(&word, data + 8 * index, 8)
        word ^= state
        state = 0
        for byte in range(8):
            state ^= tables[7 - byte][word >> 8 * byte & 255]
    for index in range(size - size % 8, size):
        state = state >> 8 ^ tables[0][(state ^ data[index]) & 255]
    return state


cdef inline void add_span(vi* ring, const vi* data, int begin, int end) noexcept nogil:
    """No neighbour wraps round the ring between `begin` and `end`, so their distances are constants."""
    cdef int near = (begin + NEAR) % RING - begin
    cdef int middle = (begin + MIDDLE) % RING - begin
    cdef int far = (begin + FAR) % RING - begin
    cdef Py_ssize_t place
    for place in range(begin, end):
        prefetch(<const char*>&data[place] + AHEAD_BYTES)
        ring[place] ^= data[place] ^ ring[place + near] ^ ring[place + middle] ^ ring[place + far]


cdef uint32_t by_vectors(uint32_t state, const vi* data, size_t rounds, vi* ring) noexcept nogil:
    """Takes in `rounds` times RING vectors. The ring holds the last RING that were removed."""
    cdef int place
    memset(ring, 0, RING * sizeof(vi))
    memcpy(ring, &state, 4)
    for _ in range(rounds - 1):
        add_span(ring, data, 0, RING - FAR)
        add_span(ring, data, RING - FAR, RING - MIDDLE)
        add_span(ring, data, RING - MIDDLE, RING - NEAR)
        add_span(ring, data, RING - NEAR, RING)
        data += RING
    for place in range(RING):  # these stay in the message, so they add nothing to each other
        ring[place] ^= data[place]
        if place + NEAR < RING:
            ring[place] ^= ring[place + NEAR]
        if place + MIDDLE < RING:
            ring[place] ^= ring[place + MIDDLE]
        if place + FAR < RING:
            ring[place] ^= ring[place + FAR]
    return by_tables(0, <const uint8_t*>ring, RING * sizeof(vi))


def crc32(cnp.ndarray array not None, uint32_t value=0):
    """As `zlib.crc32`, for a contiguous array."""
    if not cnp.PyArray_IS_C_CONTIGUOUS(array):
        raise ValueError("the array is not contiguous")
    cdef const uint8_t* data = <const uint8_t*>array.data
    cdef size_t size = cnp.PyArray_NBYTES(array)
    cdef size_t head = min(size, -<uintptr_t>data % sizeof(vi))
    cdef size_t rounds = (size - head) // (RING * sizeof(vi))
    cdef size_t done = head + rounds * RING * sizeof(vi)
    cdef uint32_t state = ~value
    if rounds < 2:
        return ~by_tables(state, data, size)
    cdef char* block = <char*>malloc((RING + 1) * sizeof(vi))  # a thread's stack may be small
    if block == NULL:
        raise MemoryError()
    with nogil:
        state = by_tables(state, data, head)
        state = by_vectors(state, <const vi*>(data + head), rounds, <vi*>(block + -<uintptr_t>block % sizeof(vi)))
        state = by_tables(state, data + done, size - done)
    free(block)
    return ~state


fill_tables()
