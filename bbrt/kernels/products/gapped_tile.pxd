from bbrt.kernels.products.tile cimport Product


cdef void multiply_around_gaps(const Product* product) noexcept nogil
