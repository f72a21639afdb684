"""Channels-last convolution on the tile, with weights packed as [panel, taps * channels, PANEL].

The tile reads each window where it lies, through a table of pointers, so there is no im2col buffer.
"""
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from bbrt._kernels cimport declare
from bbrt.kernels.products.epilogue cimport (
    ProductInputs, float_rules, multiply_floats, prepare_epilogue, product_contract, run_blocks,
)
from bbrt.kernels.products.gapped_tile cimport multiply_around_gaps
from bbrt.kernels.base.kernel cimport REPEATED, Call, Failure, Operand, borrow, ceiling_divide, last_size, mismatch
from bbrt.kernels.products.tile cimport PANEL, Product, start_product
from bbrt.kernels.images.windows cimport (
    AXES, Axis, ConvolutionParameters, Window, input_index, is_inside, reach_of, read_windows,
)


cpdef enum:
    MAX_AXES = AXES  # for the compiler

cdef enum:
    JOINED_BELOW = 32  # with fewer channels, a window's row is one segment, and is copied where it meets the border

cdef struct GroupedParameters:
    ActivationParameters activation
    int64_t groups  # each makes whole panels of the output
    int64_t axis_count
    Window windows[REPEATED]


cdef bint meets_input(const Axis* axis, Py_ssize_t tap) noexcept nogil:
    return input_index(axis, axis.count - 1, tap) >= 0 and input_index(axis, 0, tap) < axis.length


cdef void choose_segments(Convolution* plan) noexcept nogil:
    cdef const Axis* axes = &plan.windows.axes[0]
    cdef Py_ssize_t first, last, index, stride = 1, last_segment = 0
    plan.joined, plan.first_segment = 1, 0
    if (plan.windows.channels < JOINED_BELOW and axes[2].dilation == 1 and axes[2].step == plan.windows.channels
            and not plan.group_columns):
        plan.joined = axes[2].size
    for index in range(AXES - 1 - (plan.joined > 1), -1, -1):
        first, last = 0, axes[index].size - 1
        while plan.padding == 0 and first < last and not meets_input(&axes[index], first):
            first += 1
        while plan.padding == 0 and first < last and not meets_input(&axes[index], last):
            last -= 1
        plan.first_segment += first * stride
        last_segment += last * stride
        stride *= axes[index].size
    plan.segments = last_segment + 1 - plan.first_segment


cdef Failure prepare_windows(Call* call, Multiply multiply) noexcept nogil:
    """For a kernel with ConvolutionParameters."""
    cdef const ConvolutionParameters* parameters = <ConvolutionParameters*>call.parameters
    cdef Convolution* plan = <Convolution*>call.plan
    if not read_windows(&plan.windows, call, parameters.windows, parameters.axis_count):
        return mismatch()
    plan.group_columns = 0
    return prepare_segments(call, &parameters.activation, multiply, 0)


cdef Failure prepare_segments(Call* call, const ActivationParameters* activation, Multiply multiply,
                              uint32_t padding) noexcept nogil:
    """For a plan that has its windows and its `group_columns`."""
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef Convolution* plan = <Convolution*>call.plan
    cdef const Operand* weights = &inputs.weights
    cdef Py_ssize_t panels = ceiling_divide(last_size(call.outputs), PANEL), depth, cells, index
    cdef Failure failure
    if (weights.shape[0] != panels or weights.shape[2] != PANEL
            or weights.shape[1] != plan.windows.taps * plan.windows.channels
            or inputs.bias.size != panels * PANEL):
        return mismatch()
    failure = prepare_epilogue(&plan.epilogue, call, activation, multiply, 2 * plan.windows.channels)
    plan.padding = padding
    for index in range(AXES if plan.epilogue.input_pace else 0):
        plan.epilogue.input_lead += reach_of(&plan.windows.axes[index]) * plan.windows.axes[index].step
    choose_segments(plan)
    depth, cells = plan.joined * plan.windows.channels, plan.segments * plan.epilogue.block_rows
    if call.tasks:
        call.scratch_bytes = cells * sizeof(float*) + (1 + cells * (plan.joined > 1)) * depth * sizeof(float)
    call.flops = 2.0 * call.outputs.size * plan.segments * depth
    return failure


cdef Failure prepare_groups(Call* call, Multiply multiply) noexcept nogil:
    cdef const GroupedParameters* parameters = <GroupedParameters*>call.parameters
    cdef Convolution* plan = <Convolution*>call.plan
    cdef Py_ssize_t groups = parameters.groups, columns = last_size(call.outputs)
    if (not read_windows(&plan.windows, call, parameters.windows, parameters.axis_count)
            or not 0 < groups <= columns or plan.windows.channels % groups or columns % (groups * PANEL)):
        return mismatch()
    plan.windows.channels, plan.group_columns = plan.windows.channels // groups, columns // groups
    return prepare_segments(call, &parameters.activation, multiply, 0)


cdef Failure prepare_direct(Call* call) noexcept nogil:
    return prepare_windows(call, multiply_floats)


cdef Failure prepare_direct_with_gaps(Call* call) noexcept nogil:
    return prepare_windows(call, multiply_with_gaps)


cdef Failure prepare_grouped(Call* call) noexcept nogil:
    return prepare_groups(call, multiply_groups)


cdef Failure prepare_grouped_with_gaps(Call* call) noexcept nogil:
    return prepare_groups(call, multiply_groups_with_gaps)


cdef void point_along_line(const Convolution* plan, const float* line, Py_ssize_t first, Py_ssize_t count,
                           Py_ssize_t tap, const float** table, const float* padding, float** spare) noexcept nogil:
    """One segment's pointers for `count` outputs along the last axis. `line` is NULL in the padding."""
    cdef const Axis* axis = &plan.windows.axes[2]
    cdef Py_ssize_t output = 0, inside, index, low, high, channels = plan.windows.channels, joined = plan.joined
    cdef Py_ssize_t start = input_index(axis, first, tap), stride = axis.stride, step = axis.step
    cdef Py_ssize_t last_start = axis.length - joined
    cdef const float* pixel
    while output < count:
        inside = 1
        if line != NULL and 0 <= start <= last_start:
            inside = count - output
            while start + (inside - 1) * stride > last_start:
                inside -= 1
            pixel = line + start * step
            for index in range(output, output + inside):
                table[index], pixel = pixel, pixel + stride * step
        elif line == NULL or start <= -joined or start >= axis.length:
            table[output] = padding
        else:
            low, high = max(start, 0), min(start + joined, axis.length)
            table[output] = <float*>memcpy(spare[0], padding, joined * channels * sizeof(float))
            memcpy(spare[0] + (low - start) * channels, line + low * step, (high - low) * channels * sizeof(float))
            spare[0] += joined * channels
        output, start = output + inside, start + inside * stride


cdef inline float* padding_after(const Convolution* plan, const float** table) noexcept nogil:
    """Scratch memory holds the table of rows, one segment of padding, and then the copies of border windows."""
    return <float*>(table + plan.segments * plan.epilogue.block_rows)


cdef void point_at_windows(Product* product, const Call* call, Py_ssize_t first_row) noexcept nogil:
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef const Convolution* plan = <Convolution*>call.plan
    cdef const float* x = <const float*>inputs.x.data
    cdef const float** table = product.rows
    cdef float* padding = padding_after(plan, table)
    cdef const Axis* axes = &plan.windows.axes[0]
    cdef Py_ssize_t row = 0, rows = product.row_count, count, segment, plane_tap, line_tap, tap, plane, line
    cdef Py_ssize_t column = first_row % axes[2].count, lines = first_row // axes[2].count
    cdef Py_ssize_t output_line = lines % axes[1].count, planes = lines // axes[1].count
    cdef float* spare = padding + plan.joined * plan.windows.channels
    cdef const float* image
    cdef const float* source
    while row < rows:
        count = min(rows - row, axes[2].count - column)
        image = x + planes // axes[0].count * plan.windows.image_step
        segment = -plan.first_segment
        for plane_tap in range(axes[0].size):
            plane = input_index(&axes[0], planes % axes[0].count, plane_tap)
            for line_tap in range(axes[1].size):
                line = input_index(&axes[1], output_line, line_tap)
                source = NULL
                if is_inside(&axes[0], plane) and is_inside(&axes[1], line):
                    source = image + plane * axes[0].step + line * axes[1].step
                for tap in range(axes[2].size if plan.joined == 1 else 1):
                    if 0 <= segment < plan.segments:
                        point_along_line(plan, source, column, count, tap, table + segment * rows + row, padding,
                                         &spare)
                    segment += 1
        row, column, output_line = row + count, 0, output_line + 1
        if output_line == axes[1].count:
            output_line, planes = 0, planes + 1


