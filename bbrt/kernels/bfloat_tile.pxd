from bbrt.kernels.tile cimport Chunk, Product


cdef void run_bfloats(const Product* product, const Chunk* chunk, Py_ssize_t first_row, Py_ssize_t rows,
                      Py_ssize_t vectors) noexcept nogil
