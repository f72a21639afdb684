"""Float rows times weights that stay small in memory: 16-bit floats, or integers of 2, 4 or 8 bits scaled by block.

Weights are [panel, block, line, PANEL] words. A block of integers starts with a line of float32 scales and, if it has
zero points, a line of float32 offsets: a weight is integer * scale + offset. Each further line holds a column's next
32 / bits integers, lowest bits first, each stored plus 2**(bits - 1). A line of float16s holds two steps of the depth,
one after the other. A word of bfloat16s holds two steps of one column, the first in its low half.

A few rows decode the weights in registers. More rows share chunks that are decoded for the float32 tile.
"""
from libc.stdint cimport int64_t, uintptr_t

from bbrt._kernels cimport declare
from bbrt.kernels.products.activation cimport ActivationParameters, activate
from bbrt.kernels.products.dense cimport Dense, prepare_rows, run
from bbrt.kernels.products.epilogue cimport MAX_BLOCK_ROWS, ProductInputs, product_contract, product_rules
from bbrt.kernels.base.kernel cimport Call, Failure, Operand, ceiling_divide, last_size, mismatch
from bbrt.kernels.base.small_types cimport load_float16, centred_field
from bbrt.kernels.base.simd cimport (
    ACCUMULATORS, LANES, bits_of, from_bits, load, load_part, prefetch, splat, splat_integer, store, store_part,
    sum_lanes, vf,
)
from bbrt.kernels.products.tile cimport PANEL, PANEL_VECTORS, Product, multiply


