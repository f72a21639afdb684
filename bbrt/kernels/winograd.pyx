"""Winograd convolution: 4 x 4 outputs from 6 x 6 products for a 3 x 3 window, or else 8 products along one axis.

It takes the direct kernel's operands and transforms the weights as it goes. So weights are held once, they stream from
memory at their own size, and `prepare` can leave to the direct kernel the sizes at which that is quicker.
"""
from libc.string cimport memset

from bbrt._kernels cimport register
from bbrt.kernels cimport convolution
from bbrt.kernels.activation cimport ACTIVATION_PARAMETERS, activate
from bbrt.kernels.convolution cimport Convolution
from bbrt.kernels.elementwise cimport Workspace, clear, run_chain_on_block
from bbrt.kernels.finish cimport Finish, Stream, floats_variant, has_few_columns
from bbrt.kernels.kernel cimport Call, Failure, ceiling_divide, floats
from bbrt.kernels.simd cimport LANES, load, splat, store, vf
from bbrt.kernels.tile cimport PANEL, PANEL_VECTORS, Product, multiply, start_product
from bbrt.kernels.upcoming cimport STREAMED_BYTES, Upcoming, expect, forget, spread
from bbrt.kernels.windows cimport Axis, input_index, is_inside, load_lanes, reach_of, store_lanes
from bbrt.kernels.winograd_transforms cimport transform_filter, transform_input, transform_output


cdef enum:
    MIN_TILES = 128        # in a block, if there are that many: each block transforms all the weights
    MAX_TILES = 192
    BLOCK_FLOATS = 131072  # of a block's transformed inputs and products: half of a second-level cache
    CHUNK_FLOATS = 5120    # of one point's weights that are transformed at a time
    SQUARE = 36
    LINE = 8

cdef struct Tiling:  # of one axis. A unit is `spacing` interleaved tiles of `outputs` outputs each.
    Py_ssize_t outputs
    Py_ssize_t spacing
    Py_ssize_t units

cdef struct Winograd:
    Convolution direct
    int points  # SQUARE, LINE, or 0 to run the direct kernel
    int along   # for LINE: 0 for the vertical axis, 1 for the horizontal
    int size    # taps in each piece of the filter
    Py_ssize_t pieces
    Py_ssize_t segments  # pieces, times the taps of the other axis
    Tiling tilings[2]
    Py_ssize_t block[2]  # units in a block; vertical ones run on from one image to the next
    Py_ssize_t blocks_across
    Py_ssize_t channels  # padded to whole vectors
    Py_ssize_t columns   # of the products: an even share of at most TASK_COLUMNS
    Py_ssize_t chunk     # channels
    Py_ssize_t input_stride  # between points
    Py_ssize_t product_stride
    Py_ssize_t block_tasks  # 1, or one for each TASK_COLUMNS columns
    bint streams_weights

cdef struct Tile:
    Py_ssize_t image
    Py_ssize_t at[2]  # its first output

cdef struct Area:  # of the output. Its lines run on from one image to the next.
    Py_ssize_t top
    Py_ssize_t lines
    Py_ssize_t left
    Py_ssize_t width

cdef struct Block:
    Py_ssize_t count
    Tile tiles[MAX_TILES]
    float* inputs    # [point, tile, segment, channel]
    float* products  # [point, tile, column]
    float* filters   # [point, panel, channel of the chunk, PANEL]
    float* zeros


cdef bint choose_tiling(Winograd* plan) noexcept nogil:
    cdef const Axis* axes = &plan.direct.windows.axes[1]
    cdef int index, size
    cdef Py_ssize_t sizes[2]
    for index in range(2):
        sizes[index] = axes[index].size if axes[index].stride == 1 else 0
    plan.along = sizes[1] >= sizes[0]
    plan.points, plan.size, plan.pieces, plan.segments = SQUARE, 3, 1, 1
    if not sizes[0] == sizes[1] == 3:
        plan.points, plan.size = LINE, 2
        for size in range(3, 6):
            if (ceiling_divide(sizes[plan.along], size) * (9 - plan.size)
                    < ceiling_divide(sizes[plan.along], plan.size) * (9 - size)):
                plan.size = size
        plan.pieces = ceiling_divide(sizes[plan.along], plan.size)
        plan.segments = plan.pieces * axes[1 - plan.along].size
    for index in range(2):
        plan.tilings[index] = Tiling(1, 1, 0)
        if plan.points == SQUARE or index == plan.along:
            plan.tilings[index] = Tiling(4 if plan.points == SQUARE else 9 - plan.size, axes[index].dilation, 0)
        plan.tilings[index].units = ceiling_divide(axes[index].count, span(&plan.tilings[index]))
    return sizes[plan.along] > 1 and plan.tilings[0].spacing * plan.tilings[1].spacing <= MAX_TILES


