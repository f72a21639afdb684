from bbrt.kernels.products.activation cimport ActivationParameters
from bbrt.kernels.products.epilogue cimport Epilogue, Multiply
from bbrt.kernels.base.kernel cimport Call, Failure, Nest


cdef struct DenseParameters:
    ActivationParameters activation

cdef struct Dense:
    Epilogue epilogue
    Nest rows


cdef Failure prepare_rows(Call* call, const ActivationParameters* activation, Multiply multiply) noexcept nogil
cdef Failure prepare_panels(Call* call, const ActivationParameters* activation, Multiply multiply) noexcept nogil
cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil
