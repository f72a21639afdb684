"""Turns the products of Winograd convolution into outputs, or sums a tile directly where they would be wrong.

The products mix all of a tile's inputs. Those outside an output's window cancel, but leave their rounding errors, which
are in proportion to the products. So a tile is trusted only if its products are finite and no output is small beside
them. The verdict depends on the tile and on its task's columns, and neither depends on the thread count.
"""
from libc.math cimport INFINITY

from bbrt.kernels.base.kernel cimport ceiling_divide
from bbrt.kernels.base.maths cimport absolute
from bbrt.kernels.base.simd cimport (
    LANES, choose, exchange, first_lane, is_less, larger, load, smaller, splat, store, vf,
)
from bbrt.kernels.images.windows cimport Axis, input_index, is_inside, load_lanes, store_lanes
from bbrt.kernels.images.winograd_plan cimport LINE, MAX_OUTPUTS, SQUARE, Tile, Tiling, plane_at, span
from bbrt.kernels.images.winograd_transforms cimport gain_of, transform_output
from bbrt.kernels.products.activation cimport activate
from bbrt.kernels.products.epilogue cimport TASK_COLUMNS, Epilogue, ProductInputs
from bbrt.kernels.products.tile cimport PANEL, Product, multiply, start_product


# A column's size is the sum of its products' magnitudes, each times its gain. Errors reach about 1e-7 of that.
cdef enum:
    # The greatest size may be this many times each output's greatest column. In real networks the ratio is about 25 for
    # a square and 8 for a line, and passes these in a few tiles of a thousand at most.
    SQUARE_CONTRAST = 256
    LINE_CONTRAST = 128
    NOISE = 1 << 26  # an output this far below its own column's size has no true digit, and chance makes few so small

cdef struct Sums:  # of one tile, without the bias
    float values[MAX_OUTPUTS][TASK_COLUMNS]  # a square's outputs are in C order
    Py_ssize_t lines  # how many of its lines lie inside the output
    Py_ssize_t width  # and how many outputs of each

cdef struct Sizes:  # the greatest in each lane
    vf products  # of the columns' sizes
    vf outputs[MAX_OUTPUTS]  # of each output's magnitudes
    vf noise  # of how far an output lies below its column's errors


cdef inline void transform_columns(Sums* sums, Sizes* sizes, const float* products, Py_ssize_t stride,
                                   Py_ssize_t column, int outputs, bint square) noexcept nogil:
    """One vector of columns."""
    cdef vf m[LINE]
    cdef vf y[LINE]
    cdef vf halfway[24]
    cdef vf part, size = splat(0), least = splat(INFINITY)
    cdef int i, j, points = 6 if square else LINE
    for j in range(6 if square else 1):
        for i in range(points):
            m[i] = load(products + (i * 6 + j if square else i) * stride + column)
            part = part + absolute(m[i]) * splat(gain_of(i, outputs)) if i else absolute(m[i])
        size = size + part * splat(gain_of(j, outputs)) if j else part
        if square:
            transform_output(halfway + j * 4, m, 4, 6)
    for i in range(4 if square else 1):
        if i >= sums.lines:
            break
        for j in range(6 if square else 0):
            m[j] = halfway[j * 4 + i]
        transform_output(y, m, outputs, points)
        for j in range(outputs):
            store(&sums.values[i * outputs + j][column], y[j])
            sizes.outputs[i * outputs + j] = larger(absolute(y[j]), sizes.outputs[i * outputs + j])
            if j < sums.width:
                least = smaller(least, absolute(y[j]))
    sizes.products = larger(smaller(size, splat(INFINITY)), sizes.products)  # a NaN counts as infinite
    sizes.noise = larger(size - least * splat(NOISE), sizes.noise)


cdef inline float greatest(vf x) noexcept nogil:
    """A quicker `maximum_lane`, for lanes that hold no NaN."""
    cdef int step
    for step in range(4):
        if (1 << step) < LANES:
            x = larger(x, exchange(x, 1 << step))
    return first_lane(x)


cdef inline bint is_trusted(const Sums* sums, const Sizes* sizes, int outputs, bint square) noexcept nogil:
    cdef float size = greatest(choose(is_less(splat(0), sizes.noise), splat(INFINITY), sizes.products))
    cdef float least = size / (SQUARE_CONTRAST if square else LINE_CONTRAST)
    cdef vf bound = splat(INFINITY)
    cdef Py_ssize_t i, j
    if size == 0:
        return True
    # Smaller products lose digits as denormals, and larger ones may overflow on their way to the outputs.
    if not 1e-33 < size < 1e36:
        return False
    for i in range(4 if square else 1):
        for j in range(outputs):
            bound = smaller(bound, sizes.outputs[i * outputs + j])
    if greatest(bound) >= least:  # most tiles need no closer look
        return True
    for i in range(sums.lines):
        for j in range(sums.width):
            if greatest(sizes.outputs[i * outputs + j]) < least:
                return False
    return True


