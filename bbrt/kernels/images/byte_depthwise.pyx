"""Depthwise convolution of [batch, height, width, words of four unsigned bytes], with [taps, channels] weights.

A task widens a patch of pixels to floats, one vector of channels at a time, and sums its windows from the first-level
cache. The weights are whole numbers and the windows small, so float32 holds each sum exactly.
"""
from libc.stdint cimport int64_t

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport (
    FLOAT32, INT32, REPEATED, UINT32, Call, Failure, Operand, ceiling_divide, floats, last_size, mismatch,
)
from bbrt.kernels.base.simd cimport LANES, bits_of, from_bits, load, splat, store, to_floats, to_integers, vf
from bbrt.kernels.base.small_types cimport load_bytes
from bbrt.kernels.images.windows cimport Axis, Window, Windows, input_index, is_inside, reach_of, read_windows
from bbrt.kernels.products.levels cimport LevelParameters, Levels, read_levels, store_levels
from bbrt.kernels.products.tile cimport PANEL
from bbrt.kernels.tensors.elementwise cimport Chain, Workspace, clear, plan_chain, run_chain_on_block


cpdef enum:
    MAX_REACH = 16  # of a window or a stride: 16 * 16 products of two bytes sum to less than 2**24

cdef enum:
    RUN = 7  # outputs whose sums stay in registers; it divides the widths that a picture of 224 pixels shrinks to
    PATCH_LINES = 14  # of outputs, at a stride of 1. With PATCH_RUNS, about 30 KB of the widest vectors.
    PATCH_RUNS = 4
    TASK_CHANNELS = 64  # a cache line of each pixel

cdef struct Inputs:
    Operand x, weights, bias, starts, scales, zero

cdef struct Parameters:
    LevelParameters levels  # for an output of words
    int64_t axis_count
    Window windows[REPEATED]

cdef struct Plan:
    Windows windows
    Chain chain
    Py_ssize_t channels
    Py_ssize_t lines, width  # of a task's outputs
    Py_ssize_t down, across, deep  # how many tasks an image has
    Py_ssize_t pitch  # pixels in a line of the patch

cdef struct Task:
    Py_ssize_t image
    Py_ssize_t line, lines
    Py_ssize_t column, width


cdef inline Py_ssize_t pixels_under(const Axis* axis, Py_ssize_t outputs) noexcept nogil:
    return (outputs - 1) * axis.stride + reach_of(axis) + 1


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef Plan* plan = <Plan*>call.plan
    cdef const Axis* down = &plan.windows.axes[1]
    cdef const Axis* across = &plan.windows.axes[2]
    plan.channels = inputs.bias.size
    if (not read_windows(&plan.windows, call, parameters.windows, parameters.axis_count)
            or max(reach_of(down) + 1, reach_of(across) + 1, down.stride, across.stride) > MAX_REACH
            or plan.channels < PANEL or plan.windows.channels != ceiling_divide(plan.channels, 4)
            or last_size(call.outputs) * (4 if call.outputs.type == UINT32 else 1) != plan.channels
            or not inputs.starts.size == inputs.scales.size == plan.channels
            or inputs.weights.size != plan.windows.taps * plan.channels):
        return mismatch()
    plan.lines, plan.width = ceiling_divide(PATCH_LINES, down.stride), ceiling_divide(PATCH_RUNS, across.stride) * RUN
    plan.down, plan.across = ceiling_divide(down.count, plan.lines), ceiling_divide(across.count, plan.width)
    plan.deep, plan.pitch = max(plan.channels // TASK_CHANNELS, 1), pixels_under(across, plan.width)
    call.tasks = plan.windows.images * plan.down * plan.across * plan.deep
    call.scratch_bytes = pixels_under(down, plan.lines) * plan.pitch * sizeof(vf)
    call.flops = 2.0 * plan.windows.images * down.count * across.count * plan.channels * plan.windows.taps
    return plan_chain(&plan.chain, call)


cdef void widen_patch(float* patch, const Call* call, const Task* task, Py_ssize_t channel) noexcept nogil:
    """Takes off the zero point, so that padding is 0. The patch is filled out to whole runs."""
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Plan* plan = <Plan*>call.plan
    cdef const Axis* down = &plan.windows.axes[1]
    cdef const Axis* across = &plan.windows.axes[2]
    cdef const char* image = inputs.x.data + 4 * task.image * plan.windows.image_step + channel
    cdef const char* source
    cdef Py_ssize_t top = input_index(down, task.line, 0), left = input_index(across, task.column, 0)
    cdef Py_ssize_t count = pixels_under(across, ceiling_divide(task.width, RUN) * RUN), step = 4 * across.step
    cdef Py_ssize_t line, pixel, end, first = min(max(-left, 0), count)
    cdef vf zero = splat(floats(&inputs.zero)[0])
    for line in range(top, top + pixels_under(down, task.lines)):
        end = max(min(across.length - left, count), first) if is_inside(down, line) else first
        source = image + 4 * line * down.step + (left + first) * step
        for pixel in range(first):
            store(patch + pixel * LANES, splat(0))
        for pixel in range(first, end):
            store(patch + pixel * LANES, to_floats(load_bytes(source)) - zero)
            source += step
        for pixel in range(end, count):
            store(patch + pixel * LANES, splat(0))
        patch += plan.pitch * LANES


cdef inline void sum_patch(const float* patch, const Call* call, const Task* task, Py_ssize_t channel,
                           Py_ssize_t size, Py_ssize_t stride, Py_ssize_t dilation, int element) noexcept nogil:
    """The sizes are those of the window along a line."""
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Plan* plan = <Plan*>call.plan
    cdef Axis down = plan.windows.axes[1]
    cdef Levels levels = read_levels(&(<Parameters*>call.parameters).levels)
    cdef const float* weights = &floats(&inputs.weights)[channel]
    cdef const float* pixels
    cdef vf starts = load(<const float*>inputs.starts.data + channel)
    cdef vf scale = load(&floats(&inputs.scales)[channel]), bias = load(&floats(&inputs.bias)[channel])
    cdef vf weight, start = splat(0) if element == INT32 else to_floats(bits_of(starts))
    cdef vf sums[RUN]
    cdef Py_ssize_t channels = plan.channels, pitch = plan.pitch, width = task.width, count = plan.windows.axes[2].count
    cdef Py_ssize_t line, run, row, tap, place
    cdef char* target = call.outputs.data
    cdef int output
    for line in range(task.lines):
        place = ((task.image * down.count + task.line + line) * count + task.column) * channels + channel
        for run in range(ceiling_divide(width, RUN)):
            for output in range(RUN):
                sums[output] = start
            for row in range(down.size):
                pixels = patch + ((line * down.stride + row * down.dilation) * pitch + run * RUN * stride) * LANES
                for tap in range(size):
                    weight = load(weights + (row * size + tap) * channels)
                    for output in range(RUN):
                        sums[output] += weight * load(pixels + (output * stride + tap * dilation) * LANES)
            for output in range(RUN):
                if run * RUN + output < width:
                    if element == UINT32:
                        store_levels(target + place, sums[output] * scale + bias, &levels)
                    elif element == FLOAT32:
                        store(<float*>target + place, sums[output] * scale + bias)
                    else:
                        store(<float*>target + place, from_bits(to_integers(sums[output]) + bits_of(starts)))
                    place += channels


cdef inline void sum_any_window(const float* patch, const Call* call, const Task* task, Py_ssize_t channel,
                                int element) noexcept nogil:
    """The common windows get loops of their own, which unroll."""
    cdef const Axis* axis = &(<Plan*>call.plan).windows.axes[2]
    if axis.size == 3 and axis.stride == axis.dilation == 1:
        sum_patch(patch, call, task, channel, 3, 1, 1, element)
    elif axis.stride == axis.dilation == 1:
        sum_patch(patch, call, task, channel, axis.size, 1, 1, element)
    elif axis.stride == 2 and axis.dilation == 1:
        sum_patch(patch, call, task, channel, axis.size, 2, 1, element)
    else:
        sum_patch(patch, call, task, channel, axis.size, axis.stride, axis.dilation, element)


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Plan* plan = <Plan*>call.plan
    cdef Py_ssize_t height = plan.windows.axes[1].count, width = plan.windows.axes[2].count
    cdef Py_ssize_t index, patch, first, last, vector, channel, line
    cdef Task task
    cdef Workspace workspace
    cdef Failure failure = NULL
    clear(&workspace)
    for index in range(begin, end):
        patch, first = index // plan.deep, index % plan.deep * TASK_CHANNELS
        last = plan.channels if index % plan.deep == plan.deep - 1 else first + TASK_CHANNELS
        task.image, task.line = patch // plan.across // plan.down, patch // plan.across % plan.down * plan.lines
        task.column = patch % plan.across * plan.width
        task.lines, task.width = min(plan.lines, height - task.line), min(plan.width, width - task.column)
        for vector in range(ceiling_divide(last - first, LANES)):
            channel = min(first + vector * LANES, last - LANES)  # a short last vector overlaps the one before it
            widen_patch(<float*>scratch, call, &task, channel)
            if call.outputs.type == UINT32:
                sum_any_window(<float*>scratch, call, &task, channel, UINT32)
            else:
                sum_any_window(<float*>scratch, call, &task, channel, call.outputs.type)
        for line in range(task.image * height + task.line, task.image * height + task.line + task.lines):
            if failure == NULL:
                failure = run_chain_on_block(&plan.chain, call, &workspace, line * width + task.column, task.width,
                                             first, last - first)
    return failure


cdef Inputs INPUTS
cdef Parameters PARAMETERS
cdef list RULES = [rule(INPUTS.x, "uint32:dense:4"), rule(INPUTS.weights, "float32:dense"),
                   rule(INPUTS.bias, "float32:dense"), rule(INPUTS.starts, "int32:dense"),
                   rule(INPUTS.scales, "float32:dense"), rule(INPUTS.zero, "float32:dense:0")]
declare("byte_depthwise.convolve", prepare, run, sizeof(Plan),
        Contract(inputs=RULES, outputs="float32|int32|uint32:dense", parameters=PARAMETERS, takes_epilogue=True))
