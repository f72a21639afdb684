"""Channels-last depthwise convolution, with weights packed as [panel, taps, PANEL]."""
from bbrt._kernels cimport declare
from bbrt.kernels.products.activation cimport activate
from bbrt.kernels.tensors.elementwise cimport Workspace, clear, run_chain_on_block
from bbrt.kernels.products.epilogue cimport Epilogue, ProductInputs, float_rules, prepare_epilogue, product_contract
from bbrt.kernels.base.kernel cimport Call, Failure, Operand, ceiling_divide, floats, mismatch
from bbrt.kernels.base.simd cimport ACCUMULATORS, LANES, load, splat, vf
from bbrt.kernels.products.tile cimport PANEL
from bbrt.kernels.images.windows cimport (
    Axis, ConvolutionParameters, Windows, input_index, is_inside, load_lanes, read_windows, store_lanes,
)


cdef enum:
    RUN = 7 + ACCUMULATORS // 24  # outputs along the last axis whose sums and pixels stay in registers
    TASK_FLOATS = 4096  # of each line, which stay in the first-level cache for the epilogue
    MAX_BAND = 8  # lines of the output that are made together, while the pixels they share are in the nearest cache
    LARGE_FLOATS = 1 << 21  # an input from main memory is read in fewer streams

cdef struct Depthwise:
    Epilogue epilogue
    Windows windows
    Py_ssize_t period      # taps this far apart along the last axis meet the same pixels, one output later
    Py_ssize_t band        # a task is this many lines of the output,
    Py_ssize_t task_width  # and this many outputs of each
    Py_ssize_t line_tasks

cdef struct Line:  # of the input, under one row of the window
    const float* data
    Py_ssize_t weights  # where that row's lie in a panel

cdef struct Work:  # for one line of the output
    const Line* lines
    Py_ssize_t line_count
    const float* addend  # like `output`, at the line's first pixel; or NULL
    float* output

