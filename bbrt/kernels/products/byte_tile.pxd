from bbrt.kernels.products.tile cimport RunTiles


cdef RunTiles byte_tile(bint small_weights) noexcept nogil
