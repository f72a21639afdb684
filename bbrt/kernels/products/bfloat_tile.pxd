from bbrt.kernels.products.tile cimport Chunk, Product


cdef void run_bfloats(const Product* product, Chunk* chunk, Py_ssize_t count, Py_ssize_t rows) noexcept nogil
