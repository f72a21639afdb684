"""Pooling of a dense [batch axes..., one to three spatial axes, channel axes...] tensor. Either end may be empty.

Windows separate. A task folds the input rows under a window into one padded line, and then folds along that line. Both
passes run over pixels and channels as one flat run, so that few channels still fill the vectors.
"""
from libc.stdint cimport INT32_MAX, int64_t

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.tensors.elementwise cimport Chain, Workspace, clear, plan_chain, run_chain
from bbrt.kernels.base.folds cimport divide, fold_columns
from bbrt.kernels.base.kernel cimport (
    FLOAT32, REPEATED, Call, Failure, Operand, borrow, ceiling_divide, int64s, mismatch, same_shape,
)
from bbrt.kernels.base.lanes cimport at, constant, real_lanes
from bbrt.kernels.tensors.movement cimport copy_matrix
from bbrt.kernels.base.simd cimport LANES, load, shuffle, store, vf, vi
from bbrt.reduction_kinds cimport Pooling, Reduction


cpdef enum:
    MAX_AXES = 3  # the compiler pools more in several calls

cdef enum:
    LINE_ELEMENTS = 4096  # a line stays in the first-level cache between its two passes
    MAX_LINES = 16  # of short ones that are folded as one: enough to fill vectors, and their divisors are on the stack

ctypedef fused real:
    float
    double

cdef struct Window:  # along one spatial axis
    int64_t size, stride, dilation
    int64_t before, after  # padding

cdef struct PoolParameters:
    int64_t kind
    int64_t first_axis, axis_count  # the spatial ones
    Window windows[REPEATED]

cdef struct IndexInputs:
    Operand x, peaks

cdef struct IndexParameters:
    int64_t column_major  # whether the spatial axes count in that order
    int64_t first_axis, axis_count
    Window windows[REPEATED]

cdef struct Axis:
    Py_ssize_t inputs
    Py_ssize_t outputs
    Py_ssize_t size
    Py_ssize_t stride
    Py_ssize_t dilation
    Py_ssize_t before
    Py_ssize_t after

cdef struct Taps:  # the part of one window that lies inside the input, on one axis
    Py_ssize_t first
    Py_ssize_t count
    Py_ssize_t divisor

cdef struct Plan:
    int kind
    Axis axes[MAX_AXES]  # those that the tensor lacks come first, with size 1
    Py_ssize_t channels
    Py_ssize_t pixels  # per task
    Py_ssize_t lines   # short ones lie end to end, and are folded along as one
    Py_ssize_t pitch   # outputs from one to the next
    Py_ssize_t line_elements
    Py_ssize_t picked_pixels  # how many strided pixels one shuffle of two vectors picks out, or 0 if it does not pay
    int picks[LANES]
    Chain chain


cdef inline Taps taps_of(const Plan* plan, int number, Py_ssize_t output) noexcept nogil:
    cdef const Axis* axis = &plan.axes[number]
    cdef Py_ssize_t start = output * axis.stride - axis.before, skipped = 0
    cdef Taps taps
    taps.first, taps.count, taps.divisor = start, axis.size, axis.size
    if start < 0 or start + (axis.size - 1) * axis.dilation >= axis.inputs:
        skipped = max(ceiling_divide(-start, axis.dilation), 0)
        taps.first += skipped * axis.dilation
        taps.count = max(min(ceiling_divide(axis.inputs - start, axis.dilation), axis.size) - skipped, 0)
        taps.divisor = taps.count
        if plan.kind == Pooling.AVERAGE_WITH_PADDING:
            taps.divisor = min(ceiling_divide(axis.inputs + axis.after - start, axis.dilation), axis.size)
        taps.divisor = max(taps.divisor, 1)  # a dilated window can miss the input, and then gives zero
    return taps


cdef inline bint is_valid(const Window* window) noexcept nogil:
    return (min(window.size, window.stride, window.dilation) > 0 and min(window.before, window.after) >= 0
            and max(window.size, window.stride, window.dilation, window.before, window.after) <= INT32_MAX)


