"""softmax(Q K' scale + masks) V, a block of queries by a block of keys at a time, with no full score matrix.

Each row keeps its greatest score and its sum of weights so far, and rescales what it has when the greatest grows. The
query heads that share a key head are rows of the same product, so keys and values are read once for the whole group.

The output is [batch, queries, heads, width]. Keys that get no weight may be skipped, so a NaN among them need not
reach the output.

With few heads and few queries, as in decoding, each block of keys is an early task, and later tasks merge their sums.
That is so at any thread count.

A sharp head has weights that would be denormal, which are slow on Intel CPUs, and yet can show beside a large value. So
all weights are multiplied by a power of two, which the final division cancels.
"""
from libc.math cimport INFINITY, isfinite
from libc.math cimport exp as double_exp
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport Call, Failure, Operand, borrow, ceiling_divide, floats, int64s, mismatch
from bbrt.kernels.base.maths cimport exp, lifted_exp, power_of_two, tanh, zero_if_exp_vanishes
from bbrt.kernels.base.simd cimport (
    LANES, choose, exchange, first_lane, is_less, lane_numbers, larger, load, load_part, maximum_lane, splat,
    splat_integer, store, store_part, sum_lanes, to_floats, vf,
)
from bbrt.kernels.products.few_rows cimport FEW_ROWS, Matrix, multiply_in_place
from bbrt.kernels.products.tile cimport PANEL, Product, multiply, pack_panels, start_product


cpdef enum:  # guards: which rows give zeros instead of NaN
    NO_ROWS, MASKED_ROWS, NAN_ROWS

cdef enum:
    BLOCK_ROWS = 48  # whole tiles of rows, which share each block of keys
    BLOCK_KEYS = 256  # the scores of a block are 48 KB
    ENOUGH_TASKS = 64  # for as many threads as there can be; with fewer, the keys are divided too
    TRIMMED_KEYS = 64  # in shorter rows, looking for a masked end costs more than it saves
    LIFT = 64  # the least weight times a value of 1e-12 is then normal, and the greatest times 1e16 is finite

cdef struct Inputs:
    Operand queries       # [batch, heads, queries, depth]
    Operand keys, values  # [batch, key heads, keys, depth or width]
    # The rest are absent if their rank is 0. These two broadcast to [batch, heads, queries, keys]:
    Operand select     # where it differs from `selected`, the score becomes `fill`
    Operand bias       # added to the scores after that
    # These hold one value or all:
    Operand lengths    # per batch: how many keys count
    Operand positions  # per batch: the first query's place among the keys, in place of `position`
    Operand sinks      # per head: one more score, of a key whose value is zero
    # With this, the sequences lie end to end in a batch of one. The masks keep their shape, with `longest` tokens.
    Operand starts     # each sequence's first token, and then the last one's end

cdef struct Parameters:
    double scale, softcap, fill
    int64_t selected, guard
    int64_t left, right  # a query at place p sees keys p - left to p + right; -1 lifts a limit
    int64_t position
    int64_t longest

cdef struct Plan:
    Py_ssize_t key_heads
    Py_ssize_t group  # query heads per key head
    Py_ssize_t queries
    Py_ssize_t keys
    Py_ssize_t depth
    Py_ssize_t width
    Py_ssize_t block_rows
    Py_ssize_t row_blocks
    Py_ssize_t key_blocks  # where the keys are divided among tasks
    Py_ssize_t score_stride
    Py_ssize_t slots  # blocks of packed keys and values that the scratch keeps; 0 when they are read in place
    Py_ssize_t slot_floats
    Py_ssize_t mask_strides[2][4]
    float scale
    float softcap
    float fill

cdef struct Row:
    const uint8_t* select
    const float* bias
    float* output
    Py_ssize_t first  # it sees the keys from `first` up to `last`
    Py_ssize_t last
    float greatest
    float total

