"""MurmurHash3's 32-bit form, of each element's bytes."""
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from bbrt._kernels cimport Contract, declare
from bbrt.kernels.base.kernel cimport Call, Failure, borrow, ceiling_divide, mismatch, same_shape


cdef enum:
    TASK_ELEMENTS = 8192  # some 15 microseconds, which is well above the cost of taking a task

cdef struct Parameters:
    int64_t seed


cdef inline uint32_t rotated(uint32_t x, int bits) noexcept nogil:
    return x << bits | x >> (32 - bits)


cdef inline uint32_t scrambled(uint32_t word) noexcept nogil:
    return rotated(word * 0xcc9e2d51U, 15) * 0x1b873593U


cdef inline uint32_t hash_of(const char* data, size_t size, uint32_t state) noexcept nogil:
    cdef uint32_t word = 0
    cdef size_t index
    for index in range(size // 4):
        memcpy(&word, data + 4 * index, 4)
        state = rotated(state ^ scrambled(word), 13) * 5U + 0xe6546b64U
    word = 0
    memcpy(&word, data + size - size % 4, size % 4)
    state ^= scrambled(word) ^ <uint32_t>size
    state = (state ^ state >> 16) * 0x85ebca6bU
    state = (state ^ state >> 13) * 0xc2b2ae35U
    return state ^ state >> 16


def hash_bytes(bytes data not None, uint32_t seed):
    """For strings, which kernels see only as handles."""
    return hash_of(data, len(data), seed)


cdef Failure prepare(Call* call) noexcept nogil:
    if not same_shape(call.operands, call.outputs):
        return mismatch()
    call.tasks, call.nanoseconds = ceiling_divide(call.outputs.size, TASK_ELEMENTS), 20 + 2.0 * call.outputs.size
    return NULL


cdef inline void hash_elements(const Call* call, Py_ssize_t begin, Py_ssize_t end, int itemsize) noexcept nogil:
    cdef uint32_t[::1] hashes = borrow(<uint32_t*>call.outputs.data, call.outputs.size)
    cdef const char* elements = call.operands.data
    cdef uint32_t seed = <uint32_t>(<Parameters*>call.parameters).seed
    cdef Py_ssize_t index
    for index in range(begin, end):
        hashes[index] = hash_of(elements + index * itemsize, itemsize, seed)


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    begin, end = begin * TASK_ELEMENTS, min(end * TASK_ELEMENTS, call.outputs.size)
    if call.operands.itemsize == 4:  # a constant size lets the loop be vectorised
        hash_elements(call, begin, end, 4)
    else:
        hash_elements(call, begin, end, 8)
    return NULL


cdef Parameters PARAMETERS
declare("murmur.hash", prepare, run, 0,
        Contract(inputs="int32|uint32|float32|int64|uint64|float64:dense", outputs="int32|uint32:dense",
                 parameters=PARAMETERS))
