"""Adds overlapping patches into images: [planes, patch sizes..., patch counts...] -> [planes, sizes...]."""
from libc.stdint cimport INT32_MAX, int64_t
from libc.string cimport memset

from bbrt._kernels cimport Contract, declare
from bbrt.kernels.base.kernel cimport (
    FLOAT32, FLOAT64, REPEATED, Call, Failure, Operand, borrow, ceiling_divide, mismatch,
)


cdef struct Window:
    int64_t stride, dilation
    int64_t before  # padding

cdef struct Parameters:
    int64_t axis_count
    Window windows[REPEATED]

ctypedef fused number:
    float
    double
    int64_t


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef const Window* window
    cdef int index, axes = call.outputs.rank - 1
    if (axes < 1 or call.operands.rank != 2 * axes + 1 or parameters.axis_count != axes
            or call.operands.shape[0] != call.outputs.shape[0]):
        return mismatch()
    for index in range(axes):
        window = &parameters.windows[index]
        if not (0 < window.stride <= INT32_MAX and 0 < window.dilation <= INT32_MAX
                and 0 <= window.before <= INT32_MAX):
            return mismatch()
    for index in range(1, call.operands.rank):
        if call.operands.shape[index] > INT32_MAX:
            return mismatch()
    call.tasks = call.outputs.shape[0] if call.outputs.size else 0
    call.nanoseconds = 20 + call.traffic / 15
    return NULL


cdef void add_patches(number* image, number* patches, const Call* call, int axis) noexcept nogil:
    """Handles one axis, counted from 1, and recurses into the next."""
    cdef const Operand* x = call.operands
    cdef int axes = call.outputs.rank - 1
    cdef const Window* window = &(<Parameters*>call.parameters).windows[axis - 1]
    cdef Py_ssize_t length = call.outputs.shape[axis], stride = window.stride, tap, start, first, count, patch
    cdef number[::1] target, source
    for tap in range(x.shape[axis]):
        start = tap * window.dilation - window.before
        first = ceiling_divide(max(-start, 0), stride)
        count = min(ceiling_divide(max(length - start, 0), stride), x.shape[axes + axis]) - first
        if count <= 0:
            continue
        start += first * stride
        if axis < axes:
            for patch in range(count):
                add_patches(image + (start + patch * stride) * call.outputs.strides[axis],
                            patches + tap * x.strides[axis] + (first + patch) * x.strides[axes + axis], call, axis + 1)
            continue
        target, source = borrow(image + start, length - start), borrow(patches + tap * x.strides[axis] + first, count)
        if stride == 1:
            for patch in range(count):
                target[patch] += source[patch]
        else:
            for patch in range(count):
                target[patch * stride] += source[patch]


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef Py_ssize_t plane, plane_bytes = call.outputs.size // call.outputs.shape[0] * call.outputs.itemsize
    cdef char* image
    cdef char* patches
    for plane in range(begin, end):
        image = call.outputs.data + plane * plane_bytes
        patches = call.operands.data + plane * call.operands.strides[0] * call.operands.itemsize
        memset(image, 0, plane_bytes)
        if call.operands.size == 0:
            continue
        if call.operands.type == FLOAT32:
            add_patches(<float*>image, <float*>patches, call, 1)
        elif call.operands.type == FLOAT64:
            add_patches(<double*>image, <double*>patches, call, 1)
        else:
            add_patches(<int64_t*>image, <int64_t*>patches, call, 1)
    return NULL


cdef Parameters PARAMETERS
declare("patches.add", prepare, run, 0,
        Contract(inputs="float32|float64|int64:rows", outputs="same:dense", parameters=PARAMETERS))