cdef struct Task:
    Py_ssize_t batch
    Py_ssize_t key_head
    Py_ssize_t place  # where the sequence lies in the operands: along the batch, and along the tokens
    Py_ssize_t start
    Py_ssize_t query_count
    Py_ssize_t length
    Py_ssize_t row_count
    Py_ssize_t first  # the keys that any row sees
    Py_ssize_t last
    bint is_lifted
    float* scores
    float* sums
    float* packed
    Py_ssize_t* tags  # which block each slot holds
    Row rows[BLOCK_ROWS]
    const float* queries[BLOCK_ROWS]
    const float* weights[BLOCK_ROWS]


cdef inline Py_ssize_t whole_panels(Py_ssize_t count) noexcept nogil:
    return ceiling_divide(count, PANEL) * PANEL


cdef inline Py_ssize_t entry(const Operand* operand, Py_ssize_t index) noexcept nogil:
    return index if operand.size > 1 else 0


cdef inline Py_ssize_t bounded(int64_t value, Py_ssize_t low, Py_ssize_t high) noexcept nogil:
    return min(max(<Py_ssize_t>value, low), high)


cdef inline float peak_weight(const Task* task) noexcept nogil:
    return first_lane(power_of_two(splat_integer(LIFT if task.is_lifted else 0)))


cdef inline vf weigh_scores(float* scores, Py_ssize_t count, vf shift, bint is_lifted) noexcept nogil:
    """Replaces scores by their weights, and gives each lane's sum."""
    cdef vf x, weight, total = splat(0)
    cdef Py_ssize_t vector
    for vector in range(ceiling_divide(count, LANES)):
        x = load(scores + vector * LANES) - shift
        weight = zero_if_exp_vanishes(x, lifted_exp(x, LIFT)) if is_lifted else exp(x)
        store(scores + vector * LANES, weight)
        total += weight
    return total


cdef void trim(const Plan* plan, const Call* call, Row* row) noexcept nogil:
    """Leaves out the masked keys at a row's end: exporters give both padding and causality as masks."""
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef Py_ssize_t last = row.last
    cdef float greatest
    if inputs.select.rank:
        if plan.fill == -INFINITY and plan.mask_strides[0][3] == 1:
            while row.last > row.first + 1 and (row.select[row.last - 1] != 0) != (parameters.selected != 0):
                row.last -= 1
    elif plan.mask_strides[1][3] == 1:
        # A mask may hold the lowest finite number, which hides a key only while some other is not so hidden.
        while last - LANES >= row.first:
            greatest = maximum_lane(load(row.bias + last - LANES))
            if not greatest < -1e37:
                row.last = last if greatest > -1e30 else row.last
                return
            last -= LANES


cdef inline void find_sequence(const Plan* plan, const Call* call, Task* task) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef Py_ssize_t end, tokens = inputs.queries.shape[2]
    task.place, task.start, task.query_count = task.batch, 0, plan.queries
    if inputs.starts.rank:
        task.place, task.start = 0, bounded(int64s(&inputs.starts)[task.batch], 0, tokens)
        end = bounded(int64s(&inputs.starts)[task.batch + 1], task.start, tokens)
        task.query_count = min(end - task.start, plan.queries)


