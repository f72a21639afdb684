from bbrt.kernels.tile cimport RunTiles


cdef RunTiles byte_tile(bint small_weights) noexcept nogil
