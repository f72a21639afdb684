"""The inner loops that reductions, softmax, normalisation and pooling share. Call them with a constant `kind`.

MEAN and VARIANCE are folded as sums, and left to the caller to divide.
"""
from bbrt.kernels.base.lanes cimport (
    constant, exponential, extreme, first_lanes, get, greater_of, if_zero, lane_count, lanes, lesser_of, magnitude, put,
)
from bbrt.kernels.base.simd cimport LANES, exchange, vf
from bbrt.reduction_kinds cimport Reduction


cdef enum:
    # The longest runs that are added up in order. Longer ones go in pieces, which keeps rounding errors small.
    RUN_LIMIT = 256 * LANES
    ROW_LIMIT = 64

cdef enum:  # further kinds: the two parts of SUM_OF_EXPONENTIALS, where adding them would round the smaller away
    MATCHES = 100  # how many elements equal the centre
    OTHER_EXPONENTIALS


cdef inline lanes identity(int kind, lanes* memory) noexcept nogil:
    if kind == Reduction.MAXIMUM or kind == Reduction.MINIMUM:
        return extreme(memory, kind == Reduction.MINIMUM)
    return constant(memory, 1 if kind == Reduction.PRODUCT else 0)


cdef inline lanes merge(int kind, lanes a, lanes b) noexcept nogil:
    """Joins two partial results."""
    if kind == Reduction.MAXIMUM:
        return greater_of(a, b)
    if kind == Reduction.MINIMUM:
        return lesser_of(a, b)
    return a * b if kind == Reduction.PRODUCT else a + b


cdef inline lanes absorb(int kind, lanes partial, lanes x, lanes centre) noexcept nogil:
    if kind == Reduction.SUM_OF_MAGNITUDES:
        return partial + magnitude(x)
    if kind == Reduction.SUM_OF_SQUARES:
        return partial + x * x
    if kind == Reduction.VARIANCE:
        return partial + (x - centre) * (x - centre)
    if kind == Reduction.SUM_OF_EXPONENTIALS:
        return partial + exponential(x - centre)
    if kind == MATCHES:
        return if_zero(x - centre, partial + constant(&x, 1), partial)
    if kind == OTHER_EXPONENTIALS:
        return if_zero(x - centre, partial, partial + exponential(x - centre))
    return merge(kind, partial, x)


cdef inline lanes merge_lanes(int kind, lanes x) noexcept nogil:
    """Leaves the result in every lane."""
    cdef int step
    if lanes is vf:
        for step in range(4):
            if (1 << step) < LANES:
                x = merge(kind, x, exchange(x, 1 << step))
    return x


cdef inline lanes fold_run(int kind, lanes* x, Py_ssize_t count, lanes centre) noexcept nogil:
    """Folds contiguous elements into every lane of the result."""
    cdef Py_ssize_t index = 0, width = lane_count(x)
    cdef lanes a = identity(kind, x), b = a, c = a, d = a
    if count >= 4 * width:
        while index + 4 * width <= count:
            a = absorb(kind, a, get(x, index, LANES), centre)
            b = absorb(kind, b, get(x, index + width, LANES), centre)
            c = absorb(kind, c, get(x, index + 2 * width, LANES), centre)
            d = absorb(kind, d, get(x, index + 3 * width, LANES), centre)
            index += 4 * width
        a = merge(kind, merge(kind, a, b), merge(kind, c, d))
    while index + width <= count:
        a = absorb(kind, a, get(x, index, LANES), centre)
        index += width
    if index < count:
        a = first_lanes(absorb(kind, a, get(x, index, count - index), centre), count - index, a)
    return merge_lanes(kind, a)


cdef inline void fold_vectors(int kind, lanes* result, bint resumes, lanes* x, Py_ssize_t row_stride, Py_ssize_t rows,
                              lanes* centres, Py_ssize_t column, int vectors, Py_ssize_t count) noexcept nogil:
    """Even and odd rows go in two chains, because one would wait on its own latency. They do for any number of
    `vectors`, so that equal columns give equal results wherever they lie."""
    cdef Py_ssize_t row, start, width = lane_count(x)
    cdef lanes even[4]
    cdef lanes odd[4]
    cdef lanes centre[4]
    cdef int part
    for part in range(vectors):
        even[part] = identity(kind, x)
        odd[part] = get(result, column + part * width, count) if resumes else even[part]
        centre[part] = get(centres, column + part * width, count) if kind >= Reduction.VARIANCE else even[part]
    for row in range(rows // 2):
        for part in range(vectors):
            start = 2 * row * row_stride + column + part * width
            even[part] = absorb(kind, even[part], get(x, start, count), centre[part])
            odd[part] = absorb(kind, odd[part], get(x, start + row_stride, count), centre[part])
    for part in range(vectors):
        if rows % 2:
            start = (rows - 1) * row_stride + column + part * width
            even[part] = absorb(kind, even[part], get(x, start, count), centre[part])
        put(result, column + part * width, merge(kind, even[part], odd[part]), count)


cdef inline void fold_columns(int kind, lanes* result, bint resumes, lanes* x, Py_ssize_t row_stride, Py_ssize_t rows,
                              Py_ssize_t columns, lanes* centres) noexcept nogil:
    """Folds each column of a matrix into `result`; onto what is there if it `resumes`. Most kinds need no centres."""
    cdef Py_ssize_t column = 0, width = lane_count(x)
    while column + 4 * width <= columns:
        fold_vectors(kind, result, resumes, x, row_stride, rows, centres, column, 4, LANES)
        column += 4 * width
    while column < columns:
        fold_vectors(kind, result, resumes, x, row_stride, rows, centres, column, 1, columns - column)
        column += width


cdef inline void divide(lanes* target, lanes* source, Py_ssize_t count, lanes divisor) noexcept nogil:
    cdef Py_ssize_t index = 0
    while index < count:
        put(target, index, <lanes>(get(source, index, count - index) / divisor), count - index)
        index += lane_count(source)
