"""Winograd convolution: 4 x 4 outputs from 6 x 6 products for a 3 x 3 window, or else 8 products along one axis.

In a volume, each plane of the window is a square of its own, and their products add up.

It takes the direct kernel's operands and transforms the weights as it goes. So weights are held once, they stream from
memory at their own size, and `prepare` can leave to the direct kernel the sizes at which that is quicker.
"""
from libc.string cimport memset

from bbrt._kernels cimport declare
from bbrt.kernels.images cimport convolution
from bbrt.kernels.tensors.elementwise cimport Workspace, clear, run_chain_on_block
from bbrt.kernels.products.epilogue cimport Epilogue, ProductInputs, Stream, float_rules, product_contract
from bbrt.kernels.base.kernel cimport Call, Failure, ceiling_divide, floats
from bbrt.kernels.base.simd cimport LANES, load, splat, store, vf
from bbrt.kernels.products.tile cimport PANEL, PANEL_VECTORS, Product, multiply, start_product
from bbrt.kernels.base.prefetch cimport Prefetcher, expect, forget, spread
from bbrt.kernels.images.windows cimport Axis, ConvolutionParameters, input_index, is_inside, load_lanes, reach_of
from bbrt.kernels.images.winograd_outputs cimport finish_tiles
from bbrt.kernels.images.winograd_plan cimport (
    LINE, MAX_JOINED, MAX_TILES, SQUARE, Area, Block, Tile, Winograd, area_of, filter_stride, list_band, list_tiles,
    plane_at, prepare,
)
from bbrt.kernels.images.winograd_transforms cimport transform_filter, transform_input


cdef inline void find_pixels(const float** pixels, const Axis* axis, const float* line, Py_ssize_t first, int count,
                             const float* zeros) noexcept nogil:
    cdef int point
    cdef Py_ssize_t index
    for point in range(count):
        index = first + point * axis.dilation
        pixels[point] = line + index * axis.step if line != NULL and is_inside(axis, index) else zeros


cdef inline void transform_square(float* target, Py_ssize_t stride, const float** pixels, Py_ssize_t channel,
                                  Py_ssize_t lanes) noexcept nogil:
    cdef vf d[6]
    cdef vf v[6]
    cdef vf rows[SQUARE]
    cdef int i, j
    for i in range(6):
        for j in range(6):
            d[j] = load_lanes(pixels[i * 6 + j] + channel, lanes)
        transform_input(rows + i * 6, d, 6)
    for j in range(6):
        for i in range(6):
            d[i] = rows[i * 6 + j]
        transform_input(v, d, 6)
        for i in range(6):
            store(target + (i * 6 + j) * stride + channel, v[i])


cdef inline void transform_line(float* target, Py_ssize_t stride, const float** pixels, Py_ssize_t channel,
                                Py_ssize_t lanes) noexcept nogil:
    cdef vf d[LINE]
    cdef vf v[LINE]
    cdef int i
    for i in range(LINE):
        d[i] = load_lanes(pixels[i] + channel, lanes)
    transform_input(v, d, LINE)
    for i in range(LINE):
        store(target + i * stride + channel, v[i])


cdef inline const float* line_at(const Axis* axis, const float* image, Py_ssize_t index) noexcept nogil:
    return image + index * axis.step if image != NULL and is_inside(axis, index) else NULL


cdef inline Py_ssize_t place_of(const Winograd* plan, const Block* block, Py_ssize_t segment) noexcept nogil:
    """Where a segment lies among a tile's transformed inputs."""
    return ((block.tiles[0].plane + segment) % plan.segments if plan.slides else segment) * plan.channels


