from bbrt.kernels.products.epilogue cimport Finish, Variant
from bbrt.kernels.base.kernel cimport Call, Failure, Nest


cdef struct Dense:
    Finish finish
    Nest rows


cdef Failure prepare_rows(Call* call, Variant variant) noexcept nogil
cdef Failure prepare_panels(Call* call, Variant variant) noexcept nogil
cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil
