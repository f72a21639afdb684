from libc.stdint cimport uint32_t

from bbrt.kernels.products.activation cimport ActivationParameters
from bbrt.kernels.products.epilogue cimport Epilogue, Multiply
from bbrt.kernels.base.kernel cimport Call, Failure
from bbrt.kernels.images.windows cimport Windows


cdef struct Convolution:
    Epilogue epilogue
    Windows windows
    Py_ssize_t joined         # how many taps of the last axis make one segment
    Py_ssize_t first_segment  # those before it, and after the last, see only padding
    Py_ssize_t segments
    Py_ssize_t group_columns  # 0 without groups
    uint32_t padding          # the bits that padding is filled with


cdef Failure prepare_windows(Call* call, Multiply multiply) noexcept nogil
cdef Failure prepare_segments(Call* call, const ActivationParameters* activation, Multiply multiply,
                              uint32_t padding) noexcept nogil
cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil
