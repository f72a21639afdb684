from bbrt.kernels.base.kernel cimport Failure

# Applies one function to `count` elements. Blocks of float32 must be padded to whole vectors.
ctypedef Failure (*BlockFunction)(int function, void* result, void* a, void* b, void* c,
                                  Py_ssize_t count) noexcept nogil

cdef BlockFunction find_block_function(int function, int type) noexcept nogil