cdef inline Py_ssize_t span(const Tiling* tiling) noexcept nogil:
    return tiling.outputs * tiling.spacing


cdef inline Py_ssize_t even_share(Py_ssize_t total, Py_ssize_t most) noexcept nogil:
    return ceiling_divide(total, ceiling_divide(total, max(most, 1)))


cdef Py_ssize_t choose_blocks(Winograd* plan, Py_ssize_t bands, Py_ssize_t units) noexcept nogil:
    """Of at most `units` each. Gives how many there are."""
    plan.block[1] = even_share(plan.tilings[1].units, units)
    plan.block[0] = even_share(bands, units // plan.block[1])
    plan.blocks_across = ceiling_divide(plan.tilings[1].units, plan.block[1])
    return ceiling_divide(bands, plan.block[0]) * plan.blocks_across


cdef Failure prepare(Call* call) noexcept nogil:
    cdef Winograd* plan = <Winograd*>call.plan
    cdef Failure failure = convolution.prepare_windows(call, floats_variant(), 0)
    cdef const Finish* finish = &plan.direct.finish
    cdef Py_ssize_t unit_tiles, units, bands, blocks, tiles, vectors, depth
    cdef double operations
    if failure != NULL or call.operands.rank > 4 or call.flops == 0 or not choose_tiling(plan):
        plan.points = 0
        return failure
    plan.channels = ceiling_divide(plan.direct.windows.channels, LANES) * LANES
    plan.columns = ceiling_divide(finish.columns, finish.column_tasks * PANEL) * PANEL
    plan.chunk = even_share(plan.direct.windows.channels, CHUNK_FLOATS // plan.columns)
    depth, vectors = plan.segments * plan.channels, ceiling_divide(finish.columns, LANES)
    unit_tiles = plan.tilings[0].spacing * plan.tilings[1].spacing
    bands = plan.direct.windows.images * plan.tilings[0].units
    units = max(BLOCK_FLOATS // (plan.points * (depth + plan.columns)), <Py_ssize_t>MIN_TILES)
    units = max(min(units, <Py_ssize_t>MAX_TILES) // unit_tiles, 1)
    blocks = choose_blocks(plan, bands, units)
    # In vector multiply-adds, each of which takes a half cycle. The others are transforms, which the cache limits.
    tiles = bands * plan.tilings[1].units * unit_tiles
    operations = plan.points * (<double>depth * vectors * (tiles + (13 if plan.points == SQUARE else 8) * blocks)
                                + 5.0 * tiles * (depth // LANES + vectors))
    if operations * 1.2 > call.flops / 2 / finish.columns * vectors:
        plan.points = 0
        return NULL
    if blocks % call.threads and has_few_columns(finish, call):
        blocks = ceiling_divide(blocks, call.threads) * call.threads
        units = ceiling_divide(bands * plan.tilings[1].units, blocks)
        if bands >= blocks:
            units = ceiling_divide(bands, blocks) * plan.tilings[1].units
        blocks = choose_blocks(plan, bands, min(units, plan.block[0] * plan.block[1]))
    plan.block_tasks = 1 if blocks % call.threads == 0 and blocks < 4 * call.threads else finish.column_tasks
    tiles = plan.block[0] * plan.block[1] * unit_tiles
    # An odd number of cache lines between points spreads them over the cache's sets.
    plan.input_stride = (ceiling_divide(tiles * depth, 16) | 1) * 16
    plan.product_stride = (ceiling_divide(tiles * plan.columns, 16) | 1) * 16
    call.scratch_bytes = sizeof(float) * (plan.points * (plan.input_stride + plan.product_stride)
                                          + LINE * filter_stride(plan) + plan.channels)
    plan.streams_weights = plan.segments == 1 and call.operands[1].size * 4 >= STREAMED_BYTES
    call.tasks = blocks * plan.block_tasks
    return NULL


cdef inline Py_ssize_t filter_stride(const Winograd* plan) noexcept nogil:
    return plan.chunk * plan.columns + 16


cdef inline void find_units(const Winograd* plan, Py_ssize_t number, Py_ssize_t* begin, Py_ssize_t* end) noexcept nogil:
    begin[0], begin[1] = number // plan.blocks_across * plan.block[0], number % plan.blocks_across * plan.block[1]
    end[0] = min(begin[0] + plan.block[0], plan.direct.windows.images * plan.tilings[0].units)
    end[1] = min(begin[1] + plan.block[1], plan.tilings[1].units)


cdef inline Py_ssize_t first_line(const Winograd* plan, Py_ssize_t band) noexcept nogil:
    cdef const Tiling* tiling = &plan.tilings[0]
    return band // tiling.units * plan.direct.windows.axes[1].count + band % tiling.units * span(tiling)


cdef Area area_of(const Winograd* plan, Py_ssize_t number) noexcept nogil:
    cdef Py_ssize_t begin[2]
    cdef Py_ssize_t end[2]
    cdef Area area
    find_units(plan, number, begin, end)
    area.top, area.left = first_line(plan, begin[0]), begin[1] * span(&plan.tilings[1])
    area.lines = first_line(plan, end[0]) - area.top
    area.width = min(end[1] * span(&plan.tilings[1]), plan.direct.windows.axes[2].count) - area.left
    return area


cdef void list_tiles(const Winograd* plan, Block* block, Py_ssize_t number) noexcept nogil:
    cdef const Axis* axes = &plan.direct.windows.axes[1]
    cdef const Tiling* tilings = &plan.tilings[0]
    cdef Py_ssize_t band, image, unit, top, left, y, x
    cdef Py_ssize_t begin[2]
    cdef Py_ssize_t end[2]
    find_units(plan, number, begin, end)
    block.count = 0
    for band in range(begin[0], end[0]):
        image, top = band // tilings[0].units, band % tilings[0].units * span(&tilings[0])
        for y in range(top, min(top + tilings[0].spacing, axes[0].count)):
            for unit in range(begin[1], end[1]):
                left = unit * span(&tilings[1])
                for x in range(left, min(left + tilings[1].spacing, axes[1].count)):
                    block.tiles[block.count].image = image
                    block.tiles[block.count].at[0], block.tiles[block.count].at[1] = y, x
                    block.count += 1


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


cdef void transform_inputs(const Winograd* plan, const Block* block, const float* x) noexcept nogil:
    cdef const Axis* along = &plan.direct.windows.axes[1 + plan.along]
    cdef const Axis* across = &plan.direct.windows.axes[2 - plan.along]
    cdef Py_ssize_t number, tap, piece, index, vector, channels = plan.direct.windows.channels
    cdef const float* pixels[SQUARE]
    cdef const float* line
    cdef const Tile* tile
    cdef float* target = block.inputs
    for number in range(block.count):
        tile = &block.tiles[number]
        for tap in range(6 if plan.points == SQUARE else across.size):
            index = input_index(across, tile.at[1 - plan.along], tap)
            line = x + tile.image * plan.direct.windows.image_step + index * across.step
            if not is_inside(across, index):
                line = NULL
            if plan.points == SQUARE:
                find_pixels(pixels + 6 * tap, along, line, input_index(along, tile.at[1], 0), 6, block.zeros)
                continue
            for piece in range(plan.pieces):
                index = input_index(along, tile.at[plan.along], piece * plan.size)
                find_pixels(pixels, along, line, index, LINE, block.zeros)
                for vector in range(channels // LANES):
                    transform_line(target, plan.input_stride, pixels, vector * LANES, LANES)
                if channels % LANES:
                    transform_line(target, plan.input_stride, pixels, plan.channels - LANES, channels % LANES)
                target += plan.channels
        if plan.points == SQUARE:
            for vector in range(channels // LANES):
                transform_square(target, plan.input_stride, pixels, vector * LANES, LANES)
            if channels % LANES:
                transform_square(target, plan.input_stride, pixels, plan.channels - LANES, channels % LANES)
            target += plan.channels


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
        taps[index] = weights + tap * tap_stride
        if plan.points == LINE and along >= axes[plan.along].size:
            taps[index] = NULL
    for index in range(6):  # unrolled, so that each call has constants
        if plan.points == SQUARE and row == index:
            transform_panel(target, stride, taps, count, 3, index)
        if plan.points == LINE and index >= 2 and plan.size == index:
            transform_panel(target, stride, taps, count, index, -1)


cdef void multiply_points(const Winograd* plan, const Block* block, const float* weights, Py_ssize_t columns,
                          Upcoming* upcoming) noexcept nogil:
    cdef Py_ssize_t channels = plan.direct.windows.channels, depth = plan.segments * plan.channels
    cdef Py_ssize_t segment, chunk, first, panel, tile, size = plan.chunk
    cdef Py_ssize_t stretches = plan.columns // PANEL * plan.direct.windows.taps
    cdef int row, point, width = 6 if plan.points == SQUARE else LINE
    cdef const float* rows[MAX_TILES]
    cdef const float* inputs
    cdef Product product
    start_product(&product)
    product.rows, product.row_count, product.columns = rows, block.count, ceiling_divide(columns, LANES) * LANES
    product.output_stride = product.addend_stride = plan.columns
    product.upcoming = upcoming
    for segment in range(plan.segments):
        for chunk in range(ceiling_divide(channels, size)):
            first = chunk * size
            product.depth = min(size, channels - first)
            product.panel_stride = product.depth * PANEL
            if plan.streams_weights:  # the next chunk, or the first of the next task
                forget(upcoming)
                expect(upcoming, weights + (first + size if first + size < channels else stretches * channels) * PANEL,
                       size * PANEL, channels * PANEL, stretches)
                spread(upcoming, <double>plan.points * block.count * product.columns * product.depth)
            for row in range(plan.points // width):
                for panel in range(ceiling_divide(columns, PANEL)):
                    transform_filters(plan, block.filters + panel * product.panel_stride,
                                      weights + (panel * plan.direct.windows.taps * channels + first) * PANEL, segment,
                                      product.depth, row)
                for point in range(width):
                    inputs = block.inputs + (row * width + point) * plan.input_stride + segment * plan.channels + first
                    for tile in range(block.count):
                        rows[tile] = inputs + tile * depth
                    product.panels = block.filters + point * filter_stride(plan)
                    product.output = block.products + (row * width + point) * plan.product_stride
                    product.addend = product.output if segment or chunk else NULL
                    multiply(&product)


cdef inline void finish_tile(const Winograd* plan, const Call* call, const Tile* tile, const float* products,
                             Py_ssize_t column, Py_ssize_t columns, int outputs, bint square) noexcept nogil:
    cdef const Finish* finish = &plan.direct.finish
    cdef const Axis* axes = &plan.direct.windows.axes[1]
    cdef Py_ssize_t first = (tile.image * axes[0].count + tile.at[0]) * axes[1].count + tile.at[1]
    cdef Py_ssize_t down = plan.tilings[0].spacing * axes[1].count, spacing = plan.tilings[plan.along].spacing
    cdef Py_ssize_t step = spacing if plan.along else down, left = axes[plan.along].count - tile.at[plan.along]
    cdef Py_ssize_t vector, lanes, pixel, stride = plan.product_stride
    cdef Py_ssize_t output_stride = finish.output_stride, addend_stride = finish.addend_stride
    cdef float* output = <float*>call.outputs.data + column
    cdef const float* addend = <const float*>call.operands[3].data + column
    cdef const float* bias = <const float*>call.operands[2].data + column
    cdef vf m[LINE]
    cdef vf y[LINE]
    cdef vf halfway[24]
    cdef int i, j, points = 6 if square else LINE
    for vector in range(ceiling_divide(columns, LANES)):
        lanes = min(<Py_ssize_t>LANES, columns - vector * LANES)
        for j in range(6 * square):
            for i in range(6):
                m[i] = load(products + (i * 6 + j) * stride + vector * LANES)
            transform_output(halfway + j * 4, m, 4, 6)
        for i in range(4 if square else 1):
            if tile.at[0] + i * plan.tilings[0].spacing >= axes[0].count:
                break
            for j in range(points):
                m[j] = halfway[j * 4 + i] if square else load(products + j * stride + vector * LANES)
            transform_output(y, m, outputs, points)
            pixel = first + i * down
            for j in range(outputs):
                y[j] += load(bias + vector * LANES)
                if addend_stride >= 0 and j * spacing < left:
                    y[j] += load_lanes(addend + (pixel + j * step) * addend_stride + vector * LANES, lanes)
            activate(y, outputs, &finish.activation)
            for j in range(outputs):
                if j * spacing < left:
                    store_lanes(output + (pixel + j * step) * output_stride + vector * LANES, y[j], lanes)


cdef void finish_tiles(const Winograd* plan, const Call* call, const Block* block, Py_ssize_t column,
                       Py_ssize_t columns) noexcept nogil:
    cdef Py_ssize_t number
    cdef int size
    for number in range(block.count if plan.points == SQUARE else 0):
        finish_tile(plan, call, &block.tiles[number], block.products + number * plan.columns, column, columns, 4, True)
    for size in range(2, 6):
        for number in range(block.count if plan.points == LINE and plan.size == size else 0):
            finish_tile(plan, call, &block.tiles[number], block.products + number * plan.columns, column, columns,
                        9 - size, False)


cdef Failure run_epilogue(const Winograd* plan, const Call* call, Area area, Workspace* workspace, Py_ssize_t column,
                          Py_ssize_t columns) noexcept nogil:
    cdef Py_ssize_t line, width = plan.direct.windows.axes[2].count
    cdef Failure failure = NULL
    if area.width == width:
        area.width, area.lines = width * area.lines, 1
    for line in range(area.top, area.top + area.lines):
        if failure == NULL:
            failure = run_chain_on_block(&plan.direct.finish.chain, call, workspace, line * width + area.left,
                                         area.width, column, columns)
    return failure


cdef void expect_areas(Upcoming* upcoming, const Winograd* plan, const Call* call, Area area,
                       Area next) noexcept nogil:
    """What the rest of this block writes and adds, and the input of the next."""
    cdef const Axis* axes = &plan.direct.windows.axes[1]
    cdef const Stream* stream
    cdef int index
    forget(upcoming)
    if plan.direct.finish.input_pace:
        expect(upcoming, <float*>call.operands.data + next.top // axes[0].count * plan.direct.windows.image_step
               + input_index(&axes[0], next.top % axes[0].count, 0) * axes[0].step
               + input_index(&axes[1], next.left, 0) * axes[1].step,
               min(next.width * axes[1].stride + reach_of(&axes[1]), axes[1].length) * axes[1].step, axes[0].step,
               min(next.lines * axes[0].stride + reach_of(&axes[0]), axes[0].length))
    for index in range(plan.direct.finish.stream_count):
        stream = &plan.direct.finish.streams[index]
        if stream.stride <= 2 * plan.direct.finish.columns:
            expect(upcoming, <float*>call.operands[stream.operand].data
                   + (area.top * axes[1].count + area.left) * stream.stride,
                   area.width * stream.stride, axes[1].count * stream.stride, area.lines)


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Winograd* plan = <Winograd*>call.plan
    cdef const Finish* finish = &plan.direct.finish
    cdef Py_ssize_t task, first_task, last_task, column, number
    cdef Block block
    cdef Upcoming upcoming
    cdef Workspace workspace
    cdef Failure failure = NULL
    if plan.points == 0:
        return convolution.run(call, begin, end, scratch)
    clear(&workspace)
    block.inputs = <float*>scratch
    block.products = block.inputs + plan.points * plan.input_stride
    block.filters = block.products + plan.points * plan.product_stride
    block.zeros = <float*>memset(block.filters + LINE * filter_stride(plan), 0, plan.channels * sizeof(float))
    while begin < end and failure == NULL:
        number, first_task = begin // plan.block_tasks, begin % plan.block_tasks
        last_task = min(first_task + end - begin, plan.block_tasks)
        begin += last_task - first_task
        if last_task == plan.block_tasks:
            last_task = finish.column_tasks
        list_tiles(plan, &block, number)
        transform_inputs(plan, &block, <const float*>call.operands.data)
        expect_areas(&upcoming, plan, call, area_of(plan, number), area_of(plan, number + 1))
        spread(&upcoming, <double>plan.points * block.count * plan.segments * plan.channels * finish.columns)
        for task in range(first_task, last_task):
            column = task * plan.columns
            multiply_points(plan, &block, &floats(&call.operands[1])[column * call.operands[1].shape[1]],
                            min(plan.columns, finish.columns - column), &upcoming)
            finish_tiles(plan, call, &block, column, min(plan.columns, finish.columns - column))
        column = first_task * plan.columns
        failure = run_epilogue(plan, call, area_of(plan, number), &workspace, column,
                               min(last_task * plan.columns, finish.columns) - column)
    return failure


register("winograd.convolve", prepare, run, sizeof(Winograd),
         "float32:rows float32:dense:3 float32:dense float32:matrix ... -> float32:matrix", ACTIVATION_PARAMETERS, True)
