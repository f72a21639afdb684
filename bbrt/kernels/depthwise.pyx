"""Channels-last depthwise convolution, with weights packed as [panel, taps, PANEL]."""
from bbrt._kernels cimport register
from bbrt.kernels.elementwise cimport Workspace, clear, run_chain_on_block
from bbrt.kernels.finish cimport Finish, floats_variant, prepare_finish
from bbrt.kernels.kernel cimport Call, Failure, Operand, ceiling_divide, floats, mismatch, real_parameter
from bbrt.kernels.simd cimport LANES, clamp, load, splat, vf
from bbrt.kernels.tile cimport PANEL
from bbrt.kernels.windows cimport Axis, Windows, input_index, is_inside, load_lanes, read_windows, store_lanes


cdef enum:
    RUN = 8  # outputs along the last axis whose sums stay in registers
    TASK_FLOATS = 4096

cdef struct Depthwise:
    Finish finish
    Windows windows
    Py_ssize_t task_width  # a task is this many outputs of one line
    Py_ssize_t line_tasks

cdef struct Line:  # of the input, under one row of the window
    const float* data
    Py_ssize_t weights  # where that row's lie in a panel

cdef struct Work:
    const Line* lines
    Py_ssize_t line_count
    const float* panels
    Py_ssize_t panel_stride
    const float* bias
    const float* addend  # like `output`, at the line's first pixel; or NULL
    float* output
    float low
    float high


cdef Failure prepare(Call* call) noexcept nogil:
    cdef Depthwise* plan = <Depthwise*>call.plan
    cdef const Operand* weights = &call.operands[1]
    cdef Py_ssize_t width, panels = weights.shape[0]
    cdef Failure failure
    if not read_windows(&plan.windows, call):
        return mismatch()
    failure = prepare_finish(&plan.finish, call, floats_variant(), plan.windows.parameters, 1)
    if (plan.finish.columns != plan.windows.channels or panels != ceiling_divide(plan.windows.channels, PANEL)
            or weights.shape[1] != plan.windows.taps or weights.shape[2] != PANEL
            or call.operands[2].size != panels * PANEL):
        return mismatch()
    if call.tasks:
        width = plan.windows.axes[2].count
        plan.task_width = ceiling_divide(TASK_FLOATS, plan.finish.columns * RUN) * RUN
        plan.line_tasks = ceiling_divide(width, plan.task_width)
        call.tasks = plan.finish.rows // width * plan.line_tasks
        call.scratch_bytes = plan.windows.taps * sizeof(Line)
    call.flops = 2.0 * call.outputs.size * plan.windows.taps
    return failure


