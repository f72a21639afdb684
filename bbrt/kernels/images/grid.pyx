"""Interpolates x [batch, sizes..., channels] at points [batch, count, axes], giving [batch, count, channels].

A point's coordinates go from the last axis of the image to the first.
"""
from libc.math cimport floor, fmod, rint
from libc.stdint cimport INT32_MAX, int32_t, int64_t

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.images.blend cimport CUBIC, LINEAR, NEAREST, Tap, blend, cubic_weight, fill, modes_by_name, real
from bbrt.kernels.images.windows cimport load_lanes, store_lanes
from bbrt.kernels.tensors.elementwise cimport Chain, Workspace, clear, plan_chain, run_chain
from bbrt.kernels.base.kernel cimport FLOAT32, Call, Failure, Operand, borrow, ceiling_divide, mismatch, row_stride_of
from bbrt.kernels.base.simd cimport (
    LANES, choose, from_bits, is_less, lane_numbers, shuffle, splat, splat_integer, store, to_floats,
    to_integers, vf, vi,
)


cdef enum:
    ZEROS, BORDER, REFLECTION

cdef enum:  # -1 and 1 are the outer edges, or the outer pixels' centres; or coordinates are not scaled
    EDGES, CENTERS, PIXELS

MODES = modes_by_name()
PADDINGS = {"zeros": ZEROS, "border": BORDER, "reflection": REFLECTION}
UNITS = {"edges": EDGES, "centers": CENTERS, "pixels": PIXELS}

cdef enum:
    MAX_TAP_BITS = 16  # a point's taps then take 1 MB of scratch
    TASK_ELEMENTS = 8192  # a task's results stay in the first-level cache for the epilogue
    EXACT_LENGTH = 1 << 24  # float32 holds every index up to here
    BATCH = 64  # points whose corners are found before any is read, so that reads can overlap

cdef struct Inputs:
    Operand x, points

cdef struct Parameters:
    int64_t mode, padding, unit

cdef struct Grid:
    Py_ssize_t points
    Py_ssize_t task_points
    Py_ssize_t target_stride
    bint is_bilinear  # of packed float32 points, on a plane that int32 can index
    Chain chain

cdef struct Corners:  # of a batch of points
    int32_t offsets[BATCH]  # of the top left one, or -1 unless all four lie inside the image
    float weights[4][BATCH]


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef Grid* plan = <Grid*>call.plan
    cdef const Operand* x = &inputs.x
    cdef const Operand* points = &inputs.points
    cdef const Operand* y = call.outputs
    cdef int axis, axes = x.rank - 2
    cdef int64_t mode = parameters.mode
    if (axes < 1 or points.shape[2] != axes or not x.shape[0] == points.shape[0] == y.shape[0]
            or y.shape[1] != points.shape[1] or y.shape[2] != x.shape[axes + 1] or not NEAREST <= mode <= CUBIC):
        return mismatch()
    if y.size and x.size == 0:
        return "an empty image cannot be sampled"
    if mode * axes > MAX_TAP_BITS:
        return "the image has too many axes to interpolate"
    for axis in range(axes):
        if x.shape[axis + 1] > INT32_MAX:
            return mismatch()
    plan.points, plan.target_stride = y.shape[0] * y.shape[1] if y.size else 0, row_stride_of(y)
    plan.task_points = ceiling_divide(TASK_ELEMENTS, y.shape[2] + 16)
    plan.is_bilinear = (x.type == FLOAT32 and axes == 2 and mode == LINEAR and x.span <= INT32_MAX
                        and max(x.shape[1], x.shape[2]) <= EXACT_LENGTH and plan.target_stride == y.shape[2]
                        and points.strides[1] == 2 and points.strides[2] == 1)
    call.tasks = ceiling_divide(plan.points, plan.task_points)
    call.scratch_bytes = sizeof(Tap) << mode * axes
    call.flops = 2.0 * y.size * (1 << mode * axes)
    call.nanoseconds = 20 + call.flops / 30 + 8.0 * plan.points
    return plan_chain(&plan.chain, call)


cdef int taps_at_edge(Tap* taps, double x, Py_ssize_t length, int mode, const Parameters* parameters) noexcept nogil:
    """The taps along one axis, by index, where some may lie outside it. Those that would read zeros are left out."""
    cdef int64_t padding = parameters.padding
    cdef bint on_centers = parameters.unit == CENTERS
    # Further out than this, all taps lie on the border. ONNX's reference stops cubic ones sooner, unlike PyTorch.
    cdef double margin = 1 if mode == CUBIC else 0
    cdef Py_ssize_t index, period = max(2 * length - 2 * on_centers, 1)
    cdef int tap, count = 1 << mode, kept = 0
    if padding == REFLECTION:
        x = fmod(x, 2 * period) if x - x == 0 else 0  # an even shift, so that ties still round to the same side
    elif padding == BORDER and not -margin <= x <= length - 1 + margin:
        x = length - 1 if x > 0 else 0
    elif not -3 < x < length + 2:
        return 0
    taps_around(taps, x, mode)
    for tap in range(count):
        index = taps[tap].offset
        if padding == REFLECTION:
            index = (index % period + period) % period
            index = index if index < length else period - index - (not on_centers)
        elif padding == BORDER:
            index = min(max(index, 0), length - 1)
        if 0 <= index < length:
            taps[kept] = Tap(index, taps[tap].weight)
            kept += 1
    return kept


