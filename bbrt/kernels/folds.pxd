"""The inner loops that reductions, softmax, normalisation and pooling share. Call them with a constant `kind`.

MEAN and VARIANCE are folded as sums, and left to the caller to divide.
"""
from bbrt.kernels.lanes cimport (
    constant, exponential, extreme, first_lanes, get, greater_of, if_zero, lane_count, lanes, lesser_of, magnitude, put,
)
from bbrt.kernels.simd cimport LANES, exchange, vf
from bbrt.reduction_kinds cimport Reduction


cdef enum:
    # The longest stretches that are added up in order. Longer ones go in pieces, which keeps rounding errors small.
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


cdef inline void fold_columns(int kind, lanes* result, bint resumes, lanes* x, Py_ssize_t row_stride, Py_ssize_t rows,
                              Py_ssize_t columns, lanes* centres) noexcept nogil:
    """Folds each column of a matrix into `result`; onto what is there if it `resumes`. Most kinds need no centres."""
    cdef Py_ssize_t row, count, column = 0, width = lane_count(x)
    cdef lanes sums[4]
    cdef lanes centre[4]
    cdef int part
    while column + 4 * width <= columns:
        for part in range(4):
            sums[part] = identity(kind, x)
            centre[part] = get(centres, column + part * width, LANES) if kind >= Reduction.VARIANCE else sums[part]
        for row in range(rows):
            for part in range(4):
                sums[part] = absorb(kind, sums[part], get(x, row * row_stride + column + part * width, LANES),
                                    centre[part])
        for part in range(4):
            if resumes:
                sums[part] = merge(kind, get(result, column + part * width, LANES), sums[part])
            put(result, column + part * width, sums[part], LANES)
        column += 4 * width
    while column < columns:
        count = columns - column
        sums[0] = identity(kind, x)
        sums[1] = get(result, column, count) if resumes else sums[0]
        centre[0] = get(centres, column, count) if kind >= Reduction.VARIANCE else sums[0]
        for row in range(rows // 2):  # two chains, because one would wait on its own latency
            for part in range(2):
                sums[part] = absorb(kind, sums[part], get(x, (2 * row + part) * row_stride + column, count), centre[0])
        if rows % 2:
            sums[0] = absorb(kind, sums[0], get(x, (rows - 1) * row_stride + column, count), centre[0])
        put(result, column, merge(kind, sums[0], sums[1]), count)
        column += width


cdef inline void divide(lanes* target, lanes* source, Py_ssize_t count, lanes divisor) noexcept nogil:
    cdef Py_ssize_t index = 0
    while index < count:
        put(target, index, <lanes>(get(source, index, count - index) / divisor), count - index)
        index += lane_count(source)
