"""The tile for words of four bytes: unsigned rows times signed weights. It has builds of its own for VNNI."""
from bbrt.kernels.base.small_types cimport HAS_SMALL_BYTES
from bbrt.kernels.products.tile cimport Chunk, Product
from bbrt.kernels.products.tiling cimport BYTES, SMALL_BYTES, tiles_of_any_size


cpdef enum:
    SMALL_WEIGHT = 64  # two products of weights up to this size with unsigned bytes fit in 16 bits

LARGEST_QUICK_WEIGHT = SMALL_WEIGHT if HAS_SMALL_BYTES else 127  # for whoever quantises weights for this CPU


cdef void run_bytes(const Product* product, Chunk* chunk, Py_ssize_t count, Py_ssize_t rows) noexcept nogil:
    tiles_of_any_size(product, chunk, count, rows, BYTES)


cdef void run_small_bytes(const Product* product, Chunk* chunk, Py_ssize_t count, Py_ssize_t rows) noexcept nogil:
    tiles_of_any_size(product, chunk, count, rows, SMALL_BYTES)


cdef RunTiles byte_tile(bint small_weights) noexcept nogil:
    """With no weight larger than SMALL_WEIGHT, AVX2 has a shorter step that is still exact."""
    if HAS_SMALL_BYTES and small_weights:
        return run_small_bytes
    return run_bytes