cdef bint plan_windows(Call* call, const Operand* x, int64_t first, const Window* window,
                       int64_t spatial) noexcept nogil:
    cdef Plan* plan = <Plan*>call.plan
    cdef const Operand* y = call.outputs
    cdef int number, position
    if not 1 <= spatial <= MAX_AXES or x.rank != y.rank or not 0 <= first <= x.rank - spatial:
        return False
    plan.channels = 1
    for position in range(x.rank):
        if not first <= position < first + spatial and x.shape[position] != y.shape[position]:
            return False
        if position >= first + spatial:
            plan.channels *= x.shape[position]
    call.flops = y.size
    for number in range(MAX_AXES):
        position = first + spatial - MAX_AXES + number
        plan.axes[number] = Axis(1, 1, 1, 1, 1, 0, 0)
        if position >= first:
            if not is_valid(window) or y.shape[position] > INT32_MAX:
                return False
            plan.axes[number] = Axis(x.shape[position], y.shape[position], window.size, window.stride, window.dilation,
                                     window.before, window.after)
            call.flops *= window.size
            window += 1
    return True


cdef Failure prepare_pool(Call* call) noexcept nogil:
    cdef const PoolParameters* parameters = <PoolParameters*>call.parameters
    cdef Plan* plan = <Plan*>call.plan
    cdef const Axis* axis = &plan.axes[2]
    cdef Py_ssize_t line_pixels, step, across
    cdef int lane
    if (not 0 <= parameters.kind <= Pooling.AVERAGE_WITH_PADDING
            or not plan_windows(call, call.operands, parameters.first_axis, parameters.windows, parameters.axis_count)):
        return mismatch()
    plan.kind = parameters.kind
    call.tasks = 0
    if call.outputs.size:
        plan.pixels = max(LINE_ELEMENTS // plan.channels // axis.stride, 4 * axis.size // axis.stride, 1)
        across = ceiling_divide(axis.outputs, plan.pixels)
        plan.pixels = ceiling_divide(axis.outputs, across)
        line_pixels = (plan.pixels - 1) * axis.stride + (axis.size - 1) * axis.dilation + 1
        if <double>line_pixels * plan.channels > INT32_MAX:
            return "its window is too large"
        call.tasks = call.outputs.size // plan.channels // axis.outputs * ceiling_divide(axis.outputs, plan.pixels)
        step, plan.picked_pixels = axis.stride * plan.channels, 0
        if call.outputs.type == FLOAT32 and 2 * plan.channels <= LANES and step + plan.channels <= 2 * LANES:
            plan.picked_pixels = min(LANES // plan.channels, (2 * LANES - plan.channels) // step + 1)
            for lane in range(LANES):
                plan.picks[lane] = (lane // plan.channels * step + lane % plan.channels) % (2 * LANES)
        plan.lines, plan.pitch = 1, ceiling_divide(line_pixels, axis.stride)
        if plan.picked_pixels and axis.stride > 1 and across == 1:
            plan.lines = min(max(LINE_ELEMENTS // 2 // (plan.pitch * step), 1), <Py_ssize_t>MAX_LINES)
            line_pixels += (plan.lines - 1) * plan.pitch * axis.stride
        plan.line_elements = (ceiling_divide(line_pixels * plan.channels, LANES) + 2) * LANES
        call.scratch_bytes = (2 if plan.picked_pixels else 1) * plan.line_elements * call.outputs.itemsize
    return plan_chain(&plan.chain, call)


cdef inline void fold_line(int kind, const Plan* plan, real_lanes* line, real_lanes* image, const Taps* planes,
                           const Taps* rows, Py_ssize_t start, Py_ssize_t end) noexcept nogil:
    """Folds the rows under a window into pixels `start` to `end` of a line, which may reach into the padding."""
    cdef Py_ssize_t plane, channels = plan.channels, row_elements = plan.axes[2].inputs * channels
    cdef Py_ssize_t first = min(max(start, 0), end), last = max(min(end, plan.axes[2].inputs), first)
    if planes.count == 0 or rows.count == 0:
        first = last = start
    # A fold of no rows writes the identity.
    fold_columns(kind, line, False, line, 0, 0, (first - start) * channels, line)
    fold_columns(kind, at(line, (last - start) * channels), False, line, 0, 0, (end - last) * channels, line)
    for plane in range(planes.count if first < last else 0):
        fold_columns(kind, at(line, (first - start) * channels), plane > 0,
                     at(image, ((planes.first + plane * plan.axes[0].dilation) * plan.axes[1].inputs + rows.first)
                        * row_elements + first * channels),
                     plan.axes[1].dilation * row_elements, rows.count, (last - first) * channels, line)


cdef inline void pick_pixels(const Plan* plan, float* line, Py_ssize_t pixels) noexcept nogil:
    """Moves each stride's first pixel up to the one before, from the second line of the scratch to the first."""
    cdef Py_ssize_t group, step = plan.picked_pixels * plan.channels, stride = plan.axes[2].stride
    cdef const float* source = line + plan.line_elements
    cdef vi picks = (<vi*>plan.picks)[0]
    for group in range(ceiling_divide(pixels, plan.picked_pixels)):
        store(line + group * step,
              shuffle(load(source + group * step * stride), load(source + group * step * stride + LANES), picks))


cdef inline void fold_along_line(int kind, const Plan* plan, real_lanes* y, real_lanes* line, Py_ssize_t lines,
                                 Py_ssize_t pixels) noexcept nogil:
    cdef const Axis* axis = &plan.axes[2]
    cdef Py_ssize_t pixel, channels = plan.channels, tap_stride = axis.dilation * channels
    cdef Py_ssize_t all_pixels = (lines - 1) * plan.pitch + pixels
    if axis.stride == 1:
        fold_columns(kind, y, False, line, tap_stride, axis.size, pixels * channels, line)
    elif plan.picked_pixels:
        fold_columns(kind, at(line, plan.line_elements), False, line, tap_stride, axis.size,
                     ((all_pixels - 1) * axis.stride + 1) * channels, line)
        pick_pixels(plan, <float*>line, all_pixels)
        copy_matrix(<char*>y, pixels * channels, 1, <char*>line, plan.pitch * channels, 1, lines, pixels * channels,
                    sizeof(float))
    else:
        for pixel in range(pixels):
            fold_columns(kind, at(y, pixel * channels), False, at(line, pixel * axis.stride * channels), tap_stride,
                         axis.size, channels, line)


cdef void average(const Plan* plan, real_lanes* y, Py_ssize_t first, Py_ssize_t end, double rows) noexcept nogil:
    """Divides sums by their counts: at the edges pixel by pixel, and between them all at once."""
    cdef const Axis* axis = &plan.axes[2]
    cdef Py_ssize_t pixels, slack = axis.inputs + axis.before - (axis.size - 1) * axis.dilation
    cdef Taps taps
    while first < end:
        taps, pixels = taps_of(plan, 2, first), 1
        if taps.count == axis.size:
            pixels = min(ceiling_divide(slack, axis.stride), end) - first
        divide(y, y, pixels * plan.channels, constant(y, rows * taps.divisor))
        y = at(y, pixels * plan.channels)
        first += pixels


cdef Failure pool_tasks(Call* call, real_lanes* line, Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    cdef const Plan* plan = <Plan*>call.plan
    cdef const Axis* axes = &plan.axes[0]
    cdef Py_ssize_t across = ceiling_divide(axes[2].outputs, plan.pixels), number = begin // across
    cdef Py_ssize_t first = begin % across * plan.pixels, position = (number * axes[2].outputs + first) * plan.channels
    cdef Py_ssize_t row = number % axes[1].outputs, plane = number // axes[1].outputs % axes[0].outputs
    cdef Py_ssize_t lines, pixels, start, stop
    cdef Py_ssize_t image_size = axes[0].inputs * axes[1].inputs * axes[2].inputs * plan.channels
    cdef real_lanes* image = at(<real_lanes*>call.operands.data,
                                number // axes[1].outputs // axes[0].outputs * image_size)
    cdef real_lanes* y
    cdef real_lanes* slot
    cdef double divisors[MAX_LINES]
    cdef Taps planes, rows
    cdef Failure failure = NULL
    cdef Workspace workspace
    clear(&workspace)
    while begin < end and failure == NULL:
        y, pixels = at(<real_lanes*>call.outputs.data, position), min(plan.pixels, axes[2].outputs - first)
        start, lines = first * axes[2].stride - axes[2].before, min(plan.lines, end - begin)
        stop = start + (pixels - 1) * axes[2].stride + (axes[2].size - 1) * axes[2].dilation + 1
        for number in range(lines):
            planes, rows = taps_of(plan, 0, plane), taps_of(plan, 1, row)
            divisors[number] = <double>planes.divisor * rows.divisor
            slot = at(line, number * plan.pitch * axes[2].stride * plan.channels)
            if plan.kind == Pooling.LARGEST:
                fold_line(Reduction.MAXIMUM, plan, slot, image, &planes, &rows, start, stop)
            else:
                fold_line(Reduction.SUM, plan, slot, image, &planes, &rows, start, stop)
            row += first + pixels == axes[2].outputs
            if row == axes[1].outputs:
                row, plane = 0, plane + 1
            if plane == axes[0].outputs:
                plane, image = 0, at(image, image_size)
        if plan.kind == Pooling.LARGEST:
            fold_along_line(Reduction.MAXIMUM, plan, y, line, lines, pixels)
        else:
            fold_along_line(Reduction.SUM, plan, y, line, lines, pixels)
        for number in range(lines if plan.kind >= Pooling.AVERAGE else 0):
            average(plan, at(y, number * pixels * plan.channels), first, first + pixels, divisors[number])
        failure = run_chain(&plan.chain, call, &workspace, position, position + lines * pixels * plan.channels)
        begin, position = begin + lines, position + lines * pixels * plan.channels
        first = 0 if first + pixels == axes[2].outputs else first + pixels
    return failure


cdef Failure run_pool(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    if call.operands.type == FLOAT32:
        return pool_tasks(call, <vf*>scratch, begin, end)
    return pool_tasks(call, <double*>scratch, begin, end)


cdef void find_peaks(const Call* call, real* data, Py_ssize_t number) noexcept nogil:
    """Does one row of the output. Taps go last to first, so that the first of equal values wins."""
    cdef const IndexInputs* inputs = <IndexInputs*>call.operands
    cdef const IndexParameters* parameters = <IndexParameters*>call.parameters
    cdef const Plan* plan = <Plan*>call.plan
    cdef const Axis* axes = &plan.axes[0]
    cdef real[::1] x = borrow(data, inputs.x.size)
    cdef real[::1] peaks = borrow(<real*>inputs.peaks.data, inputs.peaks.size)
    cdef int64_t[::1] y = int64s(call.outputs)
    cdef Py_ssize_t image = number // axes[1].outputs // axes[0].outputs, channels = plan.channels
    cdef Py_ssize_t area = axes[0].inputs * axes[1].inputs * axes[2].inputs
    cdef Py_ssize_t pixel, channel, target, source, place, plane, row, column, i, j, k
    cdef Taps planes = taps_of(plan, 0, number // axes[1].outputs % axes[0].outputs)
    cdef Taps columns, rows = taps_of(plan, 1, number % axes[1].outputs)
    cdef bint column_major = parameters.column_major != 0
    cdef real value
    for pixel in range(axes[2].outputs):
        columns, target = taps_of(plan, 2, pixel), (number * axes[2].outputs + pixel) * channels
        for channel in range(channels):
            y[target + channel] = -1
        for i in range(planes.count - 1, -1, -1):
            for j in range(rows.count - 1, -1, -1):
                for k in range(columns.count - 1, -1, -1):
                    plane, row = planes.first + i * axes[0].dilation, rows.first + j * axes[1].dilation
                    column = columns.first + k * axes[2].dilation
                    place = (plane * axes[1].inputs + row) * axes[2].inputs + column
                    source = (image * area + place) * channels
                    if column_major:
                        place = (column * axes[1].inputs + row) * axes[0].inputs + plane
                    for channel in range(channels):
                        value = x[source + channel]
                        y[target + channel] = ((image * channels + channel) * area + place
                                               if (value == peaks[target + channel]) | (value != value)
                                               else y[target + channel])


cdef Failure prepare_indices(Call* call) noexcept nogil:
    """Finds where pooled maxima came from, as ONNX counts: through [batch, channels, spatial axes]."""
    cdef const IndexInputs* inputs = <IndexInputs*>call.operands
    cdef const IndexParameters* parameters = <IndexParameters*>call.parameters
    cdef Plan* plan = <Plan*>call.plan
    if (not same_shape(&inputs.peaks, call.outputs)
            or not plan_windows(call, &inputs.x, parameters.first_axis, parameters.windows, parameters.axis_count)):
        return mismatch()
    plan.kind = Pooling.LARGEST
    call.tasks = call.outputs.size // plan.channels // plan.axes[2].outputs if call.outputs.size else 0
    call.flops *= 20
    return NULL


cdef Failure run_indices(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const IndexInputs* inputs = <IndexInputs*>call.operands
    cdef Py_ssize_t number
    for number in range(begin, end):
        if inputs.x.type == FLOAT32:
            find_peaks(call, <float*>inputs.x.data, number)
        else:
            find_peaks(call, <double*>inputs.x.data, number)
    return NULL


cdef PoolParameters POOL_PARAMETERS
declare("pooling.pool", prepare_pool, run_pool, sizeof(Plan),
        Contract(inputs="float32|float64:dense", outputs="same:dense", parameters=POOL_PARAMETERS, takes_epilogue=True))

cdef IndexInputs INDEX_INPUTS
cdef IndexParameters INDEX_PARAMETERS
declare("pooling.indices", prepare_indices, run_indices, sizeof(Plan), Contract(
    inputs=[rule(INDEX_INPUTS.x, "float32|float64:dense"), rule(INDEX_INPUTS.peaks, "same:dense")],
    outputs="int64:dense", parameters=INDEX_PARAMETERS))
