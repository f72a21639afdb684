"""How Winograd convolution cuts its output into tiles and blocks, and whether that beats the direct kernel."""
from libc.math cimport INFINITY

from bbrt.kernels.images.convolution cimport Convolution, prepare_windows
from bbrt.kernels.products.epilogue cimport (
    TASK_COLUMNS, Epilogue, ProductInputs, columns_of_thread, multiply_floats, useful_threads,
)
from bbrt.kernels.base.kernel cimport Call, Failure, ceiling_divide
from bbrt.kernels.base.simd cimport LANES
from bbrt.kernels.products.tile cimport PANEL
from bbrt.kernels.base.prefetch cimport STREAMED_BYTES
from bbrt.kernels.images.windows cimport Axis, input_index, is_inside


cdef enum:
    MIN_TILES = 128        # in a block, if there are that many: each block transforms all the weights
    MAX_TILES = 192        # a block's tiles are listed on the stack
    BLOCK_FLOATS = 131072  # of a block's transformed inputs and products: half of a second-level cache
    CHUNK_FLOATS = 5120    # of one point's weights that are transformed at a time: 20 KB, for the first-level cache
    SLIDING_TILES = 32     # in a plane, from which sharing its transform saves more than its small blocks cost
    MAX_JOINED = 3         # segments in one product: the planes of a usual window in a volume
    SQUARE = 36  # points of a 6 x 6 tile
    LINE = 8     # and of one along a line
    MAX_OUTPUTS = 16  # of a tile
    TRANSFORM_COLUMNS = 5  # transforming a tile costs as much as multiplying it by this many columns
    PASSING_COLUMNS = 4    # passing a tile's products to another thread costs about as much as this many columns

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
    Py_ssize_t segments  # pieces, times the taps of the other axis; or for a square, its taps through a volume
    Py_ssize_t joined    # how many segments one product takes
    Tiling tilings[2]
    Py_ssize_t block[2]  # units in a block; vertical ones run on from one image to the next
    Py_ssize_t blocks_across
    Py_ssize_t channels  # padded to whole vectors
    Py_ssize_t columns   # of the products: an even share of at most TASK_COLUMNS
    Py_ssize_t chunk     # channels
    Py_ssize_t input_stride  # between points
    Py_ssize_t product_stride
    Py_ssize_t groups    # of that many columns
    # A task is a block by a part of a group. If groups have several parts, those are early tasks, which leave their
    # products in shared memory. A later task then finishes a group in one band of a block's units.
    Py_ssize_t part_columns
    Py_ssize_t parts
    Py_ssize_t block_tasks  # 1, or one for each part
    bint streams_weights
    # Whether each block lies in one plane of a volume, and the next in the plane behind it. Their segments are then a
    # ring, of which the next block transforms only one.
    bint slides

cdef struct Tile:
    Py_ssize_t image  # of the output, where each plane of a volume counts as one
    Py_ssize_t entry  # of the batch
    Py_ssize_t plane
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
    const float** windows  # [tap, output] of a tile that is summed directly


cdef inline bint choose_tiling(Winograd* plan) noexcept nogil:
    cdef const Axis* axes = &plan.direct.windows.axes[1]
    cdef int index, size
    cdef Py_ssize_t sizes[2]
    for index in range(2):
        sizes[index] = axes[index].size if axes[index].stride == 1 else 0
    plan.along = sizes[1] >= sizes[0]
    plan.points, plan.size, plan.pieces, plan.segments = SQUARE, 3, 1, plan.direct.windows.axes[0].size
    if not sizes[0] == sizes[1] == 3:
        if plan.segments > 1:
            return False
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


cdef inline Py_ssize_t count_bands(const Winograd* plan) noexcept nogil:
    return plan.direct.windows.images * plan.direct.windows.axes[0].count * plan.tilings[0].units


cdef inline const float* plane_at(const Winograd* plan, const float* x, Py_ssize_t entry, Py_ssize_t plane,
                                  Py_ssize_t tap) noexcept nogil:
    """What one tap of a plane of the output meets, or NULL in the padding."""
    cdef const Axis* axis = &plan.direct.windows.axes[0]
    cdef Py_ssize_t index = input_index(axis, plane, tap)
    return x + entry * plan.direct.windows.image_step + index * axis.step if is_inside(axis, index) else NULL


cdef inline Py_ssize_t span(const Tiling* tiling) noexcept nogil:
    return tiling.outputs * tiling.spacing


cdef inline Py_ssize_t even_share(Py_ssize_t total, Py_ssize_t most) noexcept nogil:
    return ceiling_divide(total, ceiling_divide(total, max(most, 1)))