cdef struct Band:
    Work works[MAX_BAND]
    Py_ssize_t count
    const float* panels
    const float* bias


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef const ConvolutionParameters* parameters = <ConvolutionParameters*>call.parameters
    cdef Depthwise* plan = <Depthwise*>call.plan
    cdef const Operand* weights = &inputs.weights
    cdef const Axis* axis = &plan.windows.axes[2]
    cdef Py_ssize_t lines, panels = weights.shape[0]
    cdef Failure failure
    if not read_windows(&plan.windows, call, parameters.windows, parameters.axis_count):
        return mismatch()
    failure = prepare_epilogue(&plan.epilogue, call, &parameters.activation, NULL, 1)
    if (plan.epilogue.columns != plan.windows.channels or panels != ceiling_divide(plan.windows.channels, PANEL)
            or weights.shape[1] != plan.windows.taps or weights.shape[2] != PANEL
            or inputs.bias.size != panels * PANEL):
        return mismatch()
    if call.tasks:
        plan.period = axis.size if axis.stride % axis.dilation else min(axis.stride // axis.dilation, axis.size)
        plan.task_width = ceiling_divide(TASK_FLOATS, plan.epilogue.columns * RUN) * RUN
        plan.line_tasks = ceiling_divide(axis.count, plan.task_width)
        lines = plan.epilogue.rows // axis.count
        plan.band = min(ceiling_divide(lines, call.threads), MAX_BAND // (1 + (inputs.x.size > LARGE_FLOATS)))
        call.tasks = ceiling_divide(lines, plan.band) * plan.line_tasks
        call.scratch_bytes = plan.band * plan.windows.taps * sizeof(Line)
    call.flops = 2.0 * call.outputs.size * plan.windows.taps
    return failure


cdef inline void sum_line(vf* sums, const Axis* axis, const float* line, const float* weights, Py_ssize_t start,
                          Py_ssize_t lanes, Py_ssize_t size, Py_ssize_t period, bint careful) noexcept nogil:
    """Pixels slide through the registers, so each is loaded once for all the outputs that it touches."""
    cdef vf pixels[RUN + 1]
    cdef vf pixel
    cdef Py_ssize_t phase, turn, index, stride = axis.stride, step = axis.step * stride
    cdef const float* source
    cdef int output
    for phase in range(period):
        index = start + phase * axis.dilation
        source = line + index * axis.step
        for output in range(1, RUN):
            pixels[output] = load_lanes(source, lanes) if not careful or is_inside(axis, index) else splat(0)
            source, index = source + step, index + stride
        for turn in range(ceiling_divide(size - phase, period)):
            pixels[RUN] = load_lanes(source, lanes) if not careful or is_inside(axis, index) else splat(0)
            source, index = source + step, index + stride
            for output in range(RUN):  # in a loop of its own, Clang would turn the slide into a memmove
                pixels[output] = pixel = pixels[output + 1]
                sums[output] += pixel * load(weights + (phase + turn * period) * PANEL)


cdef inline void convolve_vector(const Depthwise* plan, const Band* band, const Work* work, Py_ssize_t first,
                                 Py_ssize_t count, Py_ssize_t channel, Py_ssize_t lanes, Py_ssize_t size,
                                 Py_ssize_t period, bint careful) noexcept nogil:
    """One vector of channels of up to RUN outputs."""
    cdef const Axis* axis = &plan.windows.axes[2]
    cdef Py_ssize_t lane = <size_t>channel % PANEL
    cdef const float* weights = band.panels + (channel - lane) * plan.windows.taps + lane
    cdef Py_ssize_t line, start = input_index(axis, first, 0), output_stride = plan.epilogue.output_stride
    cdef float* target = work.output + first * output_stride + channel
    cdef vf sums[RUN]
    cdef int output
    for output in range(RUN):
        sums[output] = load(band.bias + channel)
    for line in range(work.line_count):
        sum_line(sums, axis, work.lines[line].data + channel, weights + work.lines[line].weights, start, lanes, size,
                 period, careful)
    if work.addend != NULL:
        for output in range(RUN):
            if output < count:
                sums[output] += load_lanes(work.addend + (first + output) * plan.epilogue.addend_stride + channel,
                                           lanes)
    activate(sums, RUN, &plan.epilogue.activation)
    for output in range(RUN):
        if output < count:
            store_lanes(target, sums[output], lanes)
            target += output_stride


cdef inline void convolve_run(const Depthwise* plan, const Band* band, Py_ssize_t first, Py_ssize_t count,
                              Py_ssize_t size, Py_ssize_t period, bint careful) noexcept nogil:
    cdef Py_ssize_t vector, line, whole = plan.windows.channels // LANES, rest = plan.windows.channels % LANES
    for vector in range(whole):
        for line in range(band.count):
            convolve_vector(plan, band, &band.works[line], first, count, vector * LANES, LANES, size, period, careful)
    for line in range(band.count if rest else 0):
        convolve_vector(plan, band, &band.works[line], first, count, whole * LANES, rest, size, period, careful)


cdef inline void convolve_outputs(const Depthwise* plan, const Band* band, Py_ssize_t first, Py_ssize_t end,
                                  Py_ssize_t size, Py_ssize_t period) noexcept nogil:
    cdef const Axis* axis = &plan.windows.axes[2]
    while first < end:
        if (input_index(axis, first, 0) >= 0 and input_index(axis, first + RUN - 1, size - 1) < axis.length
                and first + RUN <= end):
            convolve_run(plan, band, first, RUN, size, period, False)
        else:
            convolve_run(plan, band, first, end - first, size, period, True)
        first += RUN


cdef void convolve_band(const Depthwise* plan, const Band* band, Py_ssize_t first, Py_ssize_t end) noexcept nogil:
    """The common windows get loops of their own, which unroll."""
    cdef Py_ssize_t size = plan.windows.axes[2].size, period = plan.period
    if size == 3 and period == 1:
        convolve_outputs(plan, band, first, end, 3, 1)
    elif size == 3 and period == 2:
        convolve_outputs(plan, band, first, end, 3, 2)
    elif size == 5 and period == 1:
        convolve_outputs(plan, band, first, end, 5, 1)
    elif size == 5 and period == 2:
        convolve_outputs(plan, band, first, end, 5, 2)
    else:
        convolve_outputs(plan, band, first, end, size, period)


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


cdef void start_band(Band* band, const Call* call, Py_ssize_t first_line, Line* lines) noexcept nogil:
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef const Depthwise* plan = <Depthwise*>call.plan
    cdef const Epilogue* epilogue = &plan.epilogue
    cdef Py_ssize_t line, width = plan.windows.axes[2].count
    cdef Work* work = band.works
    band.count = min(plan.band, epilogue.rows // width - first_line)
    for line in range(first_line, first_line + band.count):
        work.lines, work.line_count = lines, find_lines(&plan.windows, <const float*>inputs.x.data, line, lines)
        work.output, work.addend = &floats(call.outputs)[line * width * epilogue.output_stride], NULL
        if epilogue.addend_stride >= 0:
            work.addend = &floats(&inputs.addend)[line * width * epilogue.addend_stride]
        lines += work.line_count
        work += 1


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef const Depthwise* plan = <Depthwise*>call.plan
    cdef Py_ssize_t first_line = begin // plan.line_tasks * plan.band, task = begin % plan.line_tasks
    cdef Py_ssize_t first, last, line, width = plan.windows.axes[2].count
    cdef Band band
    cdef Workspace workspace
    cdef Failure failure = NULL
    clear(&workspace)
    band.panels, band.bias = &floats(&inputs.weights)[0], &floats(&inputs.bias)[0]
    while begin < end and failure == NULL:
        start_band(&band, call, first_line, <Line*>scratch)
        while task < plan.line_tasks and begin < end:
            first, last = task * plan.task_width, min((task + 1) * plan.task_width, width)
            convolve_band(plan, &band, first, last)
            for line in range(first_line, first_line + band.count):
                if failure == NULL:
                    failure = run_chain_on_block(&plan.epilogue.chain, call, &workspace, line * width + first,
                                                 last - first, 0, plan.epilogue.columns)
            task, begin = task + 1, begin + 1
        first_line, task = first_line + plan.band, 0
    return failure


cdef ConvolutionParameters PARAMETERS
declare("depthwise.convolve", prepare, run, sizeof(Depthwise),
        product_contract(float_rules(), PARAMETERS, takes_addend=True))