cdef void sum_directly(Sums* sums, const Winograd* plan, const Call* call, const Block* block, const Tile* tile,
                       Py_ssize_t column, Py_ssize_t columns) noexcept nogil:
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef const Axis* axes = &plan.direct.windows.axes[1]
    cdef const Tiling* tilings = &plan.tilings[0]
    cdef const float* image
    cdef const float** window = block.windows
    cdef Py_ssize_t plane_tap, vertical_tap, horizontal_tap, i, j, y, x
    cdef Product product
    for plane_tap in range(plan.direct.windows.axes[0].size):
        image = plane_at(plan, <const float*>inputs.x.data, tile.entry, tile.plane, plane_tap)
        for vertical_tap in range(axes[0].size):
            for horizontal_tap in range(axes[1].size):
                for i in range(tilings[0].outputs):
                    y = input_index(&axes[0], tile.at[0] + i * tilings[0].spacing, vertical_tap)
                    for j in range(tilings[1].outputs):
                        x = input_index(&axes[1], tile.at[1] + j * tilings[1].spacing, horizontal_tap)
                        window[0] = block.zeros
                        if image != NULL and is_inside(&axes[0], y) and is_inside(&axes[1], x):
                            window[0] = image + y * axes[0].step + x * axes[1].step
                        window += 1
    start_product(&product)
    product.rows, product.row_count = block.windows, tilings[0].outputs * tilings[1].outputs
    product.segments, product.depth = plan.direct.windows.taps, plan.direct.windows.channels
    product.panel_stride = product.segments * product.depth * PANEL
    product.panels = <const float*>inputs.weights.data + column // PANEL * product.panel_stride
    product.columns = ceiling_divide(columns, LANES) * LANES
    product.output, product.output_stride = sums.values[0], TASK_COLUMNS
    multiply(&product)


cdef inline void write_outputs(const Sums* sums, const Winograd* plan, const Call* call, const Tile* tile,
                               Py_ssize_t column, Py_ssize_t columns, int outputs, bint is_whole) noexcept nogil:
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef const Epilogue* epilogue = &plan.direct.epilogue
    cdef const Axis* axes = &plan.direct.windows.axes[1]
    cdef Py_ssize_t pixel = (tile.image * axes[0].count + tile.at[0]) * axes[1].count + tile.at[1]
    cdef Py_ssize_t down = plan.tilings[0].spacing * axes[1].count, width = outputs if is_whole else sums.width
    cdef Py_ssize_t step = plan.tilings[1].spacing if plan.along else down
    cdef Py_ssize_t line, vector, lanes, output_stride = epilogue.output_stride, addend_stride = epilogue.addend_stride
    cdef float* output = <float*>call.outputs.data + column
    cdef const float* addend = <const float*>inputs.addend.data + column
    cdef const float* bias = <const float*>inputs.bias.data + column
    cdef vf y[LINE]
    cdef int j
    for line in range(sums.lines):
        for vector in range(ceiling_divide(columns, LANES)):
            lanes = LANES if is_whole else min(<Py_ssize_t>LANES, columns - vector * LANES)
            for j in range(outputs):
                y[j] = load(&sums.values[line * outputs + j][vector * LANES]) + load(bias + vector * LANES)
                if addend_stride >= 0 and j < width:
                    y[j] += load_lanes(addend + (pixel + j * step) * addend_stride + vector * LANES, lanes)
            activate(y, outputs, &epilogue.activation)
            for j in range(outputs):
                if j < width:
                    store_lanes(output + (pixel + j * step) * output_stride + vector * LANES, y[j], lanes)
        pixel += down


cdef inline Py_ssize_t outputs_inside(const Winograd* plan, const Tile* tile, int axis) noexcept nogil:
    cdef const Tiling* tiling = &plan.tilings[axis]
    cdef Py_ssize_t left = plan.direct.windows.axes[1 + axis].count - tile.at[axis]
    return tiling.outputs if left >= span(tiling) else ceiling_divide(left, tiling.spacing)


cdef inline void finish_tile(const Winograd* plan, const Call* call, const Block* block, Py_ssize_t number,
                             Py_ssize_t column, Py_ssize_t columns, int outputs, bint square) noexcept nogil:
    """Nothing is written before the verdict, since the output may take the addend's place."""
    cdef const Tile* tile = &block.tiles[number]
    cdef Sums sums
    cdef Sizes sizes
    cdef Py_ssize_t vector
    cdef int output
    sums.lines, sums.width = outputs_inside(plan, tile, 0) if square else 1, outputs_inside(plan, tile, plan.along)
    sizes.products = sizes.noise = splat(0)
    for output in range(outputs * outputs if square else outputs):
        sizes.outputs[output] = splat(0)
    for vector in range(ceiling_divide(columns, LANES)):
        transform_columns(&sums, &sizes, block.products + number * plan.columns, plan.product_stride, vector * LANES,
                          outputs, square)
    if not is_trusted(&sums, &sizes, outputs, square):
        sum_directly(&sums, plan, call, block, tile, column, columns)
    if sums.width == outputs and columns % LANES == 0:  # as for most tiles, whose loops then test nothing
        write_outputs(&sums, plan, call, tile, column, columns, outputs, True)
    else:
        write_outputs(&sums, plan, call, tile, column, columns, outputs, False)


cdef void finish_tiles(const Winograd* plan, const Call* call, const Block* block, Py_ssize_t column,
                       Py_ssize_t columns) noexcept nogil:
    cdef Py_ssize_t number
    cdef int size
    for number in range(block.count if plan.points == SQUARE else 0):
        finish_tile(plan, call, block, number, column, columns, 4, True)
    for size in range(2, 6):  # unrolled, so that each call has constants
        for number in range(block.count if plan.points == LINE and plan.size == size else 0):
            finish_tile(plan, call, block, number, column, columns, 9 - size, False)