cdef void start_rows(const Plan* plan, const Call* call, Task* task, Py_ssize_t first_row) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef const Py_ssize_t* strides
    cdef Py_ssize_t far = (<Py_ssize_t>1) << 50  # beyond any size, yet far from overflowing
    cdef Py_ssize_t left = bounded(parameters.left, -1, far), right = bounded(parameters.right, -1, far)
    cdef Py_ssize_t head = task.key_head * plan.group + first_row // task.query_count
    cdef Py_ssize_t query = first_row % task.query_count
    cdef Py_ssize_t index, batch = task.batch, position = parameters.position
    cdef Row* row
    task.length = task.query_count if inputs.starts.rank else plan.keys
    if inputs.lengths.rank:
        task.length = bounded(int64s(&inputs.lengths)[entry(&inputs.lengths, batch)], 0, task.length)
    if inputs.positions.rank:
        position = int64s(&inputs.positions)[entry(&inputs.positions, batch)]
    position = bounded(position, -far, far)
    task.first, task.last = task.length, 0
    for index in range(task.row_count):
        row = &task.rows[index]
        strides = inputs.queries.strides
        task.queries[index] = (<float*>inputs.queries.data + task.place * strides[0] + head * strides[1]
                               + (task.start + query) * strides[2])
        task.weights[index] = task.scores + index * plan.score_stride
        strides = call.outputs.strides
        row.output = &floats(call.outputs)[task.place * strides[0] + (task.start + query) * strides[1]
                                           + head * strides[2]]
        strides = plan.mask_strides[0]
        row.select = <uint8_t*>inputs.select.data + batch * strides[0] + head * strides[1] + query * strides[2]
        strides = plan.mask_strides[1]
        row.bias = <float*>inputs.bias.data + batch * strides[0] + head * strides[1] + query * strides[2]
        row.first = 0 if left < 0 else max(position + query - left, 0)
        row.last = task.length if right < 0 else min(position + query + right + 1, task.length)
        if row.last - row.first >= TRIMMED_KEYS:
            trim(plan, call, row)
        row.greatest, row.total = -INFINITY, 0
        if inputs.sinks.rank:
            row.greatest, row.total = floats(&inputs.sinks)[entry(&inputs.sinks, head)], peak_weight(task)
        task.first, task.last = min(task.first, row.first), max(task.last, row.last)
        query += 1
        if query == task.query_count:
            head, query = head + 1, 0


cdef void select_scores(float* data, const uint8_t* flags, Py_ssize_t stride, Py_ssize_t count, bint selected,
                        float scale, float fill) noexcept nogil:
    cdef float[::1] scores = borrow(data, count)
    cdef uint8_t[::1] mask = borrow(<uint8_t*>flags, (count - 1) * stride + 1)
    cdef Py_ssize_t key
    for key in range(count):
        scores[key] *= scale
    for key in range(count):
        scores[key] = scores[key] if (mask[key * stride] != 0) == selected else fill


cdef inline vf scale_scores(float* scores, Py_ssize_t count, vf scale, const float* bias, vf constant) noexcept nogil:
    """Scales and biases them, and pads them with -inf to whole vectors. Gives their maximum, in every lane."""
    cdef vf x, greatest = splat(-INFINITY)
    cdef Py_ssize_t key = 0
    cdef int step
    while key + LANES <= count:
        x = load(scores + key) * scale + (constant if bias == NULL else load(bias + key))
        store(scores + key, x)
        greatest = larger(x, greatest)
        key += LANES
    if key < count:
        x = load(scores + key) * scale + (constant if bias == NULL else load_part(bias + key, count - key))
        x = choose(is_less(to_floats(lane_numbers()), splat(count - key)), x, splat(-INFINITY))
        store(scores + key, x)
        greatest = larger(x, greatest)
    for step in range(4):
        if (1 << step) < LANES:
            greatest = larger(greatest, exchange(greatest, 1 << step))
    return greatest


cdef inline float mask_row(const Plan* plan, const Call* call, const Row* row, float* scores, Py_ssize_t first,
                           Py_ssize_t count) noexcept nogil:
    """Finishes the scores of `count` keys from `first` on, and gives their maximum."""
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef float scale = plan.scale
    cdef Py_ssize_t vector, stride = plan.mask_strides[0][3]
    if plan.softcap != 0:
        for vector in range(ceiling_divide(count, LANES)):
            store(scores + vector * LANES, tanh(load(scores + vector * LANES) * splat(scale / plan.softcap)))
        scale = plan.softcap
    if inputs.select.rank:
        select_scores(scores, row.select + first * stride, stride, count, parameters.selected != 0, scale,
                      plan.fill)
        scale = 1
    if plan.mask_strides[1][3]:
        return first_lane(scale_scores(scores, count, splat(scale), row.bias + first, splat(0)))
    return first_lane(scale_scores(scores, count, splat(scale), NULL,
                                   splat(row.bias[0] if inputs.bias.rank else 0)))


