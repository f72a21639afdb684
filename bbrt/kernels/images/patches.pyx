"""Adds overlapping patches into images: [planes, patch sizes..., patch counts...] -> [planes, sizes...].

The parameters are a stride, a dilation and a leading pad for each axis.
"""
from libc.stdint cimport INT32_MAX, int64_t
from libc.string cimport memset

from bbrt._kernels cimport register
from bbrt.kernels.base.kernel cimport FLOAT32, FLOAT64, Call, Failure, Operand, borrow, ceiling_divide, mismatch


ctypedef fused number:
    float
    double
    int64_t


cdef Failure prepare(Call* call) noexcept nogil:
    cdef int index, axes = call.outputs.rank - 1
    if (axes < 1 or call.operands.rank != 2 * axes + 1 or call.parameter_count != 3 * axes
            or call.operands.shape[0] != call.outputs.shape[0]):
        return mismatch()
    for index in range(3 * axes):
        if not (index % 3 < 2) <= call.parameters[index] <= INT32_MAX:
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
    cdef const int64_t* parameters = &call.parameters[3 * (axis - 1)]
    cdef Py_ssize_t length = call.outputs.shape[axis], stride = parameters[0], tap, start, first, count, patch
    cdef number[::1] target, source
    for tap in range(x.shape[axis]):
        start = tap * parameters[1] - parameters[2]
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


register("patches.add", prepare, run, 0, "float32|float64|int64:rows -> same:dense")
