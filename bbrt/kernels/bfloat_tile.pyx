"""The tile for words of two bfloat16s, with float32 sums. It has a build of its own for the bf16 dot instruction."""
from bbrt.kernels.tiling cimport BFLOATS, tile_of_any_size


cdef void run_bfloats(const Product* product, const Chunk* chunk, Py_ssize_t first_row, Py_ssize_t rows,
                      Py_ssize_t vectors) noexcept nogil:
    tile_of_any_size(product, chunk, first_row, rows, vectors, BFLOATS)
