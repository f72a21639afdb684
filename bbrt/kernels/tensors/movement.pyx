"""Strided copies, specialised on the element's size."""
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from bbrt._kernels cimport Contract, declare, plan_nest
from bbrt.kernels.base.kernel cimport (
    MAX_NESTED, MAX_RANK, REPEATED, Call, Failure, Nest, advance, borrow, ceiling_divide, int64s, locate, mismatch, raw,
)
from bbrt.kernels.base.simd cimport (
    LANES, lane_numbers, load, load_part, shuffle, splat_integer, store, store_part, vf, vi,
)


cdef enum:
    TASK_ELEMENTS = 8192  # a few microseconds of work, which repays finding where a task starts
    BAND = 32  # rows or columns of a transpose that are worked on together, to use whole cache lines
    WOVEN = 4  # so few planes, such as an image's colours, are interleaved without squares
    FEW_ELEMENTS = 64  # a call of copy_matrix costs about as much as moving these

cdef struct SizeParameters:
    int64_t count
    int64_t sizes[REPEATED]

cdef struct Copy:
    Nest nest  # over blocks: each is `rows` by `columns` elements, or what is left
    Py_ssize_t rows
    Py_ssize_t columns
    Py_ssize_t total_rows
    Py_ssize_t total_columns
    Py_ssize_t row_strides[2]
    Py_ssize_t column_strides[2]
    bint same_strides


cdef inline void transpose_square(float* target, Py_ssize_t target_stride, const float* source,
                                  Py_ssize_t source_stride, int height, int width) noexcept nogil:
    """Fills up to LANES by LANES of the target. Each round swaps one bit of the row number with that of the lane."""
    cdef vf rows[LANES]
    cdef vf upper
    cdef vi low, high, crossing
    cdef const float* start
    cdef int step, row
    for row in range(LANES):
        start = source + min(row, width - 1) * source_stride
        rows[row] = load(start) if height == LANES else load_part(start, height)
    for step in range(4):
        if (1 << step) < LANES:
            crossing = (lane_numbers() >> splat_integer(step)) & splat_integer(1)
            low = lane_numbers() + crossing * splat_integer(LANES - (1 << step))
            high = low + splat_integer(1 << step)
            for row in range(LANES):
                if not row & (1 << step):
                    upper = rows[row]
                    rows[row] = shuffle(upper, rows[row + (1 << step)], low)
                    rows[row + (1 << step)] = shuffle(upper, rows[row + (1 << step)], high)
    for row in range(LANES):
        if row < height:
            store_part(target + row * target_stride, rows[row], width)


cdef inline void weave(raw* target, raw* source, Py_ssize_t stride, Py_ssize_t length, int count,
                       bint joins) noexcept nogil:
    """Interleaves a constant `count` of planes that lie `stride` apart, or parts them. The C compiler vectorises it."""
    cdef raw[::1] woven = borrow(target if joins else source, length * count)
    cdef raw[::1] planes = borrow(source if joins else target, (count - 1) * stride + length)
    cdef Py_ssize_t index
    cdef int plane
    for index in range(length):
        for plane in range(count):
            if joins:
                woven[index * count + plane] = planes[plane * stride + index]
            else:
                planes[plane * stride + index] = woven[index * count + plane]


cdef inline void weave_few(raw* target, raw* source, Py_ssize_t stride, Py_ssize_t length, Py_ssize_t count,
                           bint joins) noexcept nogil:
    if count == 2:
        weave(target, source, stride, length, 2, joins)
    elif count == 3:
        weave(target, source, stride, length, 3, joins)
    else:
        weave(target, source, stride, length, 4, joins)


