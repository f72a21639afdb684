"""Kernels that make indices: evenly spaced ones, and those at which a mask is set, or the elements at those."""
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport (
    MAX_RANK, Call, Failure, Operand, borrow, ceiling_divide, fail, int64s, last_size, mismatch, raw,
)


cdef enum:
    TASK_ELEMENTS = 8192  # a few microseconds of work, which repays finding where a task starts
    COUNT_BLOCK = 65536  # few enough to count in 32-bit lanes
    SEARCH_BLOCK = 512  # elements, whose positions take 4 KB of the stack

cdef struct Parameters:
    int64_t start, step

cdef struct Filtered:
    Operand x, mask


cdef Failure prepare_arange(Call* call) noexcept nogil:
    call.tasks = ceiling_divide(call.outputs.size, TASK_ELEMENTS)
    return NULL


cdef Failure run_arange(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef int64_t[::1] target = int64s(call.outputs)
    cdef int64_t start = parameters.start, step = parameters.step
    cdef Py_ssize_t position
    for position in range(begin * TASK_ELEMENTS, min(end * TASK_ELEMENTS, call.outputs.size)):
        target[position] = start + position * step
    return NULL


cdef Failure prepare_count(Call* call) noexcept nogil:
    return NULL if call.outputs.size == 1 else mismatch()


cdef Failure run_count(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef uint8_t[::1] mask = borrow(<uint8_t*>call.operands.data, call.operands.size)
    cdef Py_ssize_t block, position, size = call.operands.size, total = 0
    cdef uint32_t count
    for block in range(ceiling_divide(size, COUNT_BLOCK)):
        count = 0
        for position in range(block * COUNT_BLOCK, min((block + 1) * COUNT_BLOCK, size)):
            count += mask[position] != 0
        total += count
    int64s(call.outputs)[0] = total
    return NULL


cdef inline Py_ssize_t search(uint8_t* mask_data, Py_ssize_t size, int64_t* found) noexcept nogil:
    """Lists the set positions. Eight clear ones are passed at once, and the rest take no branch."""
    cdef uint8_t[::1] mask = borrow(mask_data, size)
    cdef Py_ssize_t group, position, count = 0
    cdef uint64_t eight = 0
    for group in range(size // 8):
        memcpy(&eight, &mask[8 * group], 8)
        if eight:
            for position in range(8):
                found[count] = 8 * group + position
                count += mask[8 * group + position] != 0
    for position in range(size // 8 * 8, size):
        found[count] = position
        count += mask[position] != 0
    return count


cdef Failure prepare_nonzero(Call* call) noexcept nogil:
    call.tasks = call.outputs.size > 0
    call.nanoseconds = 20 + 0.3 * call.operands.size + call.outputs.size
    return NULL if call.outputs.shape[0] == call.operands.rank else mismatch()


cdef Failure run_nonzero(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    """Writes a row of coordinates for each axis. The output must have one column for each set element."""
    cdef int64_t[::1] target = int64s(call.outputs)
    cdef Py_ssize_t size = call.operands.size, width = last_size(call.operands), total = call.outputs.shape[1]
    cdef Py_ssize_t block, count, position, column, written = 0, row_start = 0
    cdef int axis, last = call.operands.rank - 1
    cdef int64_t found[SEARCH_BLOCK]
    cdef Py_ssize_t index[MAX_RANK]
    memset(index, 0, sizeof(index))
    for block in range(ceiling_divide(size, SEARCH_BLOCK)):
        count = search(<uint8_t*>call.operands.data + block * SEARCH_BLOCK,
                       min(<Py_ssize_t>SEARCH_BLOCK, size - block * SEARCH_BLOCK), found)
        if count > total - written:
            return mismatch()
        for position in range(count):
            column = block * SEARCH_BLOCK + found[position] - row_start
            if column >= width:
                index[last - 1] += column // width
                row_start += column - column % width
                column %= width
                axis = last - 1
                while index[axis] >= call.operands.shape[axis]:
                    index[axis - 1] += index[axis] // call.operands.shape[axis]
                    index[axis] %= call.operands.shape[axis]
                    axis -= 1
            for axis in range(last):
                target[axis * total + written + position] = index[axis]
            target[last * total + written + position] = column
        written += count
    return NULL if written == total else mismatch()


cdef Failure prepare_filter(Call* call) noexcept nogil:
    cdef const Filtered* inputs = <Filtered*>call.operands
    call.tasks = call.outputs.size > 0
    call.nanoseconds = 20 + 0.3 * inputs.mask.size + call.outputs.size
    return NULL if inputs.x.itemsize <= 8 else mismatch()


cdef Failure filter_words(Call* call, raw* target_data) noexcept nogil:
    cdef const Filtered* inputs = <Filtered*>call.operands
    cdef Py_ssize_t size = inputs.mask.size, length = inputs.x.size, stride = inputs.x.strides[0]
    cdef raw[::1] source = borrow(<raw*>inputs.x.data, inputs.x.span)
    cdef raw[::1] target = borrow(target_data, call.outputs.size)
    cdef Py_ssize_t block, start, count, position, written = 0
    cdef int64_t found[SEARCH_BLOCK]
    for block in range(ceiling_divide(size, SEARCH_BLOCK)):
        start = block * SEARCH_BLOCK
        count = search(<uint8_t*>inputs.mask.data + start, min(<Py_ssize_t>SEARCH_BLOCK, size - start), found)
        if count > call.outputs.size - written:
            return mismatch()
        if count and start + found[count - 1] >= length:
            return fail(call, "the index {0} is out of range for an axis of size {1}", start + found[count - 1], length)
        for position in range(count):
            target[written + position] = source[(start + found[position]) * stride]
        written += count
    return NULL if written == call.outputs.size else mismatch()


cdef Failure run_filter(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    """The elements of a vector at which the mask is set. The output must have room for just those."""
    if call.outputs.itemsize == 1:
        return filter_words(call, <uint8_t*>call.outputs.data)
    if call.outputs.itemsize == 2:
        return filter_words(call, <uint16_t*>call.outputs.data)
    if call.outputs.itemsize == 4:
        return filter_words(call, <uint32_t*>call.outputs.data)
    return filter_words(call, <uint64_t*>call.outputs.data)


cdef Filtered FILTERED
cdef Parameters PARAMETERS
declare("positions.arange", prepare_arange, run_arange, 0, Contract(outputs="int64:dense", parameters=PARAMETERS))
declare("positions.count", prepare_count, run_count, 0, Contract(inputs="bool:dense", outputs="int64:dense"))
declare("positions.nonzero", prepare_nonzero, run_nonzero, 0, Contract(inputs="bool:dense", outputs="int64:dense:2"))
declare("positions.filter", prepare_filter, run_filter, 0, Contract(
    inputs=[rule(FILTERED.x, "any:strided:1"), rule(FILTERED.mask, "bool:dense")], outputs="same:dense"))