cdef void weigh(const Plan* plan, const Call* call, Task* task, Py_ssize_t block, Py_ssize_t keys) noexcept nogil:
    """Turns a block's scores into weights. There are two passes, so that neighbouring rows overlap in the pipeline."""
    cdef float maxima[BLOCK_ROWS]
    cdef Py_ssize_t index, first, last, vector
    cdef float* scores
    cdef float* sums
    cdef Row* row
    cdef vf shift, total, decay
    for index in range(task.row_count):
        row = &task.rows[index]
        first, last = bounded(row.first - block, 0, keys), bounded(row.last - block, 0, keys)
        maxima[index] = row.greatest
        if first < last:
            scores = task.scores + index * plan.score_stride + first
            maxima[index] = max(row.greatest, mask_row(plan, call, row, scores, block + first, last - first))
    for index in range(task.row_count):
        row = &task.rows[index]
        first, last = bounded(row.first - block, 0, keys), bounded(row.last - block, 0, keys)
        scores = task.scores + index * plan.score_stride
        shift = splat(0 if maxima[index] == -INFINITY else maxima[index])
        if task.is_lifted:  # so that each loop has a constant
            total = weigh_scores(scores + first, last - first, shift, True)
        else:
            total = weigh_scores(scores + first, last - first, shift, False)
        if first > 0:
            memset(scores, 0, first * sizeof(float))
        if last < keys:
            memset(scores + last, 0, (keys - last) * sizeof(float))
        if row.total != 0 and maxima[index] != row.greatest:
            decay = exp(splat(row.greatest) - shift)
            row.total *= first_lane(decay)
            sums = task.sums + index * whole_panels(plan.width)
            for vector in range(ceiling_divide(plan.width, LANES)):
                store(sums + vector * LANES, load(sums + vector * LANES) * decay)
        row.greatest = maxima[index]
        row.total += sum_lanes(total)


cdef inline const float* start_of(const Operand* operand, const Task* task, Py_ssize_t key) noexcept nogil:
    return (<const float*>operand.data + task.place * operand.strides[0] + task.key_head * operand.strides[1]
            + (task.start + key) * operand.strides[2])


cdef void attend(const Plan* plan, const Call* call, Task* task, Py_ssize_t block, bint accumulates) noexcept nogil:
    """Adds the keys of one block to the task's sums."""
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef Py_ssize_t count = min(<Py_ssize_t>BLOCK_KEYS, task.last - block)
    cdef Py_ssize_t packed_count = min(<Py_ssize_t>BLOCK_KEYS, task.length - block), slot, tag
    cdef Matrix keys = Matrix(start_of(&inputs.keys, task, block), plan.depth, count, inputs.keys.strides[3],
                              inputs.keys.strides[2])
    cdef Matrix values = Matrix(start_of(&inputs.values, task, block), count, plan.width, inputs.values.strides[2],
                                inputs.values.strides[3])
    cdef float* packed_keys
    cdef float* packed_values
    cdef Product product
    if plan.slots == 0:
        multiply_in_place(task.scores, plan.score_stride, task.queries, task.row_count, &keys, False)
        weigh(plan, call, task, block, count)
        multiply_in_place(task.sums, whole_panels(plan.width), task.weights, task.row_count, &values, accumulates)
        return
    slot = block // BLOCK_KEYS if plan.slots > 1 else 0
    tag = (task.batch * plan.key_heads + task.key_head) * plan.keys + block
    packed_keys = task.packed + slot * plan.slot_floats
    packed_values = packed_keys + whole_panels(packed_count) * plan.depth
    if task.tags[slot] != tag:
        task.tags[slot] = tag
        pack_panels(packed_keys, keys.data, plan.depth, packed_count, keys.depth_stride, keys.column_stride)
        pack_panels(packed_values, values.data, packed_count, plan.width, values.depth_stride, values.column_stride)
    start_product(&product)
    product.rows, product.row_count = task.queries, task.row_count
    product.depth, product.columns = plan.depth, whole_panels(count)
    product.panels, product.panel_stride = packed_keys, plan.depth * PANEL
    product.output, product.output_stride = task.scores, plan.score_stride
    multiply(&product)
    weigh(plan, call, task, block, count)
    product.rows, product.depth, product.columns = task.weights, count, whole_panels(plan.width)
    product.panels, product.panel_stride = packed_values, packed_count * PANEL
    product.ends_panels = True  # unlike the keys, whose last tiles fetch the values
    product.output, product.output_stride = task.sums, product.columns
    if accumulates:
        product.addend, product.addend_stride = product.output, product.output_stride
    multiply(&product)


