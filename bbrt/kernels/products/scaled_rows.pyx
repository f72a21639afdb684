"""Turns rows into the words that the byte tile reads, each row with a scale of its own."""
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport Call, Failure, Operand, ceiling_divide, floats, last_size, mismatch, row_stride_of
from bbrt.kernels.base.simd cimport (
    LANES, bits_of, from_bits, larger, load, load_part, maximum_lane, splat, splat_integer, sum_lanes, vf,
)
from bbrt.kernels.base.small_types cimport store_bytes


cpdef enum:
    ZERO_LEVEL = 128

cdef enum:
    LARGEST_LEVEL = 127  # on either side of that
    TASK_FLOATS = 8192  # a few microseconds of work

cdef struct Inputs:
    Operand x
    Operand factors  # one for each element of a row, which is multiplied by it first

cdef struct Outputs:
    Operand words, scales

cdef struct Plan:
    Py_ssize_t length, words, stride, task_rows


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Outputs* outputs = <Outputs*>call.outputs
    cdef Plan* plan = <Plan*>call.plan
    cdef Py_ssize_t rows = outputs.scales.size
    plan.length, plan.stride = last_size(&inputs.x), row_stride_of(&inputs.x)
    plan.words, plan.task_rows = ceiling_divide(plan.length, 4), 1 + TASK_FLOATS // max(plan.length, 1)
    if (inputs.factors.size != plan.length or inputs.x.size != rows * plan.length
            or outputs.words.size != rows * plan.words):
        return mismatch()
    call.tasks = ceiling_divide(rows, plan.task_rows)
    call.nanoseconds = 20 + 0.2 * inputs.x.size + 10.0 * rows
    return NULL


cdef inline vf magnitude(vf x) noexcept nogil:
    return from_bits(bits_of(x) & splat_integer(0x7FFFFFFF))


cdef inline float scale_of(const float* x, const float* factors, Py_ssize_t length) noexcept nogil:
    """NaN for a row that is not finite, so that its products are too."""
    cdef Py_ssize_t index, whole = length - length % LANES
    cdef vf values = load_part(x + whole, length - whole) * load_part(factors + whole, length - whole)
    cdef vf largest = larger(magnitude(values), splat(1e-35))  # whose scale still has a finite inverse
    cdef vf poison = values - values
    for index in range(whole // LANES):
        values = load(x + index * LANES) * load(factors + index * LANES)
        largest, poison = larger(magnitude(values), largest), poison + (values - values)
    return maximum_lane(largest) / <float>LARGEST_LEVEL + sum_lanes(poison)


cdef inline void store_levels(uint32_t* target, vf x) noexcept nogil:
    """Adding 1.5 * 2**23 leaves the nearest integer in the low bits."""
    store_bytes(target, bits_of(x + splat(12582912.0)) + splat_integer(ZERO_LEVEL))


cdef inline void pack_row(uint32_t* words, const float* x, const float* factors, Py_ssize_t length,
                          vf inverse) noexcept nogil:
    cdef Py_ssize_t index, rest = length % LANES, whole = length - rest
    cdef uint32_t tail[LANES]
    for index in range(whole // LANES):
        store_levels(words + index * (LANES // 4), load(x + index * LANES) * load(factors + index * LANES) * inverse)
    if rest:
        store_levels(tail, load_part(x + whole, rest) * load_part(factors + whole, rest) * inverse)
        memcpy(words + whole // 4, tail, 4 * ceiling_divide(rest, 4))


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Outputs* outputs = <Outputs*>call.outputs
    cdef Plan plan = (<Plan*>call.plan)[0]
    cdef const float* factors = <const float*>inputs.factors.data
    cdef const float* x
    cdef Py_ssize_t row
    cdef float scale
    for row in range(begin * plan.task_rows, min(end * plan.task_rows, outputs.scales.size)):
        x = <const float*>inputs.x.data + row * plan.stride
        scale = scale_of(x, factors, plan.length)
        floats(&outputs.scales)[row] = scale
        pack_row(<uint32_t*>outputs.words.data + row * plan.words, x, factors, plan.length, splat(1) / splat(scale))
    return NULL


cdef Inputs INPUTS
cdef Outputs OUTPUTS
declare("scaled_rows.quantize", prepare, run, sizeof(Plan), Contract(
    inputs=[rule(INPUTS.x, "float32:matrix"), rule(INPUTS.factors, "float32:dense:1")],
    outputs=[rule(OUTPUTS.words, "uint32:dense"), rule(OUTPUTS.scales, "float32:dense")]))
