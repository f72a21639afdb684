"""Separable resampling of two neighbouring axes: [..., height, width, channels], or [..., height, width].

`resize.taps` turns a mode into a table per axis, of which positions each output blends and with what weights, and
`resize.images` applies two such tables. Channels-first images are the case of one channel. Each source row is resampled
along its width once, into a ring of rows that the height's taps then blend. Bytes go the other way round, since
blending rows also widens them to float32, and are rounded and clamped at the end.
"""
from libc.math cimport ceil, fabs, floor
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t
from libc.string cimport memcpy, memset

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.images.blend cimport CUBIC, NEAREST, Tap, blend, cubic_weight, modes_by_name, real
from bbrt.kernels.tensors.elementwise cimport Chain, Workspace, clear, plan_chain, run_chain
from bbrt.kernels.base.kernel cimport (
    FLOAT32, FLOAT64, UINT8, Call, Failure, Operand, borrow, ceiling_divide, floats, int64s, last_size, mismatch,
    row_stride_of, same_shape,
)
from bbrt.kernels.base.simd cimport (
    LANES, bits_of, clamp, load, load_part, shuffle, splat, store, store_part, to_floats, vf,
)
from bbrt.kernels.base.small_types cimport load_bytes, store_bytes
from bbrt.kernels.tensors.movement cimport copy_matrix


cdef enum:
    HALF_PIXEL, SYMMETRIC, PYTORCH_HALF_PIXEL, ALIGN_CORNERS, ASYMMETRIC, HALF_PIXEL_FOR_NEAREST, CROP

cdef enum:
    PREFER_FLOOR, PREFER_CEIL, FLOOR, CEIL, BY_DIRECTION

MODES = modes_by_name()
TRANSFORMS = {"half_pixel": HALF_PIXEL, "half_pixel_symmetric": SYMMETRIC, "pytorch_half_pixel": PYTORCH_HALF_PIXEL,
              "align_corners": ALIGN_CORNERS, "asymmetric": ASYMMETRIC, "tf_half_pixel_for_nn": HALF_PIXEL_FOR_NEAREST,
              "tf_crop_and_resize": CROP}
ROUNDINGS = {"round_prefer_floor": PREFER_FLOOR, "round_prefer_ceil": PREFER_CEIL, "floor": FLOOR, "ceil": CEIL,
             "by_direction": BY_DIRECTION}

cdef enum:
    TASK_POSITIONS = 4096  # so that only a long signal's table is shared among threads
    TASK_ELEMENTS = 16384  # a task's rows stay in cache for the epilogue
    FEW_CHANNELS = 8  # below this, a vector spans several pixels
    EXACT_HALVES = 1 << 22  # float32 holds every multiple of a half up to here

cdef struct TapInputs:
    Operand factor, crop

cdef struct TapOutputs:
    Operand indices, weights, outside

cdef struct TapParameters:
    int64_t length
    int64_t numerator, denominator  # the scale is factor * numerator / denominator
    int64_t mode, transform, rounding, antialias, exclude_outside
    double cubic_a


cdef Failure prepare_taps(Call* call) noexcept nogil:
    cdef const TapInputs* inputs = <TapInputs*>call.operands
    cdef const TapOutputs* outputs = <TapOutputs*>call.outputs
    cdef const TapParameters* parameters = <TapParameters*>call.parameters
    cdef Py_ssize_t count = outputs.indices.shape[0]
    if (inputs.factor.size != 1 or inputs.crop.size != 2 or not same_shape(&outputs.indices, &outputs.weights)
            or outputs.outside.size != count or outputs.indices.shape[1] < 1):
        return mismatch()
    if count and not 0 < parameters.length <= INT32_MAX:
        return "an empty axis cannot be resized to one that has elements"
    call.tasks = ceiling_divide(count, TASK_POSITIONS)
    call.nanoseconds = 20 + 4 * outputs.indices.size
    return NULL


cdef inline double source_coordinate(const Call* call, Py_ssize_t position) noexcept nogil:
    """Divides last, so that a position exactly between two pixels comes out exactly."""
    cdef const TapInputs* inputs = <TapInputs*>call.operands
    cdef const TapOutputs* outputs = <TapOutputs*>call.outputs
    cdef const TapParameters* parameters = <TapParameters*>call.parameters
    cdef int64_t transform = parameters.transform
    cdef double length = parameters.length, count = outputs.indices.shape[0], factor = floats(&inputs.factor)[0]
    cdef double numerator = factor * parameters.numerator, denominator = parameters.denominator, x
    cdef const double* crop = <double*>inputs.crop.data
    if transform == CROP:
        if count == 1:
            return 0.5 * (crop[0] + crop[1]) * (length - 1)
        return (crop[0] * (count - 1 - position) + crop[1] * position) * (length - 1) / (count - 1)
    if count == 1 and transform in (ALIGN_CORNERS, PYTORCH_HALF_PIXEL):
        return 0
    if transform == ALIGN_CORNERS:
        return position * (length - 1) / (count - 1)
    if transform == SYMMETRIC:
        return (position + 0.5 - count / 2) * denominator / numerator + (length - 1) / 2
    x = (position + (0 if transform == ASYMMETRIC else 0.5)) * denominator / numerator
    if factor != 1 and parameters.mode == NEAREST and x < EXACT_HALVES:
        x = <float>x  # the factor is a rounded float32: a third must still pick every third pixel
    return x if transform in (ASYMMETRIC, HALF_PIXEL_FOR_NEAREST) else x - 0.5


cdef inline double nearest(double x, int64_t rounding, double scale) noexcept nogil:
    if rounding == PREFER_FLOOR:
        return ceil(x - 0.5)
    if rounding == PREFER_CEIL:
        return floor(x + 0.5)
    return ceil(x) if rounding == CEIL or rounding == BY_DIRECTION and scale < 1 else floor(x)


cdef inline int64_t clamp_index(double x, double length) noexcept nogil:
    return <int64_t>min(x, length - 1) if x > 0 else 0


cdef Failure run_taps(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const TapInputs* inputs = <TapInputs*>call.operands
    cdef const TapOutputs* outputs = <TapOutputs*>call.outputs
    cdef const TapParameters* parameters = <TapParameters*>call.parameters
    cdef int64_t[::1] indices = int64s(&outputs.indices)
    cdef double[::1] weights = borrow(<double*>outputs.weights.data, outputs.weights.span)
    cdef uint8_t[::1] outside = borrow(<uint8_t*>outputs.outside.data, outputs.outside.span)
    cdef Py_ssize_t position, tap, taps = outputs.indices.shape[1]
    cdef double length = parameters.length, x, first, distance, weight, total
    cdef double scale = <double>floats(&inputs.factor)[0] * parameters.numerator / parameters.denominator
    cdef double squeeze = min(scale, 1.0) if parameters.antialias else 1.0
    cdef double reach = (2 if parameters.mode == CUBIC else 1) / squeeze
    if not scale > 0:
        return "scales must be greater than 0"
    for position in range(begin * TASK_POSITIONS, min(end * TASK_POSITIONS, outputs.indices.shape[0])):
        x = source_coordinate(call, position)
        outside[position] = not 0 <= x <= length - 1
        first = nearest(x, parameters.rounding, scale) if parameters.mode == NEAREST else floor(x - reach) + 1
        total = 0
        for tap in range(taps):
            distance = (first + tap - x) * squeeze
            if parameters.mode == NEAREST:
                weight = 1
            elif parameters.exclude_outside and not 0 <= first + tap < length:
                weight = 0
            elif parameters.mode == CUBIC:
                weight = cubic_weight(distance, parameters.cubic_a)
            else:
                weight = max(1 - fabs(distance), 0.0)
            # An unused tap stays at home, or a NaN beside it would leak in.
            indices[position * taps + tap] = clamp_index(first + tap if weight else x + 0.5, length)
            weights[position * taps + tap] = weight
            total += weight
        if total != 0 and (parameters.antialias or parameters.exclude_outside):
            for tap in range(taps):
                weights[position * taps + tap] /= total
    return NULL


cdef struct Inputs:  # x, and the tables of its height and its width. A lone tap's weight counts as 1.
    Operand x, down_indices, down_weights, across_indices, across_weights

cdef struct Parameters:
    int64_t has_channels

cdef struct Axis:
    Py_ssize_t length  # in the source
    Py_ssize_t count   # in the result
    Py_ssize_t taps

cdef struct Resize:
    Axis down
    Axis across
    Py_ssize_t channels
    Py_ssize_t source_stride  # between pixels
    Py_ssize_t target_stride
    Py_ssize_t source_row_stride
    Py_ssize_t target_row_stride
    Py_ssize_t row_size       # of a dense row of the result
    Py_ssize_t rows
    Py_ssize_t task_rows
    bint shuffles
    Py_ssize_t table_at       # where things lie in scratch, in bytes; the ring comes first
    Py_ssize_t taps_at
    Py_ssize_t staging_at     # for bytes: a blended row of the source, with room for whole vectors
    Chain chain

cdef struct PixelTap:  # takes the place of a Tap, with a weight that needs no converting
    Py_ssize_t offset
    float weight

cdef struct Shuffle:  # one tap of one vector of a row
    int32_t lanes[LANES]  # counted from `start`
    float weights[LANES]
    int32_t start
    int32_t is_near       # whether every lane lies in the two vectors from `start`


cdef bint read_axis(Axis* axis, const Call* call, int position, const Operand* indices,
                    const Operand* weights) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    axis.length = inputs.x.shape[position]
    axis.count, axis.taps = call.outputs.shape[position], indices.shape[1]
    return indices.shape[0] == axis.count and same_shape(indices, weights) and axis.taps > 0


cdef Failure prepare_images(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef Resize* plan = <Resize*>call.plan
    cdef const Operand* x = &inputs.x
    cdef const Operand* y = call.outputs
    cdef Py_ssize_t table_bytes, slot_bytes
    cdef bint has_channels = parameters.has_channels != 0
    cdef int axis, first = x.rank - 2 - has_channels
    if (first < 0 or x.rank != y.rank
            or not read_axis(&plan.down, call, first, &inputs.down_indices, &inputs.down_weights)
            or not read_axis(&plan.across, call, first + 1, &inputs.across_indices, &inputs.across_weights)):
        return mismatch()
    for axis in range(x.rank):
        if x.shape[axis] != y.shape[axis] and not first <= axis <= first + 1:
            return mismatch()
    if y.size == 0:
        call.tasks = 0
        return NULL
    if has_channels:
        plan.channels, plan.source_stride, plan.target_stride = last_size(x), row_stride_of(x), row_stride_of(y)
        plan.source_row_stride = plan.across.length * plan.source_stride
        plan.target_row_stride = plan.across.count * plan.target_stride
    else:
        plan.channels = plan.source_stride = plan.target_stride = 1
        plan.source_row_stride, plan.target_row_stride = row_stride_of(x), row_stride_of(y)
    plan.row_size = plan.across.count * plan.channels
    if x.size == 0 or <double>plan.row_size * (plan.down.taps + plan.across.taps) > 1e12:
        return mismatch()
    plan.rows = y.size // plan.row_size
    plan.task_rows = max(TASK_ELEMENTS // plan.row_size, 1 if plan.down.taps == 1 else 8)
    plan.shuffles = (x.type != FLOAT64 and plan.channels < FEW_CHANNELS
                     and <double>plan.across.length * plan.source_stride < INT32_MAX // 2)
    if x.type == UINT8 and plan.channels > 1 and plan.across.count < plan.across.length:
        plan.shuffles = False  # a vector's pixels would lie too far apart
    if plan.shuffles:
        table_bytes = ceiling_divide(plan.row_size, LANES) * plan.across.taps * sizeof(Shuffle)
    else:
        table_bytes = plan.across.count * plan.across.taps * sizeof(Tap)
    slot_bytes = (plan.row_size + LANES) * sizeof(float) if x.type == UINT8 else plan.row_size * x.itemsize
    plan.table_at = ceiling_divide(slot_bytes, 64) * 64 * plan.down.taps
    plan.taps_at = plan.table_at + table_bytes
    plan.staging_at = ceiling_divide(plan.taps_at + plan.down.taps * (sizeof(Tap) + sizeof(Py_ssize_t)), 64) * 64
    call.scratch_bytes = plan.staging_at
    if x.type == UINT8:
        call.scratch_bytes += (source_row_span(plan) + LANES) * sizeof(float)
    call.tasks = ceiling_divide(plan.rows, plan.task_rows)
    call.flops = 2.0 * y.size * (plan.down.taps + plan.across.taps - 2)
    return plan_chain(&plan.chain, call)


cdef inline Py_ssize_t index_at(const Operand* indices, Py_ssize_t entry, const Axis* axis) noexcept nogil:
    return min(max(int64s(indices)[entry], 0), axis.length - 1)


cdef inline double weight_at(const Operand* weights, Py_ssize_t entry, const Axis* axis) noexcept nogil:
    return borrow(<double*>weights.data, weights.span)[entry] if axis.taps > 1 else 1


cdef inline Py_ssize_t source_row_span(const Resize* plan) noexcept nogil:
    return (plan.across.length - 1) * plan.source_stride + plan.channels


cdef void plan_shuffles(Shuffle* table, const Resize* plan, const Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef Py_ssize_t vector, tap, lane, pixel, channel, entry, taps = plan.across.taps
    cdef int32_t low, high
    cdef Shuffle* step
    for tap in range(taps):
        pixel = channel = 0
        for vector in range(ceiling_divide(plan.row_size, LANES)):
            step = &table[vector * taps + tap]
            low, high = INT32_MAX, 0
            for lane in range(LANES):
                entry = min(pixel, plan.across.count - 1) * taps + tap
                step.lanes[lane] = index_at(&inputs.across_indices, entry, &plan.across) * plan.source_stride + channel
                step.weights[lane] = <float>weight_at(&inputs.across_weights, entry, &plan.across)
                low, high = min(low, step.lanes[lane]), max(high, step.lanes[lane])
                channel += 1
                if channel == plan.channels:
                    pixel, channel = pixel + 1, 0
            step.start = max(min(low, source_row_span(plan) - 2 * LANES), 0)
            step.is_near = high - step.start < 2 * LANES
            for lane in range(LANES):
                step.lanes[lane] -= step.start


cdef inline vf pick(const float* row, Py_ssize_t span, const Shuffle* step) noexcept nogil:
    cdef float gathered[LANES]
    cdef int lane
    if span < 2 * LANES:
        return shuffle(load_part(row, min(span, <Py_ssize_t>LANES)), load_part(row + LANES, max(span - LANES, 0)),
                       bits_of(load(<const float*>step.lanes)))
    if step.is_near:
        return shuffle(load(row + step.start), load(row + step.start + LANES), bits_of(load(<const float*>step.lanes)))
    for lane in range(LANES):
        gathered[lane] = row[step.start + step.lanes[lane]]
    return load(gathered)


cdef inline void resample_row(real* target, Py_ssize_t target_stride, const real* row, const Resize* plan,
                              const char* table, Py_ssize_t taps) noexcept nogil:
    cdef Py_ssize_t vector, tap, pixel, size = plan.row_size, span = source_row_span(plan), channels = plan.channels
    cdef const Shuffle* step = <const Shuffle*>table
    cdef vf total
    if real is float:
        if plan.shuffles:
            for vector in range(ceiling_divide(size, LANES)):
                total = pick(row, span, step)
                if taps > 1:
                    total = total * load(step.weights)
                for tap in range(1, taps):
                    total = total + pick(row, span, step + tap) * load(step[tap].weights)
                step += taps
                if (vector + 1) * LANES <= size:
                    store(target + vector * LANES, total)
                else:
                    store_part(target + vector * LANES, total, size % LANES)
            return
    for pixel in range(plan.across.count):
        blend(target + pixel * target_stride, row, <const Tap*>table + pixel * taps, taps, channels, False)


cdef void resample_across(real* target, Py_ssize_t target_stride, const real* row, const Resize* plan,
                          const char* table) noexcept nogil:
    """The usual counts of taps get loops of their own."""
    if plan.across.taps == 1:
        resample_row(target, target_stride, row, plan, table, 1)
    elif plan.across.taps == 2:
        resample_row(target, target_stride, row, plan, table, 2)
    else:
        resample_row(target, target_stride, row, plan, table, plan.across.taps)


cdef inline void blend_rows(real* target, const real* ring, const Tap* taps, Py_ssize_t count,
                            Py_ssize_t size) noexcept nogil:
    cdef Tap pair[2]
    if count == 2:
        pair[0], pair[1] = taps[0], taps[1]  # a copy stays in registers, since no store can change it
        blend(target, ring, pair, 2, size, False)
    else:
        blend(target, ring, taps, count, size, False)


cdef void resize_rows(real* y, const Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Resize* plan = <Resize*>call.plan
    cdef Py_ssize_t count = plan.down.taps, slot_size = plan.table_at // count // sizeof(real)
    cdef real* ring = <real*>scratch
    cdef const char* table = scratch + plan.table_at
    cdef Tap* taps = <Tap*>(scratch + plan.taps_at)
    cdef Py_ssize_t* held = <Py_ssize_t*>(taps + count)
    cdef const real* x = <real*>inputs.x.data
    cdef Py_ssize_t image = begin // plan.down.count, position = begin % plan.down.count, row, tap, source, slot, pixel
    cdef Py_ssize_t source_size = plan.source_row_stride
    cdef bint is_dense = plan.target_stride == plan.channels
    cdef real* target
    for row in range(begin, end):
        target = y + row * plan.target_row_stride
        if count == 1 and (is_dense or not plan.shuffles):
            source = image * plan.down.length + index_at(&inputs.down_indices, position, &plan.down)
            resample_across(target, plan.target_stride, x + source * source_size, plan, table)
        else:
            for tap in range(count):  # a position's rows are consecutive, so they never compete for a slot
                source = image * plan.down.length + index_at(&inputs.down_indices, position * count + tap, &plan.down)
                slot = source & (count - 1) if count & (count - 1) == 0 else source % count
                taps[tap] = Tap(slot * slot_size, weight_at(&inputs.down_weights, position * count + tap, &plan.down))
                if held[slot] != source:
                    held[slot] = source
                    resample_across(ring + slot * slot_size, plan.channels, x + source * source_size, plan, table)
            for pixel in range(1 if is_dense else plan.across.count):
                blend_rows(target + pixel * plan.target_stride, ring + pixel * plan.channels, taps, count,
                           plan.row_size if is_dense else plan.channels)
        position += 1
        if position == plan.down.count:
            image, position = image + 1, 0


cdef inline void blend_byte_rows(float* target, const uint8_t* image, const Tap* taps, Py_ssize_t count,
                                 Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t vector, tap, index
    cdef vf total, pixels
    for vector in range(size // LANES):
        total = splat(0)
        for tap in range(count):
            pixels = to_floats(load_bytes(image + taps[tap].offset + vector * LANES))
            total += splat(<float>taps[tap].weight) * pixels
        store(target + vector * LANES, total)
    memset(target + size - size % LANES, 0, (size % LANES + LANES) * sizeof(float))
    for index in range(size - size % LANES, size):
        for tap in range(count):
            target[index] += <float>taps[tap].weight * image[taps[tap].offset + index]


cdef inline void blend_pixels(float* target, const float* row, const PixelTap* table, const Resize* plan,
                              Py_ssize_t taps, Py_ssize_t vectors) noexcept nogil:
    """Works in whole vectors. What they spill past one pixel, the next overwrites."""
    cdef Py_ssize_t tap, vector, channels = plan.channels
    cdef vf total
    for _ in range(plan.across.count):
        for vector in range(vectors):
            total = splat(0)
            for tap in range(taps):
                total += splat(table[tap].weight) * load(row + table[tap].offset + vector * LANES)
            store(target + vector * LANES, total)
        target, table = target + channels, table + taps


cdef void round_row(char* target, float* row, const Resize* plan) noexcept nogil:
    """The bytes pass through the start of `row`."""
    cdef Py_ssize_t vector
    cdef vf x
    for vector in range(ceiling_divide(plan.row_size, LANES)):
        x = clamp(load(row + vector * LANES), splat(0), splat(255))
        store_bytes(<char*>row + vector * LANES, bits_of(x + splat(1 << 23)))  # the sum's last place is worth 1
    if plan.target_stride == plan.channels:
        memcpy(target, row, plan.row_size)
    else:
        copy_matrix(target, plan.target_stride, 1, <char*>row, plan.channels, 1, plan.across.count, plan.channels, 1)


cdef void resize_byte_row(const Call* call, Py_ssize_t row, char* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Resize* plan = <Resize*>call.plan
    cdef Py_ssize_t tap, count = plan.down.taps, first = row % plan.down.count * count, span = source_row_span(plan)
    cdef const uint8_t* image = <uint8_t*>inputs.x.data
    cdef const PixelTap* table = <PixelTap*>(scratch + plan.table_at)
    cdef Tap* taps = <Tap*>(scratch + plan.taps_at)
    cdef Tap pair[2]
    cdef float* blended = <float*>(scratch + plan.staging_at)
    cdef float* result = <float*>scratch
    image += row // plan.down.count * plan.down.length * plan.source_row_stride
    for tap in range(count):
        taps[tap] = Tap(index_at(&inputs.down_indices, first + tap, &plan.down) * plan.source_row_stride,
                        weight_at(&inputs.down_weights, first + tap, &plan.down))
    if count == 1 or count == 2 and taps[1].weight == 0:
        pair[0] = taps[0]  # a copy stays in registers
        blend_byte_rows(blended, image, pair, 1, span)
    elif count == 2:
        pair[0], pair[1] = taps[0], taps[1]
        blend_byte_rows(blended, image, pair, 2, span)
    else:
        blend_byte_rows(blended, image, taps, count, span)
    if plan.shuffles:
        resample_across(result, plan.channels, blended, plan, <char*>table)
    elif plan.channels <= LANES and plan.across.taps == 1:
        blend_pixels(result, blended, table, plan, 1, 1)
    elif plan.channels <= LANES and plan.across.taps == 2:
        blend_pixels(result, blended, table, plan, 2, 1)
    else:
        blend_pixels(result, blended, table, plan, plan.across.taps, ceiling_divide(plan.channels, LANES))
    round_row(call.outputs.data + row * plan.target_row_stride, result, plan)


cdef Failure run_images(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Resize* plan = <Resize*>call.plan
    cdef Tap* table = <Tap*>(scratch + plan.table_at)
    cdef Py_ssize_t* held = <Py_ssize_t*>(scratch + plan.taps_at + plan.down.taps * sizeof(Tap))
    cdef Py_ssize_t entry, task, first, last, row
    cdef Tap tap
    cdef Workspace workspace
    cdef Failure failure
    clear(&workspace)
    for entry in range(plan.down.taps):
        held[entry] = -1
    if plan.shuffles:
        plan_shuffles(<Shuffle*>table, plan, call)
    else:
        for entry in range(inputs.across_indices.size):
            tap = Tap(index_at(&inputs.across_indices, entry, &plan.across) * plan.source_stride,
                      weight_at(&inputs.across_weights, entry, &plan.across))
            if inputs.x.type == UINT8:
                (<PixelTap*>table)[entry] = PixelTap(tap.offset, <float>tap.weight)
            else:
                table[entry] = tap
    for task in range(begin, end):
        first, last = task * plan.task_rows, min((task + 1) * plan.task_rows, plan.rows)
        if inputs.x.type == UINT8:
            for row in range(first, last):
                resize_byte_row(call, row, scratch)
        elif inputs.x.type == FLOAT32:
            resize_rows(<float*>call.outputs.data, call, first, last, scratch)
        else:
            resize_rows(<double*>call.outputs.data, call, first, last, scratch)
        failure = run_chain(&plan.chain, call, &workspace, first * plan.row_size, last * plan.row_size)
        if failure != NULL:
            return failure
    return NULL


cdef TapInputs TAP_INPUTS
cdef TapOutputs TAP_OUTPUTS
cdef TapParameters TAP_PARAMETERS
declare("resize.taps", prepare_taps, run_taps, 0, Contract(
    inputs=[rule(TAP_INPUTS.factor, "float32:dense"), rule(TAP_INPUTS.crop, "float64:dense")],
    outputs=[rule(TAP_OUTPUTS.indices, "int64:dense:2"), rule(TAP_OUTPUTS.weights, "float64:dense:2"),
             rule(TAP_OUTPUTS.outside, "bool:dense:1")],
    parameters=TAP_PARAMETERS))

cdef Inputs INPUTS
cdef Parameters PARAMETERS
declare("resize.images", prepare_images, run_images, sizeof(Resize), Contract(
    inputs=[rule(INPUTS.x, "float32|float64|uint8:matrix"),
            rule(INPUTS.down_indices, "int64:dense:2"), rule(INPUTS.down_weights, "float64:dense:2"),
            rule(INPUTS.across_indices, "int64:dense:2"), rule(INPUTS.across_weights, "float64:dense:2")],
    outputs="same:matrix", parameters=PARAMETERS, takes_epilogue=True))
