"""How many tokens of each sequence attention reads, so that the rest need not be computed."""
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint32_t

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport Call, Failure, Operand, borrow, int64s, mismatch


cpdef enum:
    # A key whose bias is this far under another's gets no weight. The mildest mask that exporters write is -10000.
    HIDING_GAP = 9000

cdef struct Inputs:
    Operand wanted  # [batch]: the least lengths
    Operand bias    # [batch or 1, heads, queries, keys]. Queries that are as many as the keys are the same tokens.


cdef Py_ssize_t last_seen(float* data, Py_ssize_t length, Py_ssize_t keys) noexcept nogil:
    """The least length, from `length` up, beyond which one query's bias hides every key. NaN hides nothing."""
    cdef float[::1] bias = borrow(data, keys)
    cdef float greatest = -INFINITY
    cdef Py_ssize_t key
    cdef uint32_t is_seen = 0
    for key in range(length):
        greatest = bias[key] if bias[key] > greatest else greatest
    for key in range(length, keys):  # with no branch, since for most queries it finds none
        is_seen |= not greatest - bias[key] >= <float>HIDING_GAP
    if not is_seen:
        return length
    while keys > length and greatest - bias[keys - 1] >= <float>HIDING_GAP:
        keys -= 1
    return keys


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Py_ssize_t* strides = inputs.bias.strides
    cdef Py_ssize_t batch, head, query, length, queries = inputs.bias.shape[2], keys = inputs.bias.shape[3]
    cdef float* sequence
    for batch in range(begin, end):
        sequence = <float*>inputs.bias.data + (batch * strides[0] if inputs.bias.shape[0] > 1 else 0)
        length, query = min(max(int64s(&inputs.wanted)[batch], 0), <int64_t>keys), 0
        while length < keys and query < (length if queries == keys else queries):
            for head in range(inputs.bias.shape[1]):
                length = last_seen(sequence + head * strides[1] + query * strides[2], length, keys)
            query += 1
        int64s(call.outputs)[batch] = length
    return NULL


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    call.tasks = call.outputs.size
    call.nanoseconds = 20 + 0.1 * inputs.bias.size
    if inputs.wanted.size != call.tasks or inputs.bias.shape[0] != 1 and inputs.bias.shape[0] != call.tasks:
        return mismatch()
    return NULL


cdef Inputs INPUTS
declare("lengths.seen", prepare, run, 0, Contract(
    inputs=[rule(INPUTS.wanted, "int64:dense:1"), rule(INPUTS.bias, "float32:rows:4")], outputs="int64:dense:1"))
