from bbrt.kernels.base.kernel cimport Call
from bbrt.kernels.images.winograd_plan cimport Block, Winograd


cdef void finish_tiles(const Winograd* plan, const Call* call, const Block* block, Py_ssize_t column,
                       Py_ssize_t columns) noexcept nogil
