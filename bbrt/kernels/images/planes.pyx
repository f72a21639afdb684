"""Depthwise convolution of channels-first images, [batch, channels, height, width], with vectors along the lines.

A task copies its lines of the input to scratch, with their padding. There each line is parted into *phases*, whose
pixels lie a stride apart, so that any tap meets consecutive floats.
"""
from libc.string cimport memcpy, memset

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport Call, Failure, Operand, ceiling_divide, floats, mismatch
from bbrt.kernels.base.simd cimport LANES, load, splat, store, vf
from bbrt.kernels.images.windows cimport Window


cpdef enum:
    MAX_REACH = 64  # of a window, its stride and its padding: more would make the copy large beside the work

cdef enum:
    VECTORS = 8  # two multiply-add units with a latency of four need eight sums
    TASK_FLOATS = 4096  # of the output, which with their input stay in the nearest caches
    LEAST_LINES = 8  # of a task, since the lines around them are copied too

cdef struct Inputs:
    Operand x
    Operand weights  # [channels, taps]
    Operand bias

cdef struct Parameters:
    Window down, across

cdef struct Planes:
    Py_ssize_t pitch  # the floats in one phase of one line, and in a line of sums
    Py_ssize_t task_lines
    Py_ssize_t plane_tasks
    Py_ssize_t phase_lines  # a phase of both axes holds this many lines
    Py_ssize_t staged_floats


cdef bint is_small(const Window* window) noexcept nogil:
    return (min(window.size, window.stride, window.dilation) >= 1 and window.before >= 0
            and max(window.size, window.stride, window.dilation, window.before) <= MAX_REACH)