cdef void copy_elements(raw* target_data, Py_ssize_t target_row_stride, Py_ssize_t target_column_stride,
                        raw* source_data, Py_ssize_t source_row_stride, Py_ssize_t source_column_stride,
                        Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    cdef raw[::1] target = borrow(
        target_data, (rows - 1) * target_row_stride + (columns - 1) * target_column_stride + 1)
    cdef raw[::1] source = borrow(
        source_data, (rows - 1) * source_row_stride + (columns - 1) * source_column_stride + 1)
    cdef Py_ssize_t row, column
    cdef raw value
    if target_column_stride == 1 and source_column_stride == 0:
        for row in range(rows):
            value = source[row * source_row_stride]
            for column in range(columns):
                target[row * target_row_stride + column] = value
    elif target_column_stride == source_row_stride == 1 and 2 <= columns == target_row_stride <= WOVEN:
        weave_few(target_data, source_data, source_column_stride, rows, columns, True)
    elif target_column_stride == source_row_stride == 1 and 2 <= rows == source_column_stride <= WOVEN:
        weave_few(target_data, source_data, target_row_stride, columns, rows, False)
    elif columns < 8 and rows > columns:
        for column in range(columns):
            for row in range(rows):
                target[row * target_row_stride + column * target_column_stride] = (
                    source[row * source_row_stride + column * source_column_stride])
    else:
        for row in range(rows):
            for column in range(columns):
                target[row * target_row_stride + column * target_column_stride] = (
                    source[row * source_row_stride + column * source_column_stride])


cdef void transpose_floats(float* target, Py_ssize_t target_stride, const float* source, Py_ssize_t source_stride,
                           Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    """Rows and columns are the target's. The last squares overlap those before them."""
    cdef Py_ssize_t row, column, row_square, column_square
    cdef int height = min(rows, <Py_ssize_t>LANES), width = min(columns, <Py_ssize_t>LANES)
    cdef float* corner
    for row_square in range(ceiling_divide(rows, LANES)):
        row = min(row_square * LANES, rows - height)
        for column_square in range(ceiling_divide(columns, LANES)):
            column = min(column_square * LANES, columns - width)
            corner = target + row * target_stride + column
            if height == width == LANES:
                transpose_square(corner, target_stride, source + column * source_stride + row, source_stride, LANES,
                                 LANES)
            else:
                transpose_square(corner, target_stride, source + column * source_stride + row, source_stride, height,
                                 width)


cdef void copy_matrix(char* target, Py_ssize_t target_row_stride, Py_ssize_t target_column_stride, const char* source,
                      Py_ssize_t source_row_stride, Py_ssize_t source_column_stride, Py_ssize_t rows,
                      Py_ssize_t columns, int itemsize) noexcept nogil:
    """Copies rows by columns elements of `itemsize` bytes. Strides count elements."""
    cdef Py_ssize_t row, vector, whole = columns // LANES
    cdef float* target_row
    cdef const float* source_row
    # From a quarter full, a square of shuffles beats moving its elements one by one.
    cdef bint fills_squares = itemsize == 4 and 4 * min(rows, LANES) * min(columns, LANES) >= LANES * LANES
    fills_squares &= min(rows, columns) >= WOVEN
    if target_column_stride == 1 and source_column_stride == 1 and itemsize == 4 and 4 <= columns <= 256:
        for row in range(rows):
            target_row = <float*>target + row * target_row_stride
            source_row = <const float*>source + row * source_row_stride
            if whole == 0:
                store_part(target_row, load_part(source_row, columns), columns)
                continue
            for vector in range(ceiling_divide(columns, LANES)):
                store(target_row + min(vector * LANES, columns - LANES),
                      load(source_row + min(vector * LANES, columns - LANES)))
    elif target_column_stride == 1 and source_column_stride == 1 and columns >= 8:
        for row in range(rows):
            memcpy(target + row * target_row_stride * itemsize, source + row * source_row_stride * itemsize,
                   columns * itemsize)
    elif fills_squares and target_column_stride == source_row_stride == 1 < source_column_stride:
        transpose_floats(<float*>target, target_row_stride, <const float*>source, source_column_stride, rows, columns)
    elif fills_squares and target_row_stride == source_column_stride == 1:
        transpose_floats(<float*>target, target_column_stride, <const float*>source, source_row_stride, columns, rows)
    elif itemsize == 4:
        copy_elements(<uint32_t*>target, target_row_stride, target_column_stride, <uint32_t*>source, source_row_stride,
                      source_column_stride, rows, columns)
    elif itemsize == 1:
        copy_elements(<uint8_t*>target, target_row_stride, target_column_stride, <uint8_t*>source, source_row_stride,
                      source_column_stride, rows, columns)
    elif itemsize == 2:
        copy_elements(<uint16_t*>target, target_row_stride, target_column_stride, <uint16_t*>source, source_row_stride,
                      source_column_stride, rows, columns)
    else:
        whole = itemsize // 8  # complex128 moves as two halves
        for vector in range(whole):
            copy_elements(<uint64_t*>target + vector, target_row_stride * whole, target_column_stride * whole,
                          <uint64_t*>source + vector, source_row_stride * whole, source_column_stride * whole, rows,
                          columns)


cdef int take_axis(Nest* nest, int axis, Py_ssize_t* size, Py_ssize_t* strides) noexcept nogil:
    """Moves an axis to the end of the nest, and notes its size and strides."""
    cdef int later
    size[0], strides[0], strides[1] = nest.shape[axis], nest.strides[axis][0], nest.strides[axis][1]
    for later in range(axis + 1, nest.rank):
        nest.shape[later - 1] = nest.shape[later]
        nest.strides[later - 1][0], nest.strides[later - 1][1] = nest.strides[later][0], nest.strides[later][1]
    nest.rank -= 1
    return 0


cdef int tightest_axis(const Nest* nest, int operand) noexcept nogil:
    cdef int axis, best = nest.rank - 1
    for axis in range(nest.rank):
        if 0 < nest.strides[axis][operand] < nest.strides[best][operand]:
            best = axis
    return best


cdef int longest_axis(const Nest* nest) noexcept nogil:
    cdef int axis, best = 0
    for axis in range(nest.rank):
        if nest.shape[axis] >= nest.shape[best]:
            best = axis
    return best


cdef void add_block_axis(Nest* nest, Py_ssize_t size, Py_ssize_t block, const Py_ssize_t* strides) noexcept nogil:
    nest.shape[nest.rank] = ceiling_divide(size, block)
    nest.strides[nest.rank][0], nest.strides[nest.rank][1] = strides[0] * block, strides[1] * block
    nest.rank += 1


cdef Failure prepare_copy(Call* call) noexcept nogil:
    """Columns are the target's tightest axis and rows the source's tightest other one, so both sides stream."""
    cdef Copy* plan = <Copy*>call.plan
    cdef Nest* nest = &plan.nest
    cdef int axis
    if not plan_nest(nest, call.operands, 2, 0):
        return mismatch()
    if nest.size == 0:
        call.tasks = 0
        return NULL
    plan.same_strides = True
    for axis in range(nest.rank):
        plan.same_strides &= nest.strides[axis][0] == nest.strides[axis][1]
    take_axis(nest, tightest_axis(nest, 1), &plan.total_columns, plan.column_strides)
    plan.total_rows, plan.row_strides[0], plan.row_strides[1] = 1, 0, 0
    if nest.rank:
        axis = tightest_axis(nest, 0)
        if nest.shape[axis] * plan.total_columns < FEW_ELEMENTS:
            axis = longest_axis(nest)
        take_axis(nest, axis, &plan.total_rows, plan.row_strides)
    plan.columns = min(plan.total_columns, <Py_ssize_t>TASK_ELEMENTS)
    if plan.column_strides[0] > plan.row_strides[0] > 0:
        plan.columns = min(plan.columns, TASK_ELEMENTS // min(plan.total_rows, <Py_ssize_t>BAND) // 4)
        call.nanoseconds = 20 + nest.size * 0.4
    plan.rows = ceiling_divide(TASK_ELEMENTS, plan.columns)
    add_block_axis(nest, plan.total_rows, plan.rows, plan.row_strides)
    add_block_axis(nest, plan.total_columns, plan.columns, plan.column_strides)
    for axis in range(nest.rank):
        call.tasks *= nest.shape[axis]
    return NULL


cdef Failure run_copy(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Copy* plan = <Copy*>call.plan
    cdef int itemsize = call.outputs.itemsize, last = plan.nest.rank - 1
    cdef Py_ssize_t index[MAX_RANK]
    cdef Py_ssize_t offsets[MAX_NESTED]
    if plan.same_strides and call.operands.data == call.outputs.data:  # a stream's cache is already in place
        return NULL
    locate(&plan.nest, begin, index, offsets)
    for _ in range(end - begin):
        copy_matrix(call.outputs.data + offsets[1] * itemsize, plan.row_strides[1], plan.column_strides[1],
                    call.operands.data + offsets[0] * itemsize, plan.row_strides[0], plan.column_strides[0],
                    min(plan.rows, plan.total_rows - index[last - 1] * plan.rows),
                    min(plan.columns, plan.total_columns - index[last] * plan.columns), itemsize)
        advance(&plan.nest, last, 1, index, offsets)
    return NULL


cdef Failure prepare_sizes(Call* call) noexcept nogil:
    return NULL if call.outputs.size == (<SizeParameters*>call.parameters).count else mismatch()


cdef Failure run_sizes(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    """Writes the parameters out as a tensor, for shapes that are used as data."""
    cdef const SizeParameters* parameters = <SizeParameters*>call.parameters
    cdef int64_t[::1] target = int64s(call.outputs)
    cdef int index
    for index in range(parameters.count):
        target[index] = parameters.sizes[index]
    return NULL


cdef SizeParameters SIZE_PARAMETERS
declare("movement.copy", prepare_copy, run_copy, sizeof(Copy), Contract(inputs="any:strided", outputs="same:strided"))
declare("movement.sizes", prepare_sizes, run_sizes, 0, Contract(outputs="int64:dense", parameters=SIZE_PARAMETERS))
