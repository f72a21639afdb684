from bbrt.kernels.tile cimport RunTile


cdef RunTile byte_tile(bint small_weights) noexcept nogil
