"""Products of a few rows with a matrix that is read where it lies, with no packing."""
from bbrt.kernels.base.simd cimport (
    ACCUMULATORS, LANES, lane_numbers, load, load_part, shuffle, splat, splat_integer, store_part, sum_lanes, vf, vi,
)


cdef enum:
    VECTORS = 4  # of independent sums for each row, which hide a multiply-add's latency
    ROWS_AT_ONCE = ACCUMULATORS // 6  # 4 or 2, which leaves registers for the operands


cdef inline vf sum_each(vf* sums) noexcept nogil:
    """Lane i of the result is the sum of vector i's lanes. Each round adds neighbouring lanes and halves the count."""
    cdef vi even = lane_numbers() * splat_integer(2)
    cdef int step, pair
    for step in range(1, 5):
        for pair in range(LANES >> step):
            sums[pair] = (shuffle(sums[2 * pair], sums[2 * pair + 1], even)
                          + shuffle(sums[2 * pair], sums[2 * pair + 1], even + splat_integer(1)))
    return sums[0]


cdef inline vf dot_columns(const float* row, const float* first, Py_ssize_t stride, Py_ssize_t depth,
                           int count) noexcept nogil:
    """A row's products with `count` columns, one in each lane."""
    cdef vf sums[LANES]
    cdef vf x
    cdef Py_ssize_t step = 0
    cdef int column
    for column in range(LANES):
        sums[column] = splat(0)
    while step + LANES <= depth:
        x = load(row + step)
        for column in range(LANES):
            if column < count:
                sums[column] += x * load(first + column * stride + step)
        step += LANES
    if step < depth:
        x = load_part(row + step, depth - step)
        for column in range(LANES):
            if column < count:
                sums[column] += x * load_part(first + column * stride + step, depth - step)
    return sum_each(sums)


cdef inline float dot(const float* a, const float* b, Py_ssize_t depth) noexcept nogil:
    cdef vf sums[VECTORS]
    cdef Py_ssize_t step = 0, lanes
    cdef int vector
    for vector in range(VECTORS):
        sums[vector] = splat(0)
    while step + VECTORS * LANES <= depth:
        for vector in range(VECTORS):
            sums[vector] += load(a + step + vector * LANES) * load(b + step + vector * LANES)
        step += VECTORS * LANES
    while step < depth:
        lanes = min(<Py_ssize_t>LANES, depth - step)
        sums[0] += load_part(a + step, lanes) * load_part(b + step, lanes)
        step += LANES
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]))


cdef void take_dots(float* output, Py_ssize_t output_stride, const float** rows, Py_ssize_t row_count,
                    const Matrix* matrix, bint accumulates) noexcept nogil:
    """For a matrix whose columns are contiguous."""
    cdef Py_ssize_t column = 0, row, count
    cdef const float* first
    cdef float* target
    cdef vf sums
    while column < matrix.columns:
        count = min(<Py_ssize_t>LANES, matrix.columns - column)
        first = matrix.data + column * matrix.column_stride
        for row in range(row_count):
            target = output + row * output_stride + column
            if count == LANES:
                sums = dot_columns(rows[row], first, matrix.column_stride, matrix.depth, LANES)
            elif count == 1:
                sums = splat(dot(rows[row], first, matrix.depth))
            else:
                sums = dot_columns(rows[row], first, matrix.column_stride, matrix.depth, count)
            store_part(target, sums + load_part(target, count) if accumulates else sums, count)
        column += LANES


cdef inline void combine(float* output, Py_ssize_t output_stride, const float** rows, const Matrix* matrix,
                         Py_ssize_t column, bint accumulates, int row_count, int vectors,
                         Py_ssize_t lanes) noexcept nogil:
    """Weighted sums of the matrix's rows, over `vectors` vectors of `lanes` columns each."""
    cdef vf sums[FEW_ROWS][VECTORS]
    cdef vf x
    cdef const float* source = matrix.data + column
    cdef Py_ssize_t step, stride = matrix.depth_stride
    cdef int row, vector
    output += column
    for row in range(row_count):
        for vector in range(vectors):
            sums[row][vector] = splat(0)
    for step in range(matrix.depth):
        for vector in range(vectors):
            x = load(source + vector * LANES) if lanes == LANES else load_part(source, lanes)
            for row in range(row_count):
                sums[row][vector] += splat(rows[row][step]) * x
        source += stride
    for row in range(row_count):
        for vector in range(vectors):
            if accumulates:
                sums[row][vector] += load_part(output + row * output_stride + vector * LANES, lanes)
            store_part(output + row * output_stride + vector * LANES, sums[row][vector], lanes)


cdef inline void combine_all(float* output, Py_ssize_t output_stride, const float** rows, const Matrix* matrix,
                             bint accumulates, int row_count) noexcept nogil:
    cdef Py_ssize_t column = 0
    while column + VECTORS * LANES <= matrix.columns:
        combine(output, output_stride, rows, matrix, column, accumulates, row_count, VECTORS, LANES)
        column += VECTORS * LANES
    if column + 2 * LANES <= matrix.columns:
        combine(output, output_stride, rows, matrix, column, accumulates, row_count, 2, LANES)
        column += 2 * LANES
    while column < matrix.columns:
        combine(output, output_stride, rows, matrix, column, accumulates, row_count, 1,
                min(<Py_ssize_t>LANES, matrix.columns - column))
        column += LANES


cdef void multiply_in_place(float* output, Py_ssize_t output_stride, const float** rows, Py_ssize_t row_count,
                            const Matrix* matrix, bint accumulates) noexcept nogil:
    """Sets the output to rows x matrix, or adds that to it. One of the matrix's strides must be 1."""
    cdef Py_ssize_t row = 0
    if matrix.depth_stride == 1 and (matrix.column_stride != 1 or matrix.columns == 1):
        take_dots(output, output_stride, rows, row_count, matrix, accumulates)
        return
    while row + ROWS_AT_ONCE <= row_count:
        combine_all(output + row * output_stride, output_stride, rows + row, matrix, accumulates, ROWS_AT_ONCE)
        row += ROWS_AT_ONCE
    if ROWS_AT_ONCE > 2 and row + 2 <= row_count:
        combine_all(output + row * output_stride, output_stride, rows + row, matrix, accumulates, 2)
        row += 2
    if row < row_count:
        combine_all(output + row * output_stride, output_stride, rows + row, matrix, accumulates, 1)
