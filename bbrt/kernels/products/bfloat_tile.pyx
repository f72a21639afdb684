"""The tile for words of two bfloat16s, with float32 sums. It has a build of its own for the bf16 dot instruction."""
from bbrt.kernels.products.tiling cimport BFLOATS, tiles_of_any_size


cdef void run_bfloats(const Product* product, Chunk* chunk, Py_ssize_t count, Py_ssize_t rows) noexcept nogil:
    tiles_of_any_size(product, chunk, count, rows, BFLOATS)
