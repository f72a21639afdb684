cdef void copy_matrix(char* target, Py_ssize_t target_row_stride, Py_ssize_t target_column_stride, const char* source,
                      Py_ssize_t source_row_stride, Py_ssize_t source_column_stride, Py_ssize_t rows,
                      Py_ssize_t columns, int itemsize) noexcept nogil