cdef inline Py_ssize_t choose_blocks(Winograd* plan, Py_ssize_t bands, Py_ssize_t units) noexcept nogil:
    """Of at most `units` each. Gives how many there are."""
    cdef Py_ssize_t adjoining = plan.tilings[0].units if plan.slides else bands
    plan.block[1] = even_share(plan.tilings[1].units, units)
    plan.block[0] = even_share(adjoining, units // plan.block[1])
    plan.blocks_across = ceiling_divide(plan.tilings[1].units, plan.block[1])
    return bands // adjoining * ceiling_divide(adjoining, plan.block[0]) * plan.blocks_across


cdef inline Py_ssize_t block_tiles(const Winograd* plan) noexcept nogil:
    return plan.block[0] * plan.block[1] * plan.tilings[0].spacing * plan.tilings[1].spacing


cdef inline Py_ssize_t filter_tiles(const Winograd* plan) noexcept nogil:
    """Transforming the weights costs as much as multiplying this many tiles by them."""
    return 13 if plan.points == SQUARE else 8


cdef inline Py_ssize_t divide_among(Winograd* plan, Py_ssize_t bands, Py_ssize_t most_units,
                                    Py_ssize_t threads) noexcept nogil:
    """Chooses the blocks and parts that leave the busiest thread least to do, and gives the count of blocks.

    Each further block transforms the weights again, and each further part the inputs.
    """
    cdef Py_ssize_t blocks = choose_blocks(plan, bands, most_units), fewest = blocks, best_units = most_units
    cdef Py_ssize_t columns = plan.columns, across, rounds, tasks, units, extra_columns = 0
    cdef double width, time, best = INFINITY
    while columns >= PANEL:
        across = plan.groups * ceiling_divide(plan.columns, columns)
        for rounds in range(ceiling_divide(fewest * across, threads), ceiling_divide(fewest * across, threads) + 2):
            blocks = rounds * threads // across
            units = ceiling_divide(bands * plan.tilings[1].units, blocks)
            if bands >= blocks:
                units = ceiling_divide(bands, blocks) * plan.tilings[1].units
            units = min(units, most_units)
            blocks = choose_blocks(plan, bands, units)
            tasks = ceiling_divide(blocks * across, threads)
            width = columns_of_thread(&plan.direct.epilogue, columns, across, tasks) + tasks * extra_columns
            time = ((block_tiles(plan) + filter_tiles(plan)) * width
                    + TRANSFORM_COLUMNS * ceiling_divide(tasks, across) * block_tiles(plan))
            if time < best:
                best, best_units, plan.part_columns = time, units, columns
        if fewest * plan.groups >= threads:  # whole groups can keep every thread busy, and need no shared memory
            break
        columns, extra_columns = columns // (2 * PANEL) * PANEL, PASSING_COLUMNS + LANES // 2  # narrow tiles are slower
    return choose_blocks(plan, bands, best_units)


cdef inline Failure prepare(Call* call) noexcept nogil:
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef Winograd* plan = <Winograd*>call.plan
    cdef Failure failure = prepare_windows(call, multiply_floats)
    cdef const Epilogue* epilogue = &plan.direct.epilogue
    cdef const Axis* planes = &plan.direct.windows.axes[0]
    cdef Py_ssize_t unit_tiles, units, bands, blocks, tiles, vectors, depth, threads
    cdef double operations
    if failure != NULL or call.flops == 0 or not choose_tiling(plan):
        plan.points = 0
        return failure
    plan.channels = ceiling_divide(plan.direct.windows.channels, LANES) * LANES
    plan.groups = ceiling_divide(epilogue.columns, TASK_COLUMNS)
    plan.part_columns = plan.columns = ceiling_divide(epilogue.columns, plan.groups * PANEL) * PANEL
    plan.chunk = even_share(plan.direct.windows.channels, CHUNK_FLOATS // plan.columns)
    plan.joined = 1
    if plan.points == SQUARE and plan.segments * plan.direct.windows.channels * plan.columns <= CHUNK_FLOATS:
        plan.joined = min(plan.segments, <Py_ssize_t>MAX_JOINED)
    depth, vectors = plan.segments * plan.channels, ceiling_divide(epilogue.columns, LANES)
    unit_tiles = plan.tilings[0].spacing * plan.tilings[1].spacing
    bands = count_bands(plan)
    plan.slides = (planes.size > 1 and planes.stride == planes.dilation == 1
                   and plan.tilings[0].units * plan.tilings[1].units * unit_tiles >= SLIDING_TILES)
    units = max(BLOCK_FLOATS // (plan.points * (depth + plan.columns)), MIN_TILES // (2 if plan.slides else 1))
    units = max(min(units, <Py_ssize_t>MAX_TILES) // unit_tiles, 1)
    blocks = choose_blocks(plan, bands, units)
    # In vector multiply-adds, each of which takes a half cycle. The others are transforms, which the cache limits.
    tiles = bands * plan.tilings[1].units * unit_tiles
    operations = plan.points * (<double>depth * vectors * (tiles + filter_tiles(plan) * blocks)
                                + <double>TRANSFORM_COLUMNS * tiles * (depth // LANES + vectors))
    if operations * 1.2 > call.flops / 2 / epilogue.columns * vectors:
        plan.points = 0
        return NULL
    threads = useful_threads(call, call.flops)
    if threads > 1:
        blocks = divide_among(plan, bands, units, threads)
    plan.parts = ceiling_divide(plan.columns, plan.part_columns)
    plan.block_tasks = plan.groups * plan.parts
    if plan.parts == 1 and blocks % threads == 0 and blocks < 4 * threads:
        plan.block_tasks = 1
    tiles = block_tiles(plan)
    # An odd number of cache lines between points spreads them over the cache's sets.
    plan.input_stride = (ceiling_divide(tiles * depth, 16) | 1) * 16
    plan.product_stride = (ceiling_divide(tiles * plan.columns, 16) | 1) * 16
    call.scratch_bytes = sizeof(float) * (plan.points * (plan.input_stride + plan.product_stride)
                                          + LINE * filter_stride(plan) + plan.channels)
    call.scratch_bytes += sizeof(float*) * plan.direct.windows.taps * MAX_OUTPUTS
    plan.streams_weights = plan.segments == 1 and inputs.weights.size * 4 >= STREAMED_BYTES
    call.tasks = blocks * plan.block_tasks
    if plan.parts > 1:
        call.early_tasks = call.tasks
        call.tasks += blocks * plan.block[0] * plan.groups
        call.shared_bytes = sizeof(float) * blocks * plan.groups * plan.points * plan.product_stride
    return NULL


cdef inline Py_ssize_t filter_stride(const Winograd* plan) noexcept nogil:
    return plan.joined * plan.chunk * plan.columns + 16


cdef inline void find_units(const Winograd* plan, Py_ssize_t number, Py_ssize_t* begin, Py_ssize_t* end) noexcept nogil:
    cdef Py_ssize_t plane, down, blocks_down, planes = plan.direct.windows.axes[0].count, units = plan.tilings[0].units
    if plan.slides:
        plane, number = number % planes, number // planes
        down, blocks_down = number // plan.blocks_across, ceiling_divide(units, plan.block[0])
        plane += down // blocks_down * planes
        begin[0] = plane * units + down % blocks_down * plan.block[0]
        end[0] = min(begin[0] + plan.block[0], (plane + 1) * units)
    else:
        begin[0] = number // plan.blocks_across * plan.block[0]
        end[0] = min(begin[0] + plan.block[0], count_bands(plan))
    begin[1] = number % plan.blocks_across * plan.block[1]
    end[1] = min(begin[1] + plan.block[1], plan.tilings[1].units)


cdef inline Py_ssize_t first_line(const Winograd* plan, Py_ssize_t band) noexcept nogil:
    cdef const Tiling* tiling = &plan.tilings[0]
    return band // tiling.units * plan.direct.windows.axes[1].count + band % tiling.units * span(tiling)


cdef inline Area area_between(const Winograd* plan, const Py_ssize_t* begin, const Py_ssize_t* end) noexcept nogil:
    cdef Area area
    area.top, area.left = first_line(plan, begin[0]), begin[1] * span(&plan.tilings[1])
    area.lines = first_line(plan, end[0]) - area.top
    area.width = min(end[1] * span(&plan.tilings[1]), plan.direct.windows.axes[2].count) - area.left
    return area


cdef inline Area area_of(const Winograd* plan, Py_ssize_t number) noexcept nogil:
    cdef Py_ssize_t begin[2]
    cdef Py_ssize_t end[2]
    find_units(plan, number, begin, end)
    return area_between(plan, begin, end)


cdef inline void list_between(const Winograd* plan, Block* block, const Py_ssize_t* begin,
                              const Py_ssize_t* end) noexcept nogil:
    cdef const Axis* axes = &plan.direct.windows.axes[1]
    cdef const Tiling* tilings = &plan.tilings[0]
    cdef Py_ssize_t band, unit, top, left, y, x, planes = plan.direct.windows.axes[0].count
    cdef Tile tile
    block.count = 0
    for band in range(begin[0], end[0]):
        tile.image, top = band // tilings[0].units, band % tilings[0].units * span(&tilings[0])
        tile.entry, tile.plane = tile.image // planes, tile.image % planes
        for y in range(top, min(top + tilings[0].spacing, axes[0].count)):
            for unit in range(begin[1], end[1]):
                left = unit * span(&tilings[1])
                for x in range(left, min(left + tilings[1].spacing, axes[1].count)):
                    tile.at[0], tile.at[1] = y, x
                    block.tiles[block.count] = tile
                    block.count += 1


cdef inline void list_tiles(const Winograd* plan, Block* block, Py_ssize_t number) noexcept nogil:
    cdef Py_ssize_t begin[2]
    cdef Py_ssize_t end[2]
    find_units(plan, number, begin, end)
    list_between(plan, block, begin, end)


cdef inline Area list_band(const Winograd* plan, Block* block, Py_ssize_t number, Py_ssize_t band,
                           Py_ssize_t* earlier) noexcept nogil:
    """Lists the tiles in one band of a block, if it has that many, and counts those before them."""
    cdef Py_ssize_t begin[2]
    cdef Py_ssize_t end[2]
    cdef Py_ssize_t last
    find_units(plan, number, begin, end)
    last, end[0] = end[0], min(begin[0] + band, end[0])
    list_between(plan, block, begin, end)
    earlier[0], begin[0], end[0] = block.count, end[0], min(end[0] + 1, last)
    list_between(plan, block, begin, end)
    return area_between(plan, begin, end)