cdef bint finish_rows(const Plan* plan, const Task* task, int64_t guard) noexcept nogil:
    """Writes the output, and tells whether it is finite."""
    cdef Py_ssize_t index, column, width = plan.width
    cdef const Row* row
    cdef const float* sums
    cdef vf scale, y, probe = splat(0)
    for index in range(task.row_count):
        row = &task.rows[index]
        if (row.first >= row.last or guard == MASKED_ROWS and row.total == 0
                or guard == NAN_ROWS and not row.total > 0):
            memset(row.output, 0, width * sizeof(float))
            continue
        sums, scale, column = task.sums + index * whole_panels(width), splat(<float>1 / row.total), 0
        while column + LANES <= width:
            y = load(sums + column) * scale
            store(row.output + column, y)
            probe += y
            column += LANES
        if column < width:
            y = load_part(sums + column, width - column) * scale
            store_part(row.output + column, y, width - column)
            probe += y
    return isfinite(sum_lanes(probe))


cdef bint attend_rows(const Plan* plan, const Call* call, Task* task, Py_ssize_t first_row,
                      bint is_lifted) noexcept nogil:
    """Does one task, and tells whether its output is finite."""
    cdef Py_ssize_t block, first_block
    task.is_lifted = is_lifted
    start_rows(plan, call, task, first_row)
    block = first_block = task.first - task.first % BLOCK_KEYS
    while block < task.last:
        attend(plan, call, task, block, block > first_block)
        block += BLOCK_KEYS
    return finish_rows(plan, task, (<Parameters*>call.parameters).guard)


cdef inline Py_ssize_t part_floats(const Plan* plan) noexcept nogil:
    """What a block of keys leaves: the rows' sums, then their greatest scores, then their totals."""
    return plan.block_rows * whole_panels(plan.width) + whole_panels(2 * plan.block_rows)


cdef inline void start_head(const Plan* plan, const Call* call, Task* task, Py_ssize_t head) noexcept nogil:
    """All the rows of a key head, which is numbered across the batch."""
    task.batch, task.key_head = head // plan.key_heads, head % plan.key_heads
    task.row_count, task.is_lifted = plan.block_rows, True
    find_sequence(plan, call, task)
    start_rows(plan, call, task, 0)


