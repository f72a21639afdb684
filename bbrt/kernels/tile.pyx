"""The float32 tile: the one matrix product behind dense, convolution, attention and recurrent kernels.

Each sum runs along the depth in order, so its bits do not depend on how rows and columns are divided up.
"""
from libc.math cimport INFINITY
from libc.string cimport memset

from bbrt.kernels.kernel cimport ceiling_divide
from bbrt.kernels.movement cimport copy_matrix
from bbrt.kernels.simd cimport (
    ACCUMULATORS, LANES, clamp, load, load_part, prefetch, splat, store, store_part, vf,
)


cdef enum:
    PANEL_VECTORS = PANEL // LANES
    MAX_VECTORS = 8
    UNROLL = 4
    CHUNK_FLOATS = 4096 * (1 + LANES // 16)  # of weights: they stay in the first-level cache for all rows

cdef struct Chunk:  # some segments, or part of one, against a few vectors' worth of columns
    const float* weights
    Py_ssize_t first_segment
    Py_ssize_t segments
    Py_ssize_t first_step
    Py_ssize_t steps
    Py_ssize_t column
    Py_ssize_t last_lanes  # columns in the last vector
    bint is_first
    bint is_last
    const char* ahead  # this tile's share of the next chunk, which it prefetches
    Py_ssize_t ahead_step


cdef inline Py_ssize_t weight_offset(int vector, Py_ssize_t panel_stride) noexcept nogil:
    return vector // PANEL_VECTORS * panel_stride + vector % PANEL_VECTORS * LANES


cdef inline void accumulate(vf* sums, const float** sources, const float* weights, Py_ssize_t panel_stride,
                            Py_ssize_t step, int rows, int vectors) noexcept nogil:
    cdef int row, vector
    cdef vf x
    for row in range(rows):
        x = splat(sources[row][step])
        for vector in range(vectors):
            sums[row * vectors + vector] += x * load(weights + weight_offset(vector, panel_stride))


cdef inline vf load_columns(const float* row, int vector, int vectors, Py_ssize_t last_lanes) noexcept nogil:
    if vector == vectors - 1 and last_lanes < LANES:
        return load_part(row + vector * LANES, last_lanes)
    return load(row + vector * LANES)


cdef inline void tile(const Product* product, const Chunk* chunk, Py_ssize_t first_row, int rows,
                      int vectors) noexcept nogil:
    cdef vf sums[24]
    cdef const float* sources[6]
    cdef const float* weights = chunk.weights
    cdef const char* ahead = chunk.ahead
    cdef Py_ssize_t panel_stride = product.panel_stride, output_stride = product.output_stride
    cdef Py_ssize_t steps = chunk.steps, ahead_step = chunk.ahead_step, last_lanes = chunk.last_lanes, segment, step
    cdef float* output = product.output + first_row * output_stride + chunk.column
    cdef const float* addend
    cdef int row, vector, unrolled
    cdef vf low, high, start
    if rows > TILE_ROWS or rows * vectors > ACCUMULATORS:
        return
    if not chunk.is_first:
        for row in range(rows):
            for vector in range(vectors):
                sums[row * vectors + vector] = load_columns(output + row * output_stride, vector, vectors, last_lanes)
    else:
        for vector in range(vectors):
            start = splat(0) if product.bias == NULL else load(product.bias + chunk.column + vector * LANES)
            for row in range(rows):
                sums[row * vectors + vector] = start
        if product.addend != NULL:
            addend = product.addend + first_row * product.addend_stride + chunk.column
            for row in range(rows):
                for vector in range(vectors):
                    sums[row * vectors + vector] += load_columns(addend + row * product.addend_stride, vector, vectors,
                                                                 last_lanes)
    for segment in range(chunk.first_segment, chunk.first_segment + chunk.segments):
        for row in range(rows):
            sources[row] = product.rows[segment * product.row_count + first_row + row] + chunk.first_step
        step = 0
        while step + UNROLL <= steps:
            for vector in range((vectors + PANEL_VECTORS - 1) // PANEL_VECTORS):
                prefetch(ahead + vector * panel_stride * 4)
                prefetch(ahead + vector * panel_stride * 4 + 64)
            ahead += ahead_step
            for unrolled in range(UNROLL):
                accumulate(sums, sources, weights + unrolled * PANEL, panel_stride, step + unrolled, rows, vectors)
            weights += UNROLL * PANEL
            step += UNROLL
        while step < steps:
            accumulate(sums, sources, weights, panel_stride, step, rows, vectors)
            weights += PANEL
            step += 1
    if chunk.is_last and (product.low != -INFINITY or product.high != INFINITY):
        low, high = splat(product.low), splat(product.high)
        for row in range(rows):
            for vector in range(vectors):
                sums[row * vectors + vector] = clamp(sums[row * vectors + vector], low, high)
    for row in range(rows):
        for vector in range(vectors - 1):
            store(output + row * output_stride + vector * LANES, sums[row * vectors + vector])
    output += (vectors - 1) * LANES
    if last_lanes == LANES:
        for row in range(rows):
            store(output + row * output_stride, sums[row * vectors + vectors - 1])
    else:
        for row in range(rows):
            store_part(output + row * output_stride, sums[row * vectors + vectors - 1], last_lanes)


cdef inline void tile_of_any_height(const Product* product, const Chunk* chunk, Py_ssize_t first_row, Py_ssize_t rows,
                                    int vectors) noexcept nogil:
    if rows == 6:
        tile(product, chunk, first_row, 6, vectors)
    elif rows == 5:
        tile(product, chunk, first_row, 5, vectors)
    elif rows == 4:
        tile(product, chunk, first_row, 4, vectors)
    elif rows == 3:
        tile(product, chunk, first_row, 3, vectors)
    elif rows == 2:
        tile(product, chunk, first_row, 2, vectors)
    else:
        tile(product, chunk, first_row, 1, vectors)


cdef void run_tile(const Product* product, const Chunk* chunk, Py_ssize_t first_row, Py_ssize_t rows,
                   Py_ssize_t vectors) noexcept nogil:
    if vectors == 2:
        tile_of_any_height(product, chunk, first_row, rows, 2)
    elif vectors == 4:
        tile_of_any_height(product, chunk, first_row, rows, 4)
    elif vectors == 1:
        tile_of_any_height(product, chunk, first_row, rows, 1)
    elif vectors == 3:
        tile_of_any_height(product, chunk, first_row, rows, 3)
    else:
        tile(product, chunk, first_row, 1, MAX_VECTORS)


cdef void start_product(Product* product) noexcept nogil:
    """Sets the defaults: one segment, and no bias, addend or clamp."""
    memset(product, 0, sizeof(Product))
    product.segments = 1
    product.low, product.high = -INFINITY, INFINITY


cdef void multiply(const Product* product) noexcept nogil:
    """Fastest when the rows' data fits the second-level cache. The weights may stream from memory."""
    cdef Py_ssize_t rows = product.row_count, depth = product.depth
    cdef int tiles = (<int>rows + TILE_ROWS - 1) // TILE_ROWS
    cdef int height, taller, number, widest, chunk_steps, chunk_segments = 1
    cdef Py_ssize_t vectors, row, tile_rows, share
    cdef const float* group
    cdef Chunk chunk
    if rows == 0:
        return
    height, taller = <int>rows // tiles, <int>rows % tiles  # even heights keep the last tile efficient
    widest = MAX_VECTORS if rows == 1 else 4 if (height + (taller > 0)) * 4 <= ACCUMULATORS else 2
    chunk_steps = CHUNK_FLOATS // (widest * LANES)
    if tiles == 1:  # nothing is read twice
        chunk_steps, chunk_segments = depth, product.segments
    elif depth > chunk_steps:
        chunk_steps = ceiling_divide(depth, ceiling_divide(depth, chunk_steps * 3 // 2) * UNROLL) * UNROLL
    else:
        chunk_segments = chunk_steps * 3 // 2 // max(<int>depth, 1)
    chunk.ahead_step = 128 if tiles < 4 else 64 if tiles < 8 else 32
    chunk.column = 0
    while chunk.column < product.columns:
        vectors = ceiling_divide(product.columns - chunk.column, LANES)
        vectors = widest if vectors >= widest else min(vectors, 4)
        chunk.last_lanes = min(<Py_ssize_t>LANES, product.columns - chunk.column - (vectors - 1) * LANES)
        group = product.panels + chunk.column // PANEL * product.panel_stride
        chunk.weights = group
        chunk.first_segment = chunk.first_step = 0
        chunk.is_first, chunk.is_last = True, False
        while not chunk.is_last:
            chunk.segments = min(<Py_ssize_t>chunk_segments, product.segments - chunk.first_segment)
            chunk.steps = min(<Py_ssize_t>chunk_steps, depth - chunk.first_step)
            chunk.is_last = (chunk.first_step + chunk.steps == depth
                             and chunk.first_segment + chunk.segments == product.segments)
            if tiles == 1:
                chunk.ahead, chunk.ahead_step = <const char*>(chunk.weights + 16 * PANEL), UNROLL * PANEL * 4
            elif chunk.is_last:
                chunk.ahead = <const char*>(group + ceiling_divide(vectors, PANEL_VECTORS) * product.panel_stride)
            else:
                chunk.ahead = <const char*>(chunk.weights + chunk.segments * chunk.steps * PANEL)
            share = chunk.segments * (chunk.steps // UNROLL) * chunk.ahead_step
            row = 0
            for number in range(tiles):
                tile_rows = height + (number < taller)
                run_tile(product, &chunk, row, tile_rows, vectors)
                row += tile_rows
                if (number + 1) * chunk.ahead_step < UNROLL * PANEL * 4:
                    chunk.ahead += share
            chunk.weights += chunk.segments * chunk.steps * PANEL
            chunk.is_first = False
            chunk.first_step += chunk.steps
            if chunk.first_step == depth:
                chunk.first_step = 0
                chunk.first_segment += chunk.segments
        chunk.column += vectors * LANES


cdef void pack_panels(float* panels, const float* matrix, Py_ssize_t depth, Py_ssize_t columns,
                      Py_ssize_t depth_stride, Py_ssize_t column_stride) noexcept nogil:
    """Packs a matrix that is known only at run time, with a panel stride of depth * PANEL."""
    cdef Py_ssize_t panel, width
    cdef float* target
    for panel in range(ceiling_divide(columns, PANEL) if depth else 0):
        target = panels + panel * depth * PANEL
        width = min(<Py_ssize_t>PANEL, columns - panel * PANEL)
        if width < PANEL:
            memset(target, 0, depth * PANEL * sizeof(float))
        copy_matrix(<char*>target, PANEL, 1, <const char*>(matrix + panel * PANEL * column_stride), depth_stride,
                    column_stride, depth, width, sizeof(float))