cdef inline void taps_around(Tap* taps, double x, int mode) noexcept nogil:
    cdef double left = rint(x) if mode == NEAREST else floor(x)
    cdef int tap
    if mode == NEAREST:
        taps[0] = Tap(<Py_ssize_t>left, 1)
    elif mode == LINEAR:
        taps[0], taps[1] = Tap(<Py_ssize_t>left, 1 - (x - left)), Tap(<Py_ssize_t>left + 1, x - left)
    else:
        for tap in range(4):
            taps[tap] = Tap(<Py_ssize_t>left + tap - 1, cubic_weight(left + tap - 1 - x, -0.75))


cdef inline real in_pixels(real x, Py_ssize_t length, int64_t unit) noexcept nogil:
    cdef real one = 1, half = 0.5, size = length
    if unit == PIXELS:
        return x
    return (x + one) * half * (size - one) if unit == CENTERS else ((x + one) * size - one) * half


cdef inline void sample_point(real* target, const real* image, const real* point, const Call* call, Tap* taps, int axes,
                              int mode) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef const Operand* x = &inputs.x
    cdef Py_ssize_t length, tap, count = 1, channels = x.shape[axes + 1]
    cdef Tap along[4]
    cdef int axis, step, steps
    cdef double coordinate
    taps[0] = Tap(0, 1)
    for axis in range(axes):
        length = x.shape[axes - axis]
        coordinate = in_pixels(<real>point[axis * inputs.points.strides[2]], length, parameters.unit)
        steps = 1 << mode
        if (mode == CUBIC) <= coordinate < length - 1 - (mode == CUBIC):
            taps_around(along, coordinate, mode)
        else:
            steps = taps_at_edge(along, coordinate, length, mode, parameters)
            if steps == 0:
                fill(target, <real>0, channels)
                return
            for step in range(steps, 1 << mode):  # a fixed count of taps lets the loops below unroll
                along[step] = Tap(along[0].offset, 0)
        for step in range((1 << mode) - 1, -1, -1):
            for tap in range(count):
                taps[step * count + tap] = Tap(taps[tap].offset + along[step].offset * x.strides[axes - axis],
                                               taps[tap].weight * along[step].weight)
        count <<= mode
    blend(target, image, taps, count, channels, False)


cdef void sample_points(real* y, const Call* call, Py_ssize_t begin, Py_ssize_t end, Tap* taps) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef const Grid* plan = <Grid*>call.plan
    cdef const Operand* grid = &inputs.points
    cdef real[::1] points = borrow(<real*>grid.data, grid.span)
    cdef Py_ssize_t number, batch = begin // grid.shape[1], position = begin % grid.shape[1]
    cdef int axes = grid.shape[2], mode = parameters.mode
    cdef const real* image
    cdef const real* point
    cdef Tap corners[4]
    for number in range(begin, end):
        image = <real*>inputs.x.data + batch * inputs.x.strides[0]
        point = &points[batch * grid.strides[0] + position * grid.strides[1]]
        if axes == 2 and mode == LINEAR:
            sample_point(y + number * plan.target_stride, image, point, call, corners, 2, LINEAR)
        elif axes == 2 and mode == NEAREST:
            sample_point(y + number * plan.target_stride, image, point, call, corners, 2, NEAREST)
        else:
            sample_point(y + number * plan.target_stride, image, point, call, taps, axes, mode)
        position += 1
        if position == grid.shape[1]:
            batch, position = batch + 1, 0


cdef inline vf all_in_pixels(vf x, Py_ssize_t length, int64_t unit) noexcept nogil:
    if unit == PIXELS:
        return x
    if unit == CENTERS:
        return (x + splat(1)) * splat(0.5) * splat(length - 1)
    return ((x + splat(1)) * splat(length) - splat(1)) * splat(0.5)


cdef inline void find_corners(Corners* corners, const float* points, Py_ssize_t count, const Call* call) noexcept nogil:
    cdef const Operand* image = &(<Inputs*>call.operands).x
    cdef int64_t unit = (<Parameters*>call.parameters).unit
    cdef Py_ssize_t vector, at, height = image.shape[1], width = image.shape[2]
    cdef vi evens = lane_numbers() + lane_numbers(), inside, left, top
    cdef vf first, second, x, y
    for vector in range(ceiling_divide(count, LANES)):
        at = vector * LANES
        first = load_lanes(points + 2 * at, min(2 * (count - at), <Py_ssize_t>LANES))
        second = load_lanes(points + 2 * at + LANES, min(max(2 * (count - at) - LANES, 0), <Py_ssize_t>LANES))
        x = all_in_pixels(shuffle(first, second, evens), width, unit)
        y = all_in_pixels(shuffle(first, second, evens + splat_integer(1)), height, unit)
        inside = is_less(splat(0), x) & is_less(x, splat(width - 1))
        inside &= is_less(splat(0), y) & is_less(y, splat(height - 1))
        left, top = to_integers(choose(inside, x, splat(0))), to_integers(choose(inside, y, splat(0)))
        x, y = x - to_floats(left), y - to_floats(top)
        store(<float*>&corners.offsets[at],
              from_bits(top * splat_integer(image.strides[1]) + left * splat_integer(image.strides[2]) | ~inside))
        store(&corners.weights[0][at], (splat(1) - y) * (splat(1) - x))
        store(&corners.weights[1][at], (splat(1) - y) * x)
        store(&corners.weights[2][at], y * (splat(1) - x))
        store(&corners.weights[3][at], y * x)


cdef inline void blend_corners(float* target, const float* source, const Corners* corners, Py_ssize_t point,
                               Py_ssize_t right, Py_ssize_t down, Py_ssize_t lanes) noexcept nogil:
    cdef vf total = splat(0)
    cdef vf pixel
    cdef int corner
    for corner in range(4):
        pixel = load_lanes(source + corner // 2 * down + corner % 2 * right, lanes)
        total += splat(corners.weights[corner][point]) * pixel
    store_lanes(target, total, lanes)


cdef void sample_bilinearly(const Call* call, Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    """Works in whole vectors wherever they fit. What they spill past one point, later ones overwrite."""
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Operand* x = &inputs.x
    cdef Py_ssize_t channels = x.shape[3], right = x.strides[2], down = x.strides[1], each = inputs.points.shape[1]
    cdef Py_ssize_t vectors = ceiling_divide(channels, LANES), count, point, vector, offset, last_offset
    cdef float* target = <float*>call.outputs.data + begin * channels
    cdef float* last_target = <float*>call.outputs.data + end * channels - vectors * LANES
    cdef const float* image
    cdef const float* points
    cdef Corners corners
    cdef Tap taps[4]
    while begin < end:
        count = min(<Py_ssize_t>BATCH, end - begin, each - begin % each)
        image = <float*>x.data + begin // each * x.strides[0]
        points = <float*>inputs.points.data + begin // each * inputs.points.strides[0] + begin % each * 2
        last_offset = x.span - begin // each * x.strides[0] - down - right - vectors * LANES
        find_corners(&corners, points, count, call)
        for point in range(count):
            offset = corners.offsets[point]
            if offset < 0:
                sample_point(target, <float*>image, <float*>points + 2 * point, call, taps, 2, LINEAR)
            elif offset <= last_offset and target <= last_target:
                for vector in range(vectors):
                    blend_corners(target + vector * LANES, image + offset + vector * LANES, &corners, point, right,
                                  down, LANES)
            else:
                for vector in range(vectors):
                    blend_corners(target + vector * LANES, image + offset + vector * LANES, &corners, point, right,
                                  down, min(channels - vector * LANES, <Py_ssize_t>LANES))
            target += channels
        begin += count


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Grid* plan = <Grid*>call.plan
    cdef Py_ssize_t task, first, last, channels = call.outputs.shape[2]
    cdef Workspace workspace
    cdef Failure failure
    clear(&workspace)
    for task in range(begin, end):
        first, last = task * plan.task_points, min((task + 1) * plan.task_points, plan.points)
        if plan.is_bilinear:
            sample_bilinearly(call, first, last)
        elif inputs.x.type == FLOAT32:
            sample_points(<float*>call.outputs.data, call, first, last, <Tap*>scratch)
        else:
            sample_points(<double*>call.outputs.data, call, first, last, <Tap*>scratch)
        failure = run_chain(&plan.chain, call, &workspace, first * channels, last * channels)
        if failure != NULL:
            return failure
    return NULL


cdef Inputs INPUTS
cdef Parameters PARAMETERS
declare("grid.sample", prepare, run, sizeof(Grid), Contract(
    inputs=[rule(INPUTS.x, "float32|float64:rows"), rule(INPUTS.points, "same:strided:3")],
    outputs="same:matrix:3", parameters=PARAMETERS, takes_epilogue=True))
