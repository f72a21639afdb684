"""Finds each element among sorted keys."""
from libc.math cimport isnan
from libc.stdint cimport int64_t

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport (
    INT64, Call, Failure, Operand, borrow, ceiling_divide, int64s, mismatch, same_shape,
)


cdef enum:
    TASK_ELEMENTS = 1024  # each is a binary search, so this many are a few microseconds of work

cdef struct Inputs:
    Operand x, keys

ctypedef fused key:
    int64_t
    double


cdef Failure prepare(Call* call) noexcept nogil:
    """The result is the key's position, or the number of keys if there is none. A NaN key comes last."""
    cdef const Inputs* inputs = <Inputs*>call.operands
    if not same_shape(&inputs.x, call.outputs) or inputs.keys.size == 0:
        return mismatch()
    call.tasks, call.nanoseconds = ceiling_divide(call.outputs.size, TASK_ELEMENTS), 20 + 5.0 * call.outputs.size
    return NULL


cdef inline void search(key[::1] values, key[::1] keys, int64_t[::1] positions, Py_ssize_t begin,
                        Py_ssize_t end) noexcept nogil:
    cdef Py_ssize_t count = keys.shape[0], index, low, size
    cdef Py_ssize_t of_nan = count - (isnan(<double>keys[count - 1]) != 0)
    cdef key value
    for index in range(begin, end):
        value, low, size = values[index], 0, count
        while size > 1:
            low += size // 2 * (keys[low + size // 2] <= value)
            size -= size // 2
        positions[index] = of_nan if isnan(<double>value) else low if keys[low] == value else count


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef Py_ssize_t size = call.outputs.size, count = inputs.keys.size
    begin, end = begin * TASK_ELEMENTS, min(end * TASK_ELEMENTS, size)
    if inputs.x.type == INT64:
        search[int64_t](int64s(&inputs.x), int64s(&inputs.keys), int64s(call.outputs), begin, end)
    else:
        search[double](borrow(<double*>inputs.x.data, size), borrow(<double*>inputs.keys.data, count),
                       int64s(call.outputs), begin, end)
    return NULL


cdef Inputs INPUTS
declare("lookup.position", prepare, run, 0, Contract(
    inputs=[rule(INPUTS.x, "int64|float64:dense"), rule(INPUTS.keys, "same:dense:1")], outputs="int64:dense"))