cdef inline void sum_neighbours(vf* sums, const Axis* axis, const float* source, const float* weights, Py_ssize_t start,
                                Py_ssize_t lanes, int size, int stride, bint careful) noexcept nogil:
    """For a constant size and stride: loads each pixel once, for all the outputs that it touches."""
    cdef vf taps[7]
    cdef vf x
    cdef int pixel, tap
    cdef Py_ssize_t step = axis.step
    for tap in range(size):
        taps[tap] = load(weights + tap * PANEL)
    source += start * step
    for pixel in range((RUN - 1) * stride + size):
        x = splat(0) if careful and not is_inside(axis, start + pixel) else load_lanes(source, lanes)
        source += step
        for tap in range(size):
            if 0 <= pixel - tap < RUN * stride and (pixel - tap) % stride == 0:
                sums[(pixel - tap) // stride] += x * taps[tap]


cdef inline void sum_any_window(vf* sums, const Axis* axis, const float* source, const float* weights, Py_ssize_t start,
                                Py_ssize_t lanes, bint careful) noexcept nogil:
    cdef Py_ssize_t tap, index
    cdef int output
    cdef vf weight
    for tap in range(axis.size):
        weight = load(weights + tap * PANEL)
        for output in range(RUN):
            index = start + tap * axis.dilation + output * axis.stride
            if not careful or is_inside(axis, index):
                sums[output] += weight * load_lanes(source + index * axis.step, lanes)


cdef inline void convolve_vector(const Depthwise* plan, const Work* work, Py_ssize_t first, Py_ssize_t count,
                                 Py_ssize_t channel, Py_ssize_t lanes, int size, int stride,
                                 bint careful) noexcept nogil:
    """One vector of channels of up to RUN outputs. A size of 0 stands for any window."""
    cdef const Axis* axis = &plan.windows.axes[2]
    cdef const float* weights = work.panels + channel // PANEL * work.panel_stride + channel % PANEL
    cdef Py_ssize_t line, start = input_index(axis, first, 0), output_stride = plan.finish.output_stride
    cdef float* target = work.output + first * output_stride + channel
    cdef vf sums[RUN]
    cdef vf low = splat(work.low), high = splat(work.high)
    cdef int output
    for output in range(RUN):
        sums[output] = load(work.bias + channel)
    for line in range(work.line_count):
        if size:
            sum_neighbours(sums, axis, work.lines[line].data + channel, weights + work.lines[line].weights, start,
                           lanes, size, stride, careful)
        else:
            sum_any_window(sums, axis, work.lines[line].data + channel, weights + work.lines[line].weights, start,
                           lanes, careful)
    if work.addend != NULL:
        for output in range(RUN):
            if output < count:
                sums[output] += load_lanes(work.addend + (first + output) * plan.finish.addend_stride + channel, lanes)
    for output in range(RUN):
        if output < count:
            store_lanes(target + output * output_stride, clamp(sums[output], low, high), lanes)


cdef inline void convolve_outputs(const Depthwise* plan, const Work* work, Py_ssize_t first, Py_ssize_t end, int size,
                                  int stride) noexcept nogil:
    cdef const Axis* axis = &plan.windows.axes[2]
    cdef Py_ssize_t vector, channels = plan.windows.channels, whole = channels // LANES
    while first < end:
        if (input_index(axis, first, 0) >= 0 and input_index(axis, first + RUN - 1, axis.size - 1) < axis.length
                and first + RUN <= end):
            for vector in range(whole):
                convolve_vector(plan, work, first, RUN, vector * LANES, LANES, size, stride, False)
            if channels % LANES:
                convolve_vector(plan, work, first, RUN, whole * LANES, channels % LANES, size, stride, False)
        else:
            for vector in range(ceiling_divide(channels, LANES)):
                convolve_vector(plan, work, first, end - first, vector * LANES,
                                min(<Py_ssize_t>LANES, channels - vector * LANES), size, stride, True)
        first += RUN


cdef void convolve_line(const Depthwise* plan, const Work* work, Py_ssize_t first, Py_ssize_t end) noexcept nogil:
    cdef const Axis* axis = &plan.windows.axes[2]
    cdef Py_ssize_t size = axis.size if axis.dilation == 1 else 0
    if size == 3 and axis.stride == 1:
        convolve_outputs(plan, work, first, end, 3, 1)
    elif size == 3 and axis.stride == 2:
        convolve_outputs(plan, work, first, end, 3, 2)
    elif size == 5 and axis.stride == 1:
        convolve_outputs(plan, work, first, end, 5, 1)
    elif size == 5 and axis.stride == 2:
        convolve_outputs(plan, work, first, end, 5, 2)
    elif size == 7 and axis.stride == 1:
        convolve_outputs(plan, work, first, end, 7, 1)
    else:
        convolve_outputs(plan, work, first, end, 0, 1)


cdef Py_ssize_t find_lines(const Windows* windows, const float* x, Py_ssize_t output_line, Line* lines) noexcept nogil:
    cdef const Axis* axes = &windows.axes[0]
    cdef Py_ssize_t plane_tap, line_tap, plane, line, count = 0, planes = output_line // axes[1].count
    x += planes // axes[0].count * windows.image_step
    for plane_tap in range(axes[0].size):
        plane = input_index(&axes[0], planes % axes[0].count, plane_tap)
        for line_tap in range(axes[1].size):
            line = input_index(&axes[1], output_line % axes[1].count, line_tap)
            if is_inside(&axes[0], plane) and is_inside(&axes[1], line):
                lines[count].data = x + plane * axes[0].step + line * axes[1].step
                lines[count].weights = (plane_tap * axes[1].size + line_tap) * axes[2].size * PANEL
                count += 1
    return count


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Depthwise* plan = <Depthwise*>call.plan
    cdef const Finish* finish = &plan.finish
    cdef Py_ssize_t line = begin // plan.line_tasks, task = begin % plan.line_tasks
    cdef Py_ssize_t first, last, width = plan.windows.axes[2].count
    cdef Work work
    cdef Workspace workspace
    cdef Failure failure = NULL
    clear(&workspace)
    work.lines, work.addend = <Line*>scratch, NULL
    work.panels, work.panel_stride = &floats(&call.operands[1])[0], plan.windows.taps * PANEL
    work.bias = &floats(&call.operands[2])[0]
    work.low, work.high = <float>real_parameter(call, 0), <float>real_parameter(call, 1)
    while begin < end and failure == NULL:
        work.line_count = find_lines(&plan.windows, <const float*>call.operands.data, line, <Line*>scratch)
        work.output = &floats(call.outputs)[line * width * finish.output_stride]
        if finish.addend_stride >= 0:
            work.addend = &floats(&call.operands[3])[line * width * finish.addend_stride]
        while task < plan.line_tasks and begin < end and failure == NULL:
            first, last = task * plan.task_width, min((task + 1) * plan.task_width, width)
            convolve_line(plan, &work, first, last)
            failure = run_chain_on_block(&finish.chain, call, &workspace, line * width + first, last - first, 0,
                                         finish.columns)
            task, begin = task + 1, begin + 1
        line, task = line + 1, 0
    return failure


register("depthwise.convolve", prepare, run, sizeof(Depthwise),
         "float32:rows float32:dense:3 float32:dense float32:matrix ... -> float32:matrix", 2, True)
