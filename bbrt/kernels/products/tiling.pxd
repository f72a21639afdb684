"""The loops that keep a tile of sums in registers. Each tile family inlines them with its own arithmetic."""
from bbrt.kernels.products.activation cimport activate
from bbrt.kernels.base.small_types cimport BFLOAT_PARTS, BYTE_PARTS, dot_bfloats, dot_bytes, dot_small_bytes
from bbrt.kernels.base.simd cimport (
    ACCUMULATORS, LANES, bits_of, choose, from_bits, is_same, load, load_part, prefetch, splat, splat_integer, store,
    store_part, to_floats, vf, vi,
)
from bbrt.kernels.products.tile cimport PANEL, PANEL_VECTORS, TILE_ROWS, Chunk, Product
from bbrt.kernels.base.prefetch cimport fetch_lines


cdef enum:
    MAX_VECTORS = 8  # in a tile of one row: two multiply-add units with a latency of four need eight sums

cdef enum Arithmetic:
    FLOATS
    GAPPED_FLOATS
    BFLOATS
    BYTES  # from here on, sums are the bits of int32s
    SMALL_BYTES


cdef inline Py_ssize_t weight_offset(int vector, Py_ssize_t panel_stride) noexcept nogil:
    return vector // PANEL_VECTORS * panel_stride + vector % PANEL_VECTORS * LANES


cdef inline vf multiply_add(vf sums, const float* source, vf weights, int part, Arithmetic arithmetic) noexcept nogil:
    cdef vi word = splat_integer((<const int*>source)[0])
    if arithmetic == FLOATS:
        return sums + splat(source[0]) * weights
    if arithmetic == GAPPED_FLOATS:
        return sums + choose(is_same(bits_of(weights), splat_integer(0)), splat(0), splat(source[0])) * weights
    if arithmetic == BFLOATS:
        return dot_bfloats(sums, word, bits_of(weights), part)
    if arithmetic == BYTES:
        return from_bits(dot_bytes(bits_of(sums), word, bits_of(weights), part))
    return from_bits(dot_small_bytes(bits_of(sums), word, bits_of(weights)))


cdef inline void accumulate(vf* sums, const float** sources, const float* weights, Py_ssize_t panel_stride,
                            Py_ssize_t step, int rows, int vectors, Arithmetic arithmetic) noexcept nogil:
    cdef int part, row, vector
    cdef int parts = BYTE_PARTS if arithmetic == BYTES else BFLOAT_PARTS if arithmetic == BFLOATS else 1
    for part in range(parts):
        for row in range(rows):
            for vector in range(vectors):
                sums[row * vectors + vector] = multiply_add(
                    sums[row * vectors + vector], sources[row] + step,
                    load(weights + weight_offset(vector, panel_stride)), part, arithmetic)


cdef inline vf load_columns(const float* row, int vector, int vectors, Py_ssize_t last_lanes) noexcept nogil:
    if vector == vectors - 1 and last_lanes < LANES:
        return load_part(row + vector * LANES, last_lanes)
    return load(row + vector * LANES)


