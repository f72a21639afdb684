cdef bint can_convert(int source_type, int target_type) noexcept nogil
cdef void convert(const void* source, int source_type, void* target, int target_type, Py_ssize_t count) noexcept nogil
