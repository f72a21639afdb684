"""The float32 tile: the one matrix product behind dense, convolution, attention and recurrent kernels.

Each sum runs along the depth in order, so its bits do not depend on how rows and columns are divided up.
"""
from libc.string cimport memset

from bbrt.kernels.base.kernel cimport ceiling_divide
from bbrt.kernels.tensors.movement cimport copy_matrix
from bbrt.kernels.base.simd cimport ACCUMULATORS
from bbrt.kernels.products.tiling cimport FLOATS, MAX_VECTORS, tiles_of_any_size


cdef enum:
    # The most weights in a chunk, which stay in the first-level cache for all rows: 24 KB, or 48 KB with AVX-512.
    CHUNK_FLOATS = 6144 * (1 + LANES // 16)
    STEPS_AHEAD = 16  # a lone tile fetches its own weights, this many cache lines before it needs them

cdef struct Cuts:  # how one product is divided
    int tiles   # of rows
    int height  # of most of them
    int taller  # how many have one row more
    int tallest
    int widest  # in vectors
    int shares
    Py_ssize_t segments  # a chunk is this many whole segments,
    Py_ssize_t steps     # or this many steps of one


cdef void run_tiles(const Product* product, Chunk* chunk, Py_ssize_t count, Py_ssize_t rows) noexcept nogil:
    tiles_of_any_size(product, chunk, count, rows, FLOATS)


cdef void start_product(Product* product) noexcept nogil:
    """Sets the defaults: float32, one segment, and no bias, addend or activation."""
    memset(product, 0, sizeof(Product))
    product.run_tiles = run_tiles
    product.segments = 1


cdef inline int widest_tile(Py_ssize_t rows, int height) noexcept nogil:
    """In vectors: as many as the registers hold sums for, since each element of a row is then used most often."""
    if rows == 1:
        return MAX_VECTORS
    return 4 if height * 4 <= ACCUMULATORS else 2


cdef inline Py_ssize_t tile_vectors(Py_ssize_t columns_left, int widest) noexcept nogil:
    """Tiles exist of one to four vectors, and of MAX_VECTORS."""
    cdef Py_ssize_t vectors = ceiling_divide(columns_left, LANES)
    if vectors == 5 and LANES == PANEL:  # a tile of one vector is slow, but each must start a panel
        vectors = 3
    return widest if vectors >= widest else min(vectors, 4)


cdef inline int prefetch_shares(int tiles) noexcept nogil:
    """How many tiles share the fetching of the next chunk. It is a power of two, so that it divides a cache line."""
    if tiles >= 8:
        return 8
    if tiles >= 4:
        return 4
    return 2 if tiles >= 2 else 1


cdef inline Cuts choose_cuts(const Product* product) noexcept nogil:
    cdef int rows = <int>product.row_count, most_steps
    cdef Cuts cuts
    cuts.tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    cuts.height, cuts.taller = rows // cuts.tiles, rows % cuts.tiles  # even heights keep the last tile efficient
    cuts.tallest = cuts.height + (cuts.taller > 0)
    cuts.widest = widest_tile(rows, cuts.tallest)
    cuts.shares = prefetch_shares(cuts.tiles)
    most_steps = CHUNK_FLOATS // (cuts.widest * LANES)
    if cuts.tiles == 1:  # no weight is read twice, so none need stay in the cache
        cuts.segments, cuts.steps = product.segments, product.depth
    elif product.depth > most_steps:  # equal parts, so that none is too short to repay loading and storing its sums
        cuts.segments, cuts.steps = 1, ceiling_divide(product.depth, ceiling_divide(product.depth, most_steps))
    else:
        cuts.segments, cuts.steps = most_steps // max(<int>product.depth, 1), product.depth
    return cuts


cdef inline void plan_prefetch(Chunk* chunk, const Product* product, const Cuts* cuts,
                               const float* first_weights) noexcept nogil:
    """Aims the tiles at the weights that come next, and gives each its share of what the caller will need."""
    cdef Py_ssize_t steps = chunk.segments * chunk.steps
    if cuts.tiles == 1:
        chunk.ahead = <const char*>(chunk.weights + STEPS_AHEAD * PANEL)
    elif chunk.is_last and product.ends_panels and chunk.column + 2 * chunk.vectors * LANES > product.columns:
        chunk.ahead = <const char*>chunk.weights  # a prefetch from an unmapped page walks the page tables every time
    elif chunk.is_last:
        chunk.ahead = <const char*>(first_weights + ceiling_divide(chunk.vectors, PANEL_VECTORS) * product.panel_stride)
    else:
        chunk.ahead = <const char*>(chunk.weights + steps * PANEL)
    chunk.ahead_share = steps * chunk.ahead_step
    chunk.last_ahead = chunk.ahead + (cuts.shares - 1) * chunk.ahead_share
    chunk.prefetched_lines = 0
    if product.prefetcher != NULL and product.prefetcher.count:
        chunk.prefetched_lines = 1 + <Py_ssize_t>(
            product.prefetcher.pace * (steps * chunk.vectors * LANES * cuts.tallest))


cdef inline void multiply_columns(const Product* product, const Cuts* cuts, Chunk* chunk) noexcept nogil:
    """Takes the chunk's columns through the whole depth. Every tile of rows uses a chunk before the next is read."""
    cdef const float* first_weights = product.panels + chunk.column // PANEL * product.panel_stride
    chunk.weights = first_weights
    chunk.first_segment = chunk.first_step = 0
    chunk.is_first, chunk.is_last = True, False
    while not chunk.is_last:
        chunk.segments = min(cuts.segments, product.segments - chunk.first_segment)
        chunk.steps = min(cuts.steps, product.depth - chunk.first_step)
        chunk.is_last = (chunk.first_step + chunk.steps == product.depth
                         and chunk.first_segment + chunk.segments == product.segments)
        plan_prefetch(chunk, product, cuts, first_weights)
        chunk.row = 0
        if cuts.taller:
            product.run_tiles(product, chunk, cuts.taller, cuts.tallest)
        product.run_tiles(product, chunk, cuts.tiles - cuts.taller, cuts.height)
        chunk.weights += chunk.segments * chunk.steps * PANEL
        chunk.is_first = False
        chunk.first_step += chunk.steps
        if chunk.first_step == product.depth:
            chunk.first_step = 0
            chunk.first_segment += chunk.segments


cdef void multiply(const Product* product) noexcept nogil:
    """Fastest when the rows' data fits the second-level cache. The weights may stream from memory."""
    cdef Cuts cuts
    cdef Chunk chunk
    if product.row_count == 0:
        return
    cuts = choose_cuts(product)
    chunk.ahead_step = PANEL * sizeof(float) // cuts.shares
    chunk.column = 0
    while chunk.column < product.columns:
        chunk.vectors = tile_vectors(product.columns - chunk.column, cuts.widest)
        chunk.last_lanes = min(<Py_ssize_t>LANES, product.columns - chunk.column - (chunk.vectors - 1) * LANES)
        multiply_columns(product, &cuts, &chunk)
        chunk.column += chunk.vectors * LANES


cdef void pack_panels(float* panels, const float* matrix, Py_ssize_t depth, Py_ssize_t columns,
                      Py_ssize_t depth_stride, Py_ssize_t column_stride) noexcept nogil:
    """Packs a matrix that is known only at run time, with a panel stride of depth * PANEL."""
    cdef Py_ssize_t panel, width
    cdef float* target
    if depth == 0:
        return
    for panel in range(ceiling_divide(columns, PANEL)):
        target = panels + panel * depth * PANEL
        width = min(<Py_ssize_t>PANEL, columns - panel * PANEL)
        if width < PANEL:
            memset(target, 0, depth * PANEL * sizeof(float))
        copy_matrix(<char*>target, PANEL, 1, <const char*>(matrix + panel * PANEL * column_stride), depth_stride,
                    column_stride, depth, width, sizeof(float))
