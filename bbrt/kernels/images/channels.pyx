"""Picks channels from pixels that have few, as in turning BGR into RGB: [..., channels] to [..., count]."""
from libc.stdint cimport int64_t, uint8_t

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport REPEATED, Call, Failure, Operand, ceiling_divide, last_size, mismatch
from bbrt.kernels.base.simd cimport LANES, bits_of, from_bits, load, splat_integer, store, vi
from bbrt.kernels.tensors.movement cimport copy_matrix


cpdef enum:
    MAX_CHANNELS = 4  # colours, and one more

cdef enum:
    VECTOR_BYTES = 4 * LANES
    TASK_BYTES = 16384  # a task's pixels stay in the first-level cache, if each channel takes a pass of its own

cdef struct Inputs:
    Operand x

cdef struct Parameters:
    int64_t count
    int64_t channels[REPEATED]

cdef struct Picking:
    Py_ssize_t pixels
    Py_ssize_t task_pixels
    Py_ssize_t step  # the whole pixels in a vector, or 0 if pixels change their size or are too wide
    Py_ssize_t distances[MAX_CHANNELS]  # in bytes, from each channel of the result to its source
    uint8_t masks[MAX_CHANNELS][VECTOR_BYTES]  # each channel's bytes, in a vector that starts with a pixel


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const Operand* x = &(<Inputs*>call.operands).x
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef Picking* plan = <Picking*>call.plan
    cdef Py_ssize_t channel, byte, count = parameters.count, channels = last_size(x)
    if not 0 < count <= MAX_CHANNELS or last_size(call.outputs) != count:
        return mismatch()
    plan.pixels = call.outputs.size // count
    for channel in range(count):
        if not 0 <= parameters.channels[channel] < channels:
            return mismatch()
        plan.distances[channel] = (parameters.channels[channel] - channel) * x.itemsize
        for byte in range(VECTOR_BYTES):
            plan.masks[channel][byte] = 255 if byte // x.itemsize % count == channel else 0
    if x.size // channels != plan.pixels:
        return mismatch()
    plan.step = VECTOR_BYTES // (count * x.itemsize) if count == channels else 0
    plan.task_pixels = TASK_BYTES // (count * x.itemsize)
    call.tasks = ceiling_divide(plan.pixels, plan.task_pixels)
    return NULL


cdef void pick_singly(const Call* call, Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    cdef const Operand* x = &(<Inputs*>call.operands).x
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef Py_ssize_t channel, count = parameters.count, channels = last_size(x)
    for channel in range(count if begin < end else 0):
        copy_matrix(call.outputs.data + (begin * count + channel) * x.itemsize, 0, count,
                    x.data + (begin * channels + parameters.channels[channel]) * x.itemsize, 0, channels, 1,
                    end - begin, x.itemsize)


cdef inline Py_ssize_t pick_in_vectors(const Call* call, Py_ssize_t pixel, Py_ssize_t end, int count) noexcept nogil:
    """A channel moves by the same distance in every pixel, so a shifted load brings it into place for a whole vector.

    Loads reach a pixel further on each side. Gives the pixel at which it stopped.
    """
    cdef const Picking* plan = <Picking*>call.plan
    cdef const char* source = (<Inputs*>call.operands).x.data
    cdef char* target = call.outputs.data
    cdef Py_ssize_t size = count * call.outputs.itemsize, step = plan.step
    cdef Py_ssize_t distances[MAX_CHANNELS]
    cdef vi masks[MAX_CHANNELS]
    cdef vi picked
    cdef int channel
    for channel in range(count):
        distances[channel], masks[channel] = plan.distances[channel], bits_of(load(<const float*>plan.masks[channel]))
    while pixel + step + 2 <= end:
        picked = splat_integer(0)
        for channel in range(count):
            picked |= bits_of(load(<const float*>(source + pixel * size + distances[channel]))) & masks[channel]
        store(<float*>(target + pixel * size), from_bits(picked))
        pixel += step
    return pixel


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Picking* plan = <Picking*>call.plan
    cdef Py_ssize_t task, first, last
    cdef int count
    for task in range(begin, end):
        first, last = task * plan.task_pixels, min((task + 1) * plan.task_pixels, plan.pixels)
        for count in range(2, MAX_CHANNELS + 1):  # unrolled, so that each call has constants
            if plan.step and count == last_size(call.outputs):
                pick_singly(call, first, first + 1)
                first = pick_in_vectors(call, first + 1, last, count)
        pick_singly(call, first, last)
    return NULL


cdef Inputs INPUTS
cdef Parameters PARAMETERS
declare("channels.pick", prepare, run, sizeof(Picking), Contract(
    inputs=[rule(INPUTS.x, "any:dense")], outputs="same:dense", parameters=PARAMETERS))
