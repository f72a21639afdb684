"""Casts among the five types that chains compute in, and between those and the narrower types that they stand for."""
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from bbrt.kernels.kernel cimport (
    BOOL, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, borrow, element,
)

ctypedef fused computed:
    float
    double
    int32_t
    int64_t
    uint64_t


cdef bint is_computed(int type) noexcept nogil:
    return type in (FLOAT32, FLOAT64, INT32, INT64, UINT64)


cdef bint widens(int narrow, int wide) noexcept nogil:
    if wide == INT32:
        return narrow in (INT8, UINT8, INT16, UINT16, BOOL)
    return wide == INT64 and narrow == UINT32


cdef bint can_convert(int source_type, int target_type) noexcept nogil:
    return (is_computed(source_type) and is_computed(target_type)
            or widens(source_type, target_type) or target_type != BOOL and widens(target_type, source_type))


cdef inline void widen(const element* source_data, computed* target_data, Py_ssize_t count) noexcept nogil:
    cdef element[::1] source = borrow(<element*>source_data, count)
    cdef computed[::1] target = borrow(target_data, count)
    cdef Py_ssize_t index
    for index in range(count):
        target[index] = <computed>source[index]


cdef inline void narrow(const computed* source_data, element* target_data, Py_ssize_t count) noexcept nogil:
    cdef computed[::1] source = borrow(<computed*>source_data, count)
    cdef element[::1] target = borrow(target_data, count)
    cdef Py_ssize_t index
    for index in range(count):
        target[index] = <element>source[index]


cdef void from_computed(const computed* source, void* target, int type, Py_ssize_t count) noexcept nogil:
    if type == FLOAT32:
        narrow(source, <float*>target, count)
    elif type == FLOAT64:
        narrow(source, <double*>target, count)
    elif type == INT32 or type == UINT32:
        narrow(source, <int32_t*>target, count)
    elif type == INT64:
        narrow(source, <int64_t*>target, count)
    elif type == UINT64:
        narrow(source, <uint64_t*>target, count)
    elif computed is int32_t:
        if type == INT16 or type == UINT16:
            narrow(source, <int16_t*>target, count)
        else:
            narrow(source, <int8_t*>target, count)


cdef void convert(const void* source, int source_type, void* target, int target_type, Py_ssize_t count) noexcept nogil:
    if source_type == FLOAT32:
        from_computed(<const float*>source, target, target_type, count)
    elif source_type == FLOAT64:
        from_computed(<const double*>source, target, target_type, count)
    elif source_type == INT32:
        from_computed(<const int32_t*>source, target, target_type, count)
    elif source_type == INT64:
        from_computed(<const int64_t*>source, target, target_type, count)
    elif source_type == UINT64:
        from_computed(<const uint64_t*>source, target, target_type, count)
    elif source_type == INT8:
        widen(<const int8_t*>source, <int32_t*>target, count)
    elif source_type == UINT8 or source_type == BOOL:
        widen(<const uint8_t*>source, <int32_t*>target, count)
    elif source_type == INT16:
        widen(<const int16_t*>source, <int32_t*>target, count)
    elif source_type == UINT16:
        widen(<const uint16_t*>source, <int32_t*>target, count)
    elif source_type == UINT32:
        widen(<const uint32_t*>source, <int64_t*>target, count)