cdef void multiply_with_gaps(Product* product, const Call* call, Py_ssize_t first_column) noexcept nogil:
    multiply_around_gaps(product)


cdef inline void multiply_each_group(Product* product, const Call* call, Py_ssize_t first_column,
                                     Multiply multiply) noexcept nogil:
    """The table of rows points at the first group's channels, and moves on from each group to the next."""
    cdef const Convolution* plan = <Convolution*>call.plan
    cdef const float** table = product.rows
    cdef const float* padding = padding_after(plan, table)
    cdef Py_ssize_t cell, shift, column = 0, group = 0, cells = product.segments * product.row_count
    cdef Product part = product[0]
    while column < product.columns:
        shift = (first_column + column) // plan.group_columns - group
        group, shift = group + shift, shift * plan.windows.channels
        for cell in range(cells):
            table[cell] += shift if table[cell] != padding else 0
        part.columns = min((group + 1) * plan.group_columns - first_column, product.columns) - column
        part.panels = product.panels + column // PANEL * product.panel_stride
        part.bias, part.output = product.bias + column, product.output + column
        part.addend = product.addend + column if product.addend != NULL else NULL
        multiply(&part, call, first_column + column)
        column += part.columns


cdef void multiply_groups(Product* product, const Call* call, Py_ssize_t first_column) noexcept nogil:
    multiply_each_group(product, call, first_column, multiply_floats)


cdef void multiply_groups_with_gaps(Product* product, const Call* call, Py_ssize_t first_column) noexcept nogil:
    multiply_each_group(product, call, first_column, multiply_with_gaps)


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef const Convolution* plan = <Convolution*>call.plan
    cdef Py_ssize_t index, depth = plan.joined * plan.windows.channels
    cdef Product product
    start_product(&product)
    product.rows, product.segments, product.depth = <const float**>scratch, plan.segments, depth
    product.panels = <const float*>inputs.weights.data + plan.first_segment * depth * PANEL
    product.panel_stride = inputs.weights.shape[1] * PANEL
    cdef uint32_t[::1] padding = borrow(<uint32_t*>padding_after(plan, product.rows), depth)
    for index in range(depth):
        padding[index] = plan.padding
    return run_blocks(&plan.epilogue, call, &product, point_at_windows, begin, end)


cdef ConvolutionParameters PARAMETERS
cdef GroupedParameters GROUPED_PARAMETERS
declare("convolution.direct", prepare_direct, run, sizeof(Convolution),
        product_contract(float_rules(), PARAMETERS, takes_addend=True))
declare("convolution.grouped", prepare_grouped, run, sizeof(Convolution),
        product_contract(float_rules(), GROUPED_PARAMETERS, takes_addend=True))
# With gaps, a block may be summed twice, and the first time would overwrite an addend.
declare("convolution.direct_with_gaps", prepare_direct_with_gaps, run, sizeof(Convolution),
        product_contract(float_rules(), PARAMETERS, takes_addend=False))
declare("convolution.grouped_with_gaps", prepare_grouped_with_gaps, run, sizeof(Convolution),
        product_contract(float_rules(), GROUPED_PARAMETERS, takes_addend=False))