cdef enum:
    BFLOATS = -16  # the `bits` of a bfloat16, which tell it from a float16
    FEW_ROWS = 4  # that share each decoded vector of weights
    VECTORS = 4   # of independent sums for each row, which hide a multiply-add's latency
    MAX_DIRECT_ROWS = 2 * FEW_ROWS  # decoding twice in registers still beats a trip through memory
    CHUNK_FLOATS = 6144  # 24 KB of decoded weights stay in the first-level cache
    # As wide as the tile and no wider, since each further chunk along the depth loads and stores the sums again.
    CHUNK_COLUMNS = PANEL * (1 + 3 * (LANES // PANEL))
    CHUNK_STEPS = CHUNK_FLOATS // CHUNK_COLUMNS  # a multiple of the steps in any line
    AHEAD = 16 * PANEL  # words: sixteen cache lines, as for a lone float32 tile

cdef struct Parameters:
    ActivationParameters activation
    int64_t bits    # of a weight
    int64_t header  # lines before a block's weights

cdef struct Weights:
    const float* panels
    Py_ssize_t panel_stride
    Py_ssize_t block_stride
    Py_ssize_t block_steps
    int header  # lines before a block's weights


cdef inline int fields_of(int bits) noexcept nogil:
    """How many steps of the depth a line holds."""
    return 2 if bits == BFLOATS else 32 // bits


cdef inline vf weight(const float* line, int lane, int field, int bits) noexcept nogil:
    """One step's weights from `lane` on, not yet scaled."""
    if bits == 16:
        return load_float16(<const char*>line + 2 * (field * PANEL + lane))
    if bits == BFLOATS and field == 0:
        return from_bits(bits_of(load(line + lane)) << splat_integer(16))
    if bits == BFLOATS:
        return from_bits(bits_of(load(line + lane)) & splat_integer(-0x10000))
    return centred_field(bits_of(load(line + lane)), field * bits, bits)


cdef inline vf sum_of(const float* x, Py_ssize_t count) noexcept nogil:
    cdef vf total = load_part(x, count % LANES)
    cdef Py_ssize_t index
    for index in range(count // LANES):
        total += load(x + count % LANES + index * LANES)
    return splat(sum_lanes(total))


cdef inline void accumulate(vf* sums, const float** sources, const float** panels, const int* lanes, Py_ssize_t line,
                            Py_ssize_t step, int field, int rows, int vectors, int bits) noexcept nogil:
    cdef int row, vector
    cdef vf weights
    for vector in range(vectors):
        weights = weight(panels[vector] + line, lanes[vector], field, bits)
        for row in range(rows):
            sums[row * vectors + vector] += splat(sources[row][step + field]) * weights


cdef inline void add_products(vf* totals, const float** sources, const Weights* weights, const float** panels,
                              const int* lanes, Py_ssize_t depth, int rows, int vectors, int bits) noexcept nogil:
    """Adds to totals[row, VECTORS]. Each block is summed unscaled."""
    cdef vf sums[FEW_ROWS * VECTORS]
    cdef Py_ssize_t step = 0, block = 0, first, last, line
    cdef int row, vector, field, fields = fields_of(bits)
    cdef vf scale, row_sum
    while step < depth:
        first, last, line = step, min(step + weights.block_steps, depth), block + weights.header * PANEL
        for vector in range(rows * vectors):
            sums[vector] = splat(0)
        for vector in range(vectors):
            prefetch(panels[vector] + block + AHEAD)
        while step + fields <= last:
            for vector in range(vectors):
                prefetch(panels[vector] + line + AHEAD)
            for field in range(fields):
                accumulate(sums, sources, panels, lanes, line, step, field, rows, vectors, bits)
            step += fields
            line += PANEL
        for field in range(last - step):
            accumulate(sums, sources, panels, lanes, line, step, field, rows, vectors, bits)
        for vector in range(vectors):
            scale = splat(1) if bits in (16, BFLOATS) else load(panels[vector] + block + lanes[vector])
            for row in range(rows):
                totals[row * VECTORS + vector] += sums[row * vectors + vector] * scale
        for row in range(rows if weights.header == 2 else 0):
            row_sum = sum_of(sources[row] + first, last - first)
            for vector in range(vectors):
                totals[row * VECTORS + vector] += row_sum * load(panels[vector] + block + PANEL + lanes[vector])
        step = last
        block += weights.block_stride


cdef inline void add_products_of_any_height(vf* totals, const float** sources, const Weights* weights,
                                            const float** panels, const int* lanes, Py_ssize_t depth, int rows,
                                            int bits) noexcept nogil:
    cdef int part, vectors = VECTORS if FEW_ROWS * VECTORS <= ACCUMULATORS else VECTORS // 2
    if rows == 1:
        add_products(totals, sources, weights, panels, lanes, depth, 1, VECTORS, bits)
    elif rows == 2:
        add_products(totals, sources, weights, panels, lanes, depth, 2, VECTORS, bits)
    else:
        for part in range(VECTORS // vectors):
            add_products(totals + part * vectors, sources, weights, panels + part * vectors, lanes + part * vectors,
                         depth, FEW_ROWS, vectors, bits)


cdef void multiply_in_registers(const Product* product, const Weights* weights, int first_row, Py_ssize_t column,
                                int bits) noexcept nogil:
    """Up to FEW_ROWS rows by VECTORS vectors. Those that are missing repeat the last, and are not stored."""
    cdef vf totals[FEW_ROWS * VECTORS]
    cdef const float* sources[FEW_ROWS]
    cdef const float* panels[VECTORS]
    cdef int lanes[VECTORS]
    cdef int row, vector, rows = min(product.row_count - first_row, <Py_ssize_t>FEW_ROWS)
    cdef int vectors = min(ceiling_divide(product.columns - column, LANES), <Py_ssize_t>VECTORS)
    cdef Py_ssize_t first, count
    cdef vf total
    for vector in range(VECTORS):
        first = column + min(vector, vectors - 1) * LANES
        panels[vector], lanes[vector] = weights.panels + first // PANEL * weights.panel_stride, first % PANEL
        for row in range(FEW_ROWS):
            totals[row * VECTORS + vector] = load(product.bias + first)
    for row in range(FEW_ROWS):
        sources[row] = product.rows[first_row + min(row, rows - 1)]
    if bits == 4:
        add_products_of_any_height(totals, sources, weights, panels, lanes, product.depth, rows, 4)
    elif bits == 16:
        add_products_of_any_height(totals, sources, weights, panels, lanes, product.depth, rows, 16)
    elif bits == BFLOATS:
        add_products_of_any_height(totals, sources, weights, panels, lanes, product.depth, rows, BFLOATS)
    elif bits == 8:
        add_products_of_any_height(totals, sources, weights, panels, lanes, product.depth, rows, 8)
    else:
        add_products_of_any_height(totals, sources, weights, panels, lanes, product.depth, rows, 2)
    for row in range(rows):
        for vector in range(vectors):
            first = column + vector * LANES
            count = min(product.columns - first, <Py_ssize_t>LANES)
            total = totals[row * VECTORS + vector]
            if product.addend != NULL:
                total += load_part(product.addend + (first_row + row) * product.addend_stride + first, count)
            if product.activation != NULL:
                activate(&total, 1, product.activation)
            store_part(product.output + (first_row + row) * product.output_stride + first, total, count)


cdef inline void decode_lines(float* target, const Weights* weights, const float* panel, Py_ssize_t first_step,
                              Py_ssize_t steps, int bits) noexcept nogil:
    cdef int field, vector, fields = fields_of(bits)
    cdef const float* block = panel + first_step // weights.block_steps * weights.block_stride
    cdef const float* line = block + (weights.header + first_step % weights.block_steps // fields) * PANEL
    cdef vf scale, offset
    for _ in range(ceiling_divide(steps, fields)):
        if line == block + weights.block_stride:
            block, line = line, line + weights.header * PANEL
            prefetch(block + CHUNK_STEPS // fields * PANEL)
        prefetch(line + CHUNK_STEPS // fields * PANEL)
        for vector in range(PANEL_VECTORS):
            scale = load(block + vector * LANES)
            offset = load(block + PANEL + vector * LANES) if weights.header == 2 else splat(0)
            for field in range(fields):
                store(target + field * PANEL + vector * LANES,
                      weight(line, vector * LANES, field, bits) * scale + offset)
        target += fields * PANEL
        line += PANEL


cdef inline void widen_halves(float* target, const float* lines, Py_ssize_t steps, int bits) noexcept nogil:
    """16-bit floats have no blocks."""
    cdef Py_ssize_t line
    cdef int field, vector
    for line in range(ceiling_divide(steps, 2)):
        prefetch(lines + (line + CHUNK_STEPS // 2) * PANEL)
        for field in range(2):
            for vector in range(PANEL_VECTORS):
                store(target + (2 * line + field) * PANEL + vector * LANES,
                      weight(lines + line * PANEL, vector * LANES, field, bits))


cdef void decode(float* target, const Weights* weights, const float* panel, Py_ssize_t first_step, Py_ssize_t steps,
                 int bits) noexcept nogil:
    if bits == 4:
        decode_lines(target, weights, panel, first_step, steps, 4)
    elif bits == 16:
        widen_halves(target, panel + first_step // 2 * PANEL, steps, 16)
    elif bits == BFLOATS:
        widen_halves(target, panel + first_step // 2 * PANEL, steps, BFLOATS)
    elif bits == 8:
        decode_lines(target, weights, panel, first_step, steps, 8)
    else:
        decode_lines(target, weights, panel, first_step, steps, 2)


cdef void multiply_by_chunks(const Product* whole, const Weights* weights, Py_ssize_t column, int bits) noexcept nogil:
    """All rows by up to CHUNK_COLUMNS columns. Each chunk after the first takes the output as its addend."""
    cdef float memory[CHUNK_FLOATS + PANEL]
    cdef float* decoded = <float*>((<uintptr_t>memory + 63) & ~<uintptr_t>63)
    cdef const float* rows[2 * MAX_BLOCK_ROWS]
    cdef Product chunk = whole[0]
    cdef Py_ssize_t step = 0, panel, row
    chunk.rows, chunk.panels, chunk.panel_stride = rows, decoded, CHUNK_STEPS * PANEL
    chunk.ends_panels = True
    chunk.columns = min(whole.columns - column, <Py_ssize_t>CHUNK_COLUMNS)
    chunk.output += column
    chunk.bias += column
    if chunk.addend != NULL:
        chunk.addend += column
    while step < whole.depth:
        chunk.depth = min(whole.depth - step, <Py_ssize_t>CHUNK_STEPS)
        for panel in range(ceiling_divide(chunk.columns, PANEL)):
            decode(decoded + panel * chunk.panel_stride, weights,
                   weights.panels + (column // PANEL + panel) * weights.panel_stride, step, chunk.depth, bits)
        for row in range(whole.row_count):
            rows[row] = whole.rows[row] + step
        step += chunk.depth
        chunk.activation = whole.activation if step == whole.depth else NULL
        multiply(&chunk)
        chunk.bias, chunk.addend, chunk.addend_stride = NULL, chunk.output, chunk.output_stride


cdef void multiply_quantized(Product* product, const Call* call, Py_ssize_t first_column) noexcept nogil:
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef const Operand* packed = &inputs.weights
    cdef int bits = parameters.bits, group
    cdef Py_ssize_t index
    cdef Weights weights
    weights.header = parameters.header
    weights.block_steps = (packed.shape[2] - weights.header) * fields_of(bits)
    weights.block_stride = packed.shape[2] * PANEL
    weights.panel_stride = packed.shape[1] * weights.block_stride
    weights.panels = <const float*>packed.data + first_column // PANEL * weights.panel_stride
    if (<Dense*>call.plan).epilogue.rows > MAX_DIRECT_ROWS and product.depth:
        for index in range(ceiling_divide(product.columns, CHUNK_COLUMNS)):
            multiply_by_chunks(product, &weights, index * CHUNK_COLUMNS, bits)
        return
    for index in range(ceiling_divide(product.columns, VECTORS * LANES)):
        for group in range(ceiling_divide(product.row_count, FEW_ROWS)):
            multiply_in_registers(product, &weights, group * FEW_ROWS, index * VECTORS * LANES, bits)


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef const Operand* weights = &inputs.weights
    cdef Py_ssize_t bits = parameters.bits, header = parameters.header, block_steps
    cdef bint is_known = bits in (16, BFLOATS) and header == 0 or bits in (2, 4, 8) and header in (1, 2)
    if not is_known or weights.shape[2] <= header:
        return mismatch()
    block_steps = (weights.shape[2] - header) * fields_of(bits)
    if (weights.shape[0] != ceiling_divide(last_size(call.outputs), PANEL) or weights.shape[3] != PANEL
            or weights.shape[1] != ceiling_divide(last_size(&inputs.x), block_steps)):
        return mismatch()
    return prepare_rows(call, &parameters.activation, multiply_quantized)


cdef Parameters PARAMETERS
declare("block_quantized.product", prepare, run, sizeof(Dense),
        product_contract(product_rules("float32:rows", "uint32:dense:4"), PARAMETERS, takes_addend=True))
