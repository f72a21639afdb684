"""The float32 tile: the one matrix product behind dense, convolution, attention and recurrent kernels.

Each sum runs along the depth in order, so its bits do not depend on how rows and columns are divided up.
"""
from libc.string cimport memset

from bbrt.kernels.base.kernel cimport ceiling_divide
from bbrt.kernels.tensors.movement cimport copy_matrix
from bbrt.kernels.base.simd cimport ACCUMULATORS
from bbrt.kernels.products.tiling cimport FLOATS, MAX_VECTORS, tiles_of_any_size


cdef enum:
    CHUNK_FLOATS = 4096 * (1 + LANES // 16)  # of weights: they stay in the first-level cache for all rows


cdef void run_tiles(const Product* product, Chunk* chunk, Py_ssize_t count, Py_ssize_t rows) noexcept nogil:
    tiles_of_any_size(product, chunk, count, rows, FLOATS)


cdef void start_product(Product* product) noexcept nogil:
    """Sets the defaults: float32, one segment, and no bias, addend or activation."""
    memset(product, 0, sizeof(Product))
    product.run_tiles = run_tiles
    product.segments = 1


cdef void multiply(const Product* product) noexcept nogil:
    """Fastest when the rows' data fits the second-level cache. The weights may stream from memory."""
    cdef Py_ssize_t rows = product.row_count, depth = product.depth
    cdef int tiles = (<int>rows + TILE_ROWS - 1) // TILE_ROWS
    cdef int height, taller, widest, shares, chunk_steps, chunk_segments = 1
    cdef Py_ssize_t vectors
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
        chunk_steps = ceiling_divide(depth, ceiling_divide(depth, chunk_steps * 3 // 2))
    else:
        chunk_segments = chunk_steps * 3 // 2 // max(<int>depth, 1)
    shares = 1 if tiles == 1 else 2 if tiles < 4 else 4 if tiles < 8 else 8  # of the next chunk, to prefetch
    chunk.ahead_step = PANEL * sizeof(float) // shares
    chunk.column = 0
    while chunk.column < product.columns:
        vectors = ceiling_divide(product.columns - chunk.column, LANES)
        if vectors == 5 and LANES == PANEL:  # a tile of one vector is slow, but each must start a panel
            vectors = 3
        chunk.vectors = vectors = widest if vectors >= widest else min(vectors, 4)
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
                chunk.ahead = <const char*>(chunk.weights + 16 * PANEL)
            elif chunk.is_last:
                chunk.ahead = <const char*>(group + ceiling_divide(vectors, PANEL_VECTORS) * product.panel_stride)
            else:
                chunk.ahead = <const char*>(chunk.weights + chunk.segments * chunk.steps * PANEL)
            chunk.ahead_share = chunk.segments * chunk.steps * chunk.ahead_step
            chunk.last_ahead = chunk.ahead + (shares - 1) * chunk.ahead_share
            chunk.row = chunk.upcoming_lines = 0
            if product.upcoming != NULL and product.upcoming.count:
                chunk.upcoming_lines = 1 + <Py_ssize_t>(
                    product.upcoming.pace * (chunk.segments * chunk.steps * vectors * LANES * (height + (taller > 0))))
            if taller:
                product.run_tiles(product, &chunk, taller, height + 1)
            product.run_tiles(product, &chunk, tiles - taller, height)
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