cdef void attend_blocks(const Plan* plan, const Call* call, Task* task, Py_ssize_t begin,
                        Py_ssize_t end) noexcept nogil:
    cdef Py_ssize_t number, block, index
    cdef float* peaks
    for number in range(begin, end):
        block = number % plan.key_blocks * BLOCK_KEYS
        if number == begin or block == 0:
            start_head(plan, call, task, number // plan.key_blocks)
        if not task.first - BLOCK_KEYS < block < task.last:
            continue
        task.sums = <float*>call.shared + number * part_floats(plan)
        peaks = task.sums + task.row_count * whole_panels(plan.width)
        for index in range(task.row_count):
            task.rows[index].greatest, task.rows[index].total = -INFINITY, 0
        attend(plan, call, task, block, False)
        for index in range(task.row_count):
            peaks[index], peaks[task.row_count + index] = task.rows[index].greatest, task.rows[index].total


cdef void merge_row(const Plan* plan, Task* task, Py_ssize_t index, const float* parts) noexcept nogil:
    """A block's factor is a double: it may be denormal as a float, and yet show beside a large value."""
    cdef Row* row = &task.rows[index]
    cdef Py_ssize_t stride = whole_panels(plan.width), peak = task.row_count * stride + index, block, column
    cdef Py_ssize_t first = task.first // BLOCK_KEYS, last = ceiling_divide(max(task.last, 0), BLOCK_KEYS)
    cdef float* sums = <float*>memset(task.sums + index * stride, 0, stride * sizeof(float))
    cdef const float* part
    cdef double factor, greatest = row.greatest
    for block in range(first, last):
        greatest = max(greatest, <double>parts[block * part_floats(plan) + peak])
    if greatest == -INFINITY:
        greatest = 0
    row.total = <float>(row.total * double_exp(row.greatest - greatest))
    for block in range(first, last):
        part = parts + block * part_floats(plan)
        factor = double_exp(part[peak] - greatest)
        row.total += <float>(factor * part[peak + task.row_count])
        for column in range(plan.width):
            sums[column] += <float>(factor * part[index * stride + column])


cdef void merge_blocks(const Plan* plan, const Call* call, Task* task, Py_ssize_t head) noexcept nogil:
    cdef Py_ssize_t index
    start_head(plan, call, task, head)
    for index in range(task.row_count):
        merge_row(plan, task, index, <float*>call.shared + head * plan.key_blocks * part_floats(plan))
    if not finish_rows(plan, task, (<Parameters*>call.parameters).guard):  # the lift may have made a sum overflow
        attend_rows(plan, call, task, 0, False)


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Plan* plan = <Plan*>call.plan
    cdef Py_ssize_t slot, head, first_row = begin % plan.row_blocks * plan.block_rows
    cdef Task task
    task.scores = <float*>scratch
    task.sums = task.scores + plan.block_rows * plan.score_stride
    task.packed = task.sums + plan.block_rows * whole_panels(plan.width)
    task.tags = <Py_ssize_t*>(task.packed + plan.slots * plan.slot_floats)
    for slot in range(plan.slots):
        task.tags[slot] = -1
    if begin < call.early_tasks:
        attend_blocks(plan, call, &task, begin, end)
        return NULL
    if call.early_tasks:
        for head in range(begin - call.early_tasks, end - call.early_tasks):
            merge_blocks(plan, call, &task, head)
        return NULL
    task.batch, task.key_head = begin // plan.row_blocks // plan.key_heads, begin // plan.row_blocks % plan.key_heads
    for _ in range(end - begin):
        find_sequence(plan, call, &task)
        task.row_count = min(plan.block_rows, plan.group * task.query_count - first_row)
        if task.row_count > 0 and not attend_rows(plan, call, &task, first_row, True):
            attend_rows(plan, call, &task, first_row, False)  # the lift may have made a sum overflow
        first_row += plan.block_rows
        if first_row >= plan.group * plan.queries:
            task.key_head, first_row = task.key_head + 1, 0
        if task.key_head == plan.key_heads:
            task.batch, task.key_head = task.batch + 1, 0
    return NULL


cdef bint plan_mask(Py_ssize_t* strides, const Operand* mask, const Py_ssize_t* scores) noexcept nogil:
    """False unless the mask is absent or broadcasts to the scores' shape."""
    cdef int axis
    for axis in range(4):
        strides[axis] = 0
        if mask.rank == 4 and mask.shape[axis] != 1:
            strides[axis] = mask.strides[axis]
            if mask.shape[axis] != scores[axis]:
                return False
    return mask.rank == 0 or mask.rank == 4


cdef bint has_one_or_all(const Operand* operand, Py_ssize_t count) noexcept nogil:
    return operand.size == 1 or operand.size == count


cdef bint is_contiguous_either_way(const Operand* operand) noexcept nogil:
    return operand.strides[2] == 1 or operand.strides[3] == 1


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef Plan* plan = <Plan*>call.plan
    cdef const Py_ssize_t* keys = inputs.keys.shape
    cdef const Py_ssize_t* values = inputs.values.shape
    cdef const Py_ssize_t* output = call.outputs.shape
    cdef Py_ssize_t batch = inputs.queries.shape[0], heads = inputs.queries.shape[1], rows, block_keys
    cdef Py_ssize_t scores[4]
    cdef double all_rows = <double>batch * heads * inputs.queries.shape[2], pairs = all_rows * keys[2]
    plan.queries, plan.depth = inputs.queries.shape[2], inputs.queries.shape[3]
    plan.key_heads, plan.keys, plan.width = keys[1], keys[2], values[3]
    plan.group = heads // max(plan.key_heads, 1)
    scores[:] = [batch, heads, plan.queries, plan.keys]
    if (keys[0] != batch or values[0] != batch or values[1] != keys[1] or values[2] != keys[2] or keys[3] != plan.depth
            or output[0] != batch or output[1] != plan.queries or output[2] != heads or output[3] != plan.width
            or plan.group * plan.key_heads != heads or not has_one_or_all(&inputs.sinks, heads)):
        return mismatch()
    if inputs.starts.rank:
        if batch != 1 or plan.queries != plan.keys or inputs.starts.size < 1 or parameters.longest < 0:
            return mismatch()
        batch = inputs.starts.size - 1
        scores[:] = [batch, heads, parameters.longest, parameters.longest]
        pairs *= 1.0 / max(batch, 1)  # as if they were of one length
        plan.queries = plan.keys = min(plan.keys, <Py_ssize_t>parameters.longest)
    if not has_one_or_all(&inputs.lengths, batch) or not has_one_or_all(&inputs.positions, batch):
        return mismatch()
    if not (plan_mask(plan.mask_strides[0], &inputs.select, scores)
            and plan_mask(plan.mask_strides[1], &inputs.bias, scores)):
        return "the mask does not broadcast to [batch, heads, queries, keys]"
    if call.outputs.size == 0 or plan.queries == 0:
        call.tasks = 0
        return NULL
    plan.scale, plan.softcap = <float>parameters.scale, <float>parameters.softcap
    plan.fill = <float>parameters.fill
    rows, block_keys = plan.group * plan.queries, min(plan.keys, <Py_ssize_t>BLOCK_KEYS)
    plan.block_rows = min(rows, ceiling_divide(rows, ceiling_divide(rows, BLOCK_ROWS) * 6) * 6)
    plan.row_blocks = ceiling_divide(rows, plan.block_rows)
    plan.score_stride = whole_panels(block_keys) + PANEL  # a window's first key may be anywhere in a vector
    plan.slot_floats = whole_panels(block_keys) * plan.depth + block_keys * whole_panels(plan.width)
    plan.slots = ceiling_divide(plan.keys, BLOCK_KEYS) if plan.row_blocks > 1 else 1
    if rows <= FEW_ROWS and is_contiguous_either_way(&inputs.keys) and is_contiguous_either_way(&inputs.values):
        plan.slots = 0
    call.scratch_bytes = (plan.block_rows * (plan.score_stride + whole_panels(plan.width)) * sizeof(float)
                          + plan.slots * (plan.slot_floats * sizeof(float) + sizeof(Py_ssize_t)))
    call.tasks = batch * plan.key_heads * plan.row_blocks
    if call.tasks < ENOUGH_TASKS and plan.row_blocks == 1 and plan.keys > BLOCK_KEYS:
        plan.key_blocks = ceiling_divide(plan.keys, BLOCK_KEYS)
        call.early_tasks = call.tasks * plan.key_blocks
        call.tasks += call.early_tasks
        call.shared_bytes = call.early_tasks * part_floats(plan) * sizeof(float)
    call.flops = 2 * pairs * (plan.depth + plan.width)
    call.nanoseconds = 100 * call.tasks + 15 * all_rows + call.flops / 80 + call.traffic / 50
    return NULL


cdef Inputs INPUTS
cdef Parameters PARAMETERS
declare("attention.softmax", prepare, run, sizeof(Plan), Contract(
    inputs=[rule(INPUTS.queries, "float32:rows:4"), rule(INPUTS.keys, "float32:strided:4"),
            rule(INPUTS.values, "float32:strided:4"), rule(INPUTS.select, "bool:rows"),
            rule(INPUTS.bias, "float32:rows"), rule(INPUTS.lengths, "int64:dense"),
            rule(INPUTS.positions, "int64:dense"), rule(INPUTS.sinks, "float32:dense"),
            rule(INPUTS.starts, "int64:dense")],
    outputs="float32:rows:4", parameters=PARAMETERS))