cdef inline Py_ssize_t overhang(const Window* window) noexcept nogil:
    """How many more pixels a phase has than the output."""
    return (window.size - 1) * window.dilation // window.stride


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Window* down = &(<Parameters*>call.parameters).down
    cdef const Window* across = &(<Parameters*>call.parameters).across
    cdef Planes* plan = <Planes*>call.plan
    cdef const Py_ssize_t* shape = call.outputs.shape
    if (not is_small(down) or not is_small(across) or inputs.x.shape[0] != shape[0]
            or not inputs.x.shape[1] == inputs.weights.shape[0] == inputs.bias.size == shape[1]
            or inputs.weights.shape[1] != down.size * across.size):
        return mismatch()
    if call.outputs.size == 0:
        call.tasks = 0
        return NULL
    plan.pitch = shape[3] + overhang(across)
    plan.plane_tasks = ceiling_divide(shape[2], max(TASK_FLOATS // plan.pitch, <Py_ssize_t>LEAST_LINES))
    plan.task_lines = ceiling_divide(shape[2], plan.plane_tasks)
    plan.phase_lines = plan.task_lines + overhang(down)
    plan.staged_floats = (down.stride * across.stride * plan.phase_lines + 1) * plan.pitch + VECTORS * LANES
    call.scratch_bytes = (plan.staged_floats + plan.task_lines * plan.pitch + VECTORS * LANES) * sizeof(float)
    call.scratch_bytes += inputs.weights.shape[1] * sizeof(Py_ssize_t)
    call.tasks = shape[0] * shape[1] * plan.plane_tasks
    call.flops = 2.0 * call.outputs.size * inputs.weights.shape[1]
    return NULL


cdef inline void copy_spaced(float* target, const float* source, Py_ssize_t count, Py_ssize_t stride) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(count):
        target[index] = source[index * stride]


cdef void stage(float* staged, const float* plane, Py_ssize_t first_line, const Call* call) noexcept nogil:
    """Fills [phase across, phase down, line, pitch]. The padding at the sides is zero already."""
    cdef const Py_ssize_t* shape = (<Inputs*>call.operands).x.shape
    cdef const Window* down = &(<Parameters*>call.parameters).down
    cdef const Window* across = &(<Parameters*>call.parameters).across
    cdef const Planes* plan = <Planes*>call.plan
    cdef Py_ssize_t phase, row_phase, line, row, start, count, stride = across.stride
    cdef const float* source
    for phase in range(stride):
        start = ceiling_divide(across.before - phase, stride)
        count = min(ceiling_divide(shape[3] + across.before - phase, stride), plan.pitch) - start
        for row_phase in range(down.stride):
            for line in range(plan.phase_lines):
                row = (first_line + line) * down.stride + row_phase - down.before
                source = plane + row * shape[3] + start * stride + phase - across.before
                if count <= 0 or not 0 <= row < shape[2]:
                    memset(staged, 0, plan.pitch * sizeof(float))
                elif stride == 1:
                    memcpy(staged + start, source, count * sizeof(float))
                elif stride == 2:  # a constant lets the C compiler use vectors
                    copy_spaced(staged + start, source, count, 2)
                else:
                    copy_spaced(staged + start, source, count, stride)
                staged += plan.pitch


cdef void list_taps(Py_ssize_t* offsets, const Call* call) noexcept nogil:
    cdef const Window* down = &(<Parameters*>call.parameters).down
    cdef const Window* across = &(<Parameters*>call.parameters).across
    cdef const Planes* plan = <Planes*>call.plan
    cdef Py_ssize_t tap, y, x, phase
    for tap in range(down.size * across.size):
        y, x = tap // across.size * down.dilation, tap % across.size * across.dilation
        phase = x % across.stride * down.stride + y % down.stride
        offsets[tap] = (phase * plan.phase_lines + y // down.stride) * plan.pitch + x // across.stride


cdef void sum_taps(float* target, const float* staged, Py_ssize_t count, const Py_ssize_t* offsets,
                   const float* weights, Py_ssize_t taps, float bias) noexcept nogil:
    """Runs straight through the ends of the lines, whose sums are dropped, so short lines fill their vectors too."""
    cdef vf sums[VECTORS]
    cdef Py_ssize_t tap
    cdef int vector
    for _ in range(ceiling_divide(count, VECTORS * LANES)):
        for vector in range(VECTORS):
            sums[vector] = splat(bias)
        for tap in range(taps):
            for vector in range(VECTORS):
                sums[vector] += splat(weights[tap]) * load(staged + offsets[tap] + vector * LANES)
        for vector in range(VECTORS):
            store(target + vector * LANES, sums[vector])
        target, staged = target + VECTORS * LANES, staged + VECTORS * LANES


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Planes* plan = <Planes*>call.plan
    cdef const Py_ssize_t* shape = call.outputs.shape
    cdef Py_ssize_t task, plane, channel, first, lines, line, taps = inputs.weights.shape[1]
    cdef Py_ssize_t* offsets = <Py_ssize_t*>scratch
    cdef float* staged = <float*>memset(offsets + taps, 0, plan.staged_floats * sizeof(float))
    cdef float* sums = staged + plan.staged_floats
    list_taps(offsets, call)
    for task in range(begin, end):
        plane, first = task // plan.plane_tasks, task % plan.plane_tasks * plan.task_lines
        channel, lines = plane % shape[1], min(plan.task_lines, shape[2] - first)
        stage(staged, <float*>inputs.x.data + plane * inputs.x.shape[2] * inputs.x.shape[3], first, call)
        sum_taps(sums, staged, lines * plan.pitch, offsets, &floats(&inputs.weights)[channel * taps], taps,
                 floats(&inputs.bias)[channel])
        for line in range(lines):
            memcpy(&floats(call.outputs)[(plane * shape[2] + first + line) * shape[3]], sums + line * plan.pitch,
                   shape[3] * sizeof(float))
    return NULL


cdef Inputs INPUTS
cdef Parameters PARAMETERS
declare("planes.convolve", prepare, run, sizeof(Planes), Contract(
    inputs=[rule(INPUTS.x, "float32:dense:4"), rule(INPUTS.weights, "float32:dense:2"),
            rule(INPUTS.bias, "float32:dense")],
    outputs="float32:dense:4", parameters=PARAMETERS))
