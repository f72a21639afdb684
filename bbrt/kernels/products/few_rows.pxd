cdef enum:
    FEW_ROWS = 4  # with more rows than this, packing the matrix for the tile repays its cost

cdef struct Matrix:
    const float* data
    Py_ssize_t depth
    Py_ssize_t columns
    Py_ssize_t depth_stride
    Py_ssize_t column_stride


cdef void multiply_in_place(float* output, Py_ssize_t output_stride, const float** rows, Py_ssize_t row_count,
                            const Matrix* matrix, bint accumulates) noexcept nogil