cdef inline void tile(const Product* product, const Chunk* chunk, int rows, int vectors,
                      Arithmetic arithmetic) noexcept nogil:
    cdef vf sums[24]
    cdef const float* sources[6]
    cdef const float* weights = chunk.weights
    cdef const char* ahead = chunk.ahead
    cdef Py_ssize_t first_row = chunk.row
    cdef Py_ssize_t panel_stride = product.panel_stride, output_stride = product.output_stride
    cdef Py_ssize_t steps = chunk.steps, ahead_step = chunk.ahead_step, last_lanes = chunk.last_lanes, segment, step
    cdef float* output = product.output + first_row * output_stride + chunk.column
    cdef const float* starts = <const float*>product.starts if arithmetic >= BYTES else product.bias
    cdef const float* addend
    cdef int row, vector
    cdef vf start, scale
    if not chunk.is_first:
        for row in range(rows):
            for vector in range(vectors):
                sums[row * vectors + vector] = load_columns(output + row * output_stride, vector, vectors, last_lanes)
    else:
        for vector in range(vectors):
            start = splat(0) if starts == NULL else load(starts + chunk.column + vector * LANES)
            for row in range(rows):
                sums[row * vectors + vector] = start
        if arithmetic < BYTES and product.addend != NULL:
            addend = product.addend + first_row * product.addend_stride + chunk.column
            for row in range(rows):
                for vector in range(vectors):
                    sums[row * vectors + vector] += load_columns(addend + row * product.addend_stride, vector, vectors,
                                                                 last_lanes)
    for segment in range(chunk.first_segment, chunk.first_segment + chunk.segments):
        for row in range(rows):
            sources[row] = product.rows[segment * product.row_count + first_row + row] + chunk.first_step
        for step in range(steps):  # not unrolled: GCC would spill sums
            for vector in range((vectors + PANEL_VECTORS - 1) // PANEL_VECTORS):
                prefetch(ahead + vector * panel_stride * 4)
            accumulate(sums, sources, weights, panel_stride, step, rows, vectors, arithmetic)
            ahead += ahead_step
            weights += PANEL
    if arithmetic >= BYTES and chunk.is_last and product.scales != NULL:
        for vector in range(vectors):
            scale = load(product.scales + chunk.column + vector * LANES)
            start = load(product.bias + chunk.column + vector * LANES)
            for row in range(rows):
                sums[row * vectors + vector] = to_floats(bits_of(sums[row * vectors + vector])) * scale + start
    if chunk.is_last and product.activation != NULL:
        activate(sums, rows * vectors, product.activation)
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


cdef inline void tiles(const Product* product, Chunk* chunk, Py_ssize_t count, int rows, int vectors,
                       Arithmetic arithmetic) noexcept nogil:
    """GCC keeps a tile's sums out of memory only inside a loop, where it unrolls early enough."""
    for _ in range(count if rows <= TILE_ROWS and rows * vectors <= ACCUMULATORS else 0):
        if chunk.prefetched_lines:
            fetch_lines(product.prefetcher, chunk.prefetched_lines)
        tile(product, chunk, rows, vectors, arithmetic)
        chunk.row += rows
        chunk.ahead = min(chunk.ahead + chunk.ahead_share, chunk.last_ahead)


cdef inline void tiles_of_any_height(const Product* product, Chunk* chunk, Py_ssize_t count, Py_ssize_t rows,
                                     int vectors, Arithmetic arithmetic) noexcept nogil:
    if rows == 6:
        tiles(product, chunk, count, 6, vectors, arithmetic)
    elif rows == 5:
        tiles(product, chunk, count, 5, vectors, arithmetic)
    elif rows == 4:
        tiles(product, chunk, count, 4, vectors, arithmetic)
    elif rows == 3:
        tiles(product, chunk, count, 3, vectors, arithmetic)
    elif rows == 2:
        tiles(product, chunk, count, 2, vectors, arithmetic)
    else:
        tiles(product, chunk, count, 1, vectors, arithmetic)


cdef inline void tiles_of_any_size(const Product* product, Chunk* chunk, Py_ssize_t count, Py_ssize_t rows,
                                   Arithmetic arithmetic) noexcept nogil:
    if chunk.vectors == 2:
        tiles_of_any_height(product, chunk, count, rows, 2, arithmetic)
    elif chunk.vectors == 4:
        tiles_of_any_height(product, chunk, count, rows, 4, arithmetic)
    elif chunk.vectors == 1:
        tiles_of_any_height(product, chunk, count, rows, 1, arithmetic)
    elif chunk.vectors == 3:
        tiles_of_any_height(product, chunk, count, rows, 3, arithmetic)
    else:
        tiles(product, chunk, count, 1, MAX_VECTORS, arithmetic)
