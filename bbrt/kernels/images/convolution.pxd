from libc.stdint cimport uint32_t

from bbrt.kernels.products.epilogue cimport Finish, Variant
from bbrt.kernels.base.kernel cimport Call, Failure
from bbrt.kernels.images.windows cimport Windows


cdef struct Convolution:
    Finish finish
    Windows windows
    Py_ssize_t joined         # how many taps of the last axis make one segment
    Py_ssize_t first_segment  # those before it, and after the last, see only padding
    Py_ssize_t segments
    Py_ssize_t group_columns  # 0 without groups
    bint has_gaps             # in the weights, as gapped_tile.pyx explains
    uint32_t padding          # the bits that padding is filled with


cdef Failure prepare_windows(Call* call, Variant variant, uint32_t padding) noexcept nogil
cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil
