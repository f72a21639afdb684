from libc.stdint cimport int64_t

from bbrt._kernels cimport Definition
from bbrt.kernels.base.kernel cimport Call, Failure


cdef enum:
    MAX_THREADS = 64


cdef int64_t now() noexcept nogil
cdef int threads_for(const Call* call) noexcept nogil
cdef Py_ssize_t scratch_stride(const Call* call) noexcept nogil
cdef Failure dispatch(const Definition* definition, Call* call, Py_ssize_t begin, Py_ssize_t end, int threads,
                      char* scratch) noexcept nogil