cdef inline void transform_squares(const Winograd* plan, const Block* block, const float* x,
                                   Py_ssize_t segment) noexcept nogil:
    cdef const Axis* axes = &plan.direct.windows.axes[1]
    cdef Py_ssize_t number, row, vector, channels = plan.direct.windows.channels
    cdef const float* pixels[SQUARE]
    cdef const float* image
    cdef const Tile* tile
    cdef float* target = block.inputs + place_of(plan, block, segment)
    for number in range(block.count):
        tile = &block.tiles[number]
        image = plane_at(plan, x, tile.entry, tile.plane, segment)
        for row in range(6):
            find_pixels(pixels + 6 * row, &axes[1], line_at(axes, image, input_index(axes, tile.at[0], row)),
                        input_index(&axes[1], tile.at[1], 0), 6, block.zeros)
        for vector in range(channels // LANES):
            transform_square(target, plan.input_stride, pixels, vector * LANES, LANES)
        if channels % LANES:
            transform_square(target, plan.input_stride, pixels, plan.channels - LANES, channels % LANES)
        target += plan.segments * plan.channels


cdef inline void transform_lines(const Winograd* plan, const Block* block, const float* x) noexcept nogil:
    cdef const Axis* along = &plan.direct.windows.axes[1 + plan.along]
    cdef const Axis* across = &plan.direct.windows.axes[2 - plan.along]
    cdef Py_ssize_t number, tap, piece, index, vector, channels = plan.direct.windows.channels
    cdef const float* pixels[LINE]
    cdef const float* image
    cdef const float* line
    cdef const Tile* tile
    cdef float* target = block.inputs
    for number in range(block.count):
        tile = &block.tiles[number]
        image = plane_at(plan, x, tile.entry, tile.plane, 0)
        for tap in range(across.size):
            line = line_at(across, image, input_index(across, tile.at[1 - plan.along], tap))
            for piece in range(plan.pieces):
                index = input_index(along, tile.at[plan.along], piece * plan.size)
                find_pixels(pixels, along, line, index, LINE, block.zeros)
                for vector in range(channels // LANES):
                    transform_line(target, plan.input_stride, pixels, vector * LANES, LANES)
                if channels % LANES:
                    transform_line(target, plan.input_stride, pixels, plan.channels - LANES, channels % LANES)
                target += plan.channels


cdef void transform_inputs(const Winograd* plan, const Block* block, const float* x, bint follows) noexcept nogil:
    """`follows` says that the block before this one has left its inputs in place."""
    cdef Py_ssize_t segment, kept = plan.segments - 1 if follows and plan.slides and block.tiles[0].plane else 0
    if plan.points == SQUARE:
        for segment in range(kept, plan.segments):
            transform_squares(plan, block, x, segment)
    else:
        transform_lines(plan, block, x)


cdef inline void transform_panel(float* target, Py_ssize_t stride, const float** taps, Py_ssize_t vectors, int size,
                                 int row) noexcept nogil:
    """Some channels of one panel. `row` is which row of a square's points to make, or -1 for a line."""
    cdef vf g[5]
    cdef vf column[3]
    cdef vf u[LINE]
    cdef Py_ssize_t vector
    cdef int i, j, points = LINE if row < 0 else 6
    for vector in range(vectors):
        for j in range(size):
            if row < 0:
                g[j] = load(taps[j] + vector * LANES) if taps[j] != NULL else splat(0)
                continue
            for i in range(3):
                column[i] = load(taps[i * 3 + j] + vector * LANES)
            transform_filter(u, column, 3, 6)
            g[j] = u[row]
        transform_filter(u, g, size, points)
        for j in range(points):
            store(target + j * stride + vector * LANES, u[j])


cdef void transform_filters(const Winograd* plan, float* target, const float* weights, Py_ssize_t segment,
                            Py_ssize_t count, int row) noexcept nogil:
    """`weights` is a panel, from the first of `count` channels on."""
    cdef const Axis* axes = &plan.direct.windows.axes[1]
    cdef Py_ssize_t tap_stride = plan.direct.windows.channels * PANEL, stride = filter_stride(plan), along, across, tap
    cdef const float* taps[9]
    cdef int index
    count *= PANEL_VECTORS
    for index in range(9 if plan.points == SQUARE else plan.size):
        along, across = segment % plan.pieces * plan.size + index, segment // plan.pieces
        tap = across * axes[1].size + along if plan.along else along * axes[1].size + across
        taps[index] = weights + (segment * 9 + index if plan.points == SQUARE else tap) * tap_stride
        if plan.points == LINE and along >= axes[plan.along].size:
            taps[index] = NULL
    for index in range(6):  # unrolled, so that each call has constants
        if plan.points == SQUARE and row == index:
            transform_panel(target, stride, taps, count, 3, index)
        if plan.points == LINE and index >= 2 and plan.size == index:
            transform_panel(target, stride, taps, count, index, -1)


cdef void multiply_points(const Winograd* plan, const Block* block, const float* weights, Py_ssize_t columns,
                          Prefetcher* prefetcher) noexcept nogil:
    cdef Py_ssize_t channels = plan.direct.windows.channels, depth = plan.segments * plan.channels
    cdef Py_ssize_t group, segment, part, chunk, first, panel, tile, size = plan.chunk
    cdef Py_ssize_t runs = ceiling_divide(columns, PANEL) * plan.direct.windows.taps
    cdef int row, point, width = 6 if plan.points == SQUARE else LINE
    cdef const float* rows[MAX_JOINED * MAX_TILES]
    cdef const float* inputs
    cdef float* filters
    cdef Py_ssize_t places[MAX_JOINED]
    cdef Product product
    start_product(&product)
    product.rows, product.row_count, product.columns = rows, block.count, ceiling_divide(columns, LANES) * LANES
    product.output_stride = product.addend_stride = plan.columns
    product.prefetcher = prefetcher
    for group in range(ceiling_divide(plan.segments, plan.joined)):
        segment = group * plan.joined
        product.segments = min(plan.joined, plan.segments - segment)
        for part in range(product.segments):
            places[part] = place_of(plan, block, segment + part)
        for chunk in range(ceiling_divide(channels, size)):
            first = chunk * size
            product.depth = min(size, channels - first)
            product.panel_stride = product.segments * product.depth * PANEL
            if plan.streams_weights:  # the next chunk, or the first of the next task
                forget(prefetcher)
                expect(prefetcher, weights + (first + size if first + size < channels else runs * channels) * PANEL,
                       size * PANEL, channels * PANEL, runs)
                spread(prefetcher, <double>plan.points * block.count * product.columns * product.depth)
            for row in range(plan.points // width):
                for panel in range(ceiling_divide(columns, PANEL)):
                    for part in range(product.segments):
                        filters = block.filters + panel * product.panel_stride + part * product.depth * PANEL
                        transform_filters(plan, filters,
                                          weights + (panel * plan.direct.windows.taps * channels + first) * PANEL,
                                          segment + part, product.depth, row)
                for point in range(width):
                    for part in range(product.segments):
                        inputs = block.inputs + (row * width + point) * plan.input_stride + places[part] + first
                        for tile in range(block.count):
                            rows[part * block.count + tile] = inputs + tile * depth
                    product.panels = block.filters + point * filter_stride(plan)
                    product.output = block.products + (row * width + point) * plan.product_stride
                    product.addend = product.output if segment or chunk else NULL
                    multiply(&product)


cdef Failure run_epilogue(const Winograd* plan, const Call* call, Area area, Workspace* workspace, Py_ssize_t column,
                          Py_ssize_t columns) noexcept nogil:
    cdef Py_ssize_t line, width = plan.direct.windows.axes[2].count
    cdef Failure failure = NULL
    if area.width == width:
        area.width, area.lines = width * area.lines, 1
    for line in range(area.top, area.top + area.lines):
        if failure == NULL:
            failure = run_chain_on_block(&plan.direct.epilogue.chain, call, workspace, line * width + area.left,
                                         area.width, column, columns)
    return failure


cdef void expect_areas(Prefetcher* prefetcher, const Winograd* plan, const Call* call, Area area,
                       Area next) noexcept nogil:
    """What the rest of this block writes and adds, and the input of the next."""
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef const Axis* axes = &plan.direct.windows.axes[1]
    cdef const Stream* stream
    cdef const Axis* planes = &plan.direct.windows.axes[0]
    cdef Py_ssize_t image = next.top // axes[0].count
    cdef const float* newest = plane_at(plan, <float*>inputs.x.data, image // planes.count, image % planes.count,
                                        planes.size - 1)
    cdef int index
    forget(prefetcher)
    if plan.direct.epilogue.input_pace and newest != NULL:
        expect(prefetcher, newest + input_index(&axes[0], next.top % axes[0].count, 0) * axes[0].step
               + input_index(&axes[1], next.left, 0) * axes[1].step,
               min(next.width * axes[1].stride + reach_of(&axes[1]), axes[1].length) * axes[1].step, axes[0].step,
               min(next.lines * axes[0].stride + reach_of(&axes[0]), axes[0].length))
    for index in range(plan.direct.epilogue.stream_count):
        stream = &plan.direct.epilogue.streams[index]
        if stream.stride <= 2 * plan.direct.epilogue.columns:
            expect(prefetcher, <float*>stream.operand.data
                   + (area.top * axes[1].count + area.left) * stream.stride,
                   area.width * stream.stride, axes[1].count * stream.stride, area.lines)


cdef inline float* shared_products(const Winograd* plan, const Call* call, Py_ssize_t number,
                                   Py_ssize_t group) noexcept nogil:
    return <float*>call.shared + (number * plan.groups + group) * plan.points * plan.product_stride


cdef void multiply_parts(const Winograd* plan, const Call* call, Block* block, Py_ssize_t begin,
                         Py_ssize_t end) noexcept nogil:
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef Py_ssize_t task, number, group, offset, column, columns
    cdef Prefetcher prefetcher
    forget(&prefetcher)
    for task in range(begin, end):
        number, group = task // plan.block_tasks, task % plan.block_tasks // plan.parts
        if task == begin or task % plan.block_tasks == 0:
            list_tiles(plan, block, number)
            transform_inputs(plan, block, <const float*>inputs.x.data, task > begin)
        offset = task % plan.parts * plan.part_columns
        column = group * plan.columns + offset
        columns = min(plan.part_columns, plan.columns - offset, plan.direct.epilogue.columns - column)
        if columns > 0:
            block.products = shared_products(plan, call, number, group) + offset
            multiply_points(plan, block, &floats(&inputs.weights)[column * inputs.weights.shape[1]], columns,
                            &prefetcher)


cdef Failure finish_band(const Winograd* plan, const Call* call, Block* block, Workspace* workspace,
                         Py_ssize_t task) noexcept nogil:
    cdef Py_ssize_t number = task // plan.groups // plan.block[0], group = task % plan.groups, earlier = 0
    cdef Py_ssize_t column = group * plan.columns, columns = min(plan.columns, plan.direct.epilogue.columns - column)
    cdef Area area = list_band(plan, block, number, task // plan.groups % plan.block[0], &earlier)
    if block.count == 0:
        return NULL
    block.products = shared_products(plan, call, number, group) + earlier * plan.columns
    finish_tiles(plan, call, block, column, columns)
    return run_epilogue(plan, call, area, workspace, column, columns)


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef const Winograd* plan = <Winograd*>call.plan
    cdef const Epilogue* epilogue = &plan.direct.epilogue
    cdef Py_ssize_t task, first_task, last_task, column, number, first_number
    cdef Area area
    cdef Block block
    cdef Prefetcher prefetcher
    cdef Workspace workspace
    cdef Failure failure = NULL
    if plan.points == 0:
        return convolution.run(call, begin, end, scratch)
    clear(&workspace)
    block.inputs = <float*>scratch
    block.products = block.inputs + plan.points * plan.input_stride
    block.filters = block.products + plan.points * plan.product_stride
    block.zeros = <float*>memset(block.filters + LINE * filter_stride(plan), 0, plan.channels * sizeof(float))
    block.windows = <const float**>(block.zeros + plan.channels)
    if begin < call.early_tasks:
        multiply_parts(plan, call, &block, begin, end)
        return NULL
    if call.early_tasks:
        while begin < end and failure == NULL:
            failure = finish_band(plan, call, &block, &workspace, begin - call.early_tasks)
            begin += 1
    first_number = begin // plan.block_tasks
    while begin < end and failure == NULL:
        number, first_task = begin // plan.block_tasks, begin % plan.block_tasks
        last_task = min(first_task + end - begin, plan.block_tasks)
        begin += last_task - first_task
        if last_task == plan.block_tasks:
            last_task = plan.groups
        list_tiles(plan, &block, number)
        transform_inputs(plan, &block, <const float*>inputs.x.data, number > first_number)
        area = area_of(plan, number)
        if not plan.streams_weights:
            expect_areas(&prefetcher, plan, call, area, area_of(plan, number + 1))
            spread(&prefetcher, <double>plan.points * block.count * plan.segments * plan.channels * epilogue.columns)
        for task in range(first_task, last_task):
            column = task * plan.columns
            multiply_points(plan, &block, &floats(&inputs.weights)[column * inputs.weights.shape[1]],
                            min(plan.columns, epilogue.columns - column), &prefetcher)
            finish_tiles(plan, call, &block, column, min(plan.columns, epilogue.columns - column))
        column = first_task * plan.columns
        failure = run_epilogue(plan, call, area, &workspace, column,
                               min(last_task * plan.columns, epilogue.columns) - column)
    return failure


cdef ConvolutionParameters PARAMETERS
declare("winograd.convolve", prepare, run, sizeof(Winograd),
        product_contract(float_rules(), PARAMETERS, takes_addend=True))
