"""Softmax, and layer and RMS normalisation, over a run of axes of a dense tensor. Both take an epilogue.

The tensor is seen as [outer, length, inner]. A task takes as many rows as fit the first-level cache through each pass
in turn, so that one row's sums and divisions overlap with the next row's.
"""
from libc.stdint cimport int64_t

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.tensors.elementwise cimport Chain, Workspace, clear, plan_chain, run_chain
from bbrt.kernels.base.folds cimport MATCHES, OTHER_EXPONENTIALS, RUN_LIMIT, absorb, fold_columns, fold_run, merge_lanes
from bbrt.kernels.base.kernel cimport FLOAT32, Call, Failure, Operand, ceiling_divide, mismatch, same_shape
from bbrt.kernels.base.lanes cimport (
    at, constant, exponential, first_lanes, get, lane_count, log_of_one_plus, put, put_one, real_lanes, root,
)
from bbrt.kernels.base.maths cimport DENORMAL_BITS, lifted_exp
from bbrt.kernels.base.simd cimport LANES, vf
from bbrt.reduction_kinds cimport Reduction


cdef enum:
    TASK_ELEMENTS = 2048  # with their results, half of a small first-level cache
    TASK_ROWS = 64        # each has two vectors of statistics on the stack
    TASK_COLUMNS = 256    # each has four sums on the stack, and a row of them is whole cache lines

cdef struct SoftmaxParameters:
    int64_t first_axis, end_axis, logarithmic

cdef struct LayerInputs:
    Operand x
    Operand scale, bias  # each as long as a row, or of rank 0 for none

cdef struct LayerParameters:
    int64_t first_axis  # of a row
    int64_t centred     # whether to subtract the mean
    double epsilon

cdef struct Plan:
    Py_ssize_t outer
    Py_ssize_t length
    Py_ssize_t inner
    Py_ssize_t rows  # per task, when `inner` is 1
    Chain chain


cdef bint plan_tasks(Call* call, int64_t first_axis, int64_t end_axis) noexcept nogil:
    cdef Plan* plan = <Plan*>call.plan
    cdef const Operand* x = call.operands
    cdef int axis
    if not 0 <= first_axis <= end_axis <= x.rank or not same_shape(x, call.outputs):
        return False
    plan.outer = plan.length = plan.inner = 1
    for axis in range(x.rank):
        if axis < first_axis:
            plan.outer *= x.shape[axis]
        elif axis < end_axis:
            plan.length *= x.shape[axis]
        else:
            plan.inner *= x.shape[axis]
    plan.rows = min(ceiling_divide(TASK_ELEMENTS, max(plan.length, 1)), <Py_ssize_t>TASK_ROWS)
    if x.size == 0:
        call.tasks = 0
    elif plan.inner == 1:
        call.tasks = ceiling_divide(plan.outer, plan.rows)
    else:
        call.tasks = plan.outer * ceiling_divide(plan.inner, TASK_COLUMNS)
    return True


cdef inline real_lanes weight_of(real_lanes x) noexcept nogil:
    """In proportion to exp(x). Only the division by their sum can make a denormal."""
    if real_lanes is vf:
        return lifted_exp(x, DENORMAL_BITS)
    else:
        return exponential(x)


cdef inline real_lanes exponentiate(real_lanes* y, real_lanes* x, Py_ssize_t length, real_lanes peak) noexcept nogil:
    """Writes each element's weight, and gives their sum."""
    cdef Py_ssize_t index = 0, width = lane_count(x)
    cdef real_lanes value, total = constant(x, 0)
    while index + width <= length:
        value = weight_of(get(x, index, LANES) - peak)
        put(y, index, value, LANES)
        total = total + value
        index += width
    if index < length:
        value = weight_of(get(x, index, length - index) - peak)
        put(y, index, value, length - index)
        total = first_lanes(total + value, length - index, total)
    return merge_lanes(Reduction.SUM, total)


cdef inline real_lanes add_up(int kind, real_lanes* y, real_lanes* x, Py_ssize_t length,
                              real_lanes centre) noexcept nogil:
    """A row's sum of one `kind`. Exponentials are also written to `y`."""
    if length > RUN_LIMIT:
        return add_up_halves(kind, y, x, length, centre)
    if kind == Reduction.SUM_OF_EXPONENTIALS:
        return exponentiate(y, x, length, centre)
    return fold_run(kind, x, length, centre)


cdef real_lanes add_up_halves(int kind, real_lanes* y, real_lanes* x, Py_ssize_t length,
                              real_lanes centre) noexcept nogil:
    cdef Py_ssize_t half = ceiling_divide(length, 2 * RUN_LIMIT) * RUN_LIMIT
    if length > RUN_LIMIT:
        return (add_up_halves(kind, y, x, half, centre)
                + add_up_halves(kind, at(y, half), at(x, half), length - half, centre))
    if kind == Reduction.SUM:
        return add_up(Reduction.SUM, y, x, length, centre)
    if kind == Reduction.VARIANCE:
        return add_up(Reduction.VARIANCE, y, x, length, centre)
    if kind == MATCHES:
        return add_up(MATCHES, y, x, length, centre)
    if kind == OTHER_EXPONENTIALS:
        return add_up(OTHER_EXPONENTIALS, y, x, length, centre)
    return add_up(Reduction.SUM_OF_EXPONENTIALS, y, x, length, centre)


cdef inline void finish_softmax(bint logarithmic, real_lanes* y, real_lanes* x, Py_ssize_t index, Py_ssize_t count,
                                real_lanes peak, real_lanes adjustment) noexcept nogil:
    if logarithmic:
        put(y, index, get(x, index, count) - peak - adjustment, count)
    else:
        put(y, index, get(y, index, count) * adjustment, count)


cdef inline real_lanes adjustment_for(bint logarithmic, real_lanes total) noexcept nogil:
    """For logarithms, `total` leaves out one peak's 1, so that a probability near 1 keeps its digits."""
    return log_of_one_plus(total) if logarithmic else constant(&total, 1) / total


cdef inline void softmax_of_rows(bint logarithmic, real_lanes* y, real_lanes* x, Py_ssize_t rows,
                                 Py_ssize_t length) noexcept nogil:
    cdef real_lanes peaks[TASK_ROWS]
    cdef real_lanes adjustments[TASK_ROWS]
    cdef real_lanes peak, adjustment
    cdef Py_ssize_t row, index, end, width = lane_count(x)
    for row in range(rows):
        peaks[row] = fold_run(Reduction.MAXIMUM, at(x, row * length), length, constant(x, 0))
    for row in range(rows):
        index = row * length
        if logarithmic:
            adjustment = add_up(MATCHES, y, at(x, index), length, peaks[row]) - constant(x, 1)
            adjustments[row] = adjustment + add_up(OTHER_EXPONENTIALS, y, at(x, index), length, peaks[row])
        else:
            adjustments[row] = add_up(Reduction.SUM_OF_EXPONENTIALS, at(y, index), at(x, index), length, peaks[row])
    for row in range(rows):
        adjustments[row] = adjustment_for(logarithmic, adjustments[row])
    for row in range(rows):
        index, end, peak, adjustment = row * length, (row + 1) * length, peaks[row], adjustments[row]
        while index + width <= end:
            finish_softmax(logarithmic, y, x, index, LANES, peak, adjustment)
            index += width
        if index < end:
            finish_softmax(logarithmic, y, x, index, end - index, peak, adjustment)


cdef void softmax_of_columns(bint logarithmic, real_lanes* y, real_lanes* x, Py_ssize_t rows, Py_ssize_t columns,
                             Py_ssize_t stride) noexcept nogil:
    cdef double memory[4][TASK_COLUMNS]
    cdef real_lanes* peaks = <real_lanes*>memory[0]
    cdef real_lanes* totals = <real_lanes*>memory[1]
    cdef real_lanes* lost = <real_lanes*>memory[2]  # to rounding, as in Kahan's summation
    cdef real_lanes* ties = <real_lanes*>memory[3]
    cdef real_lanes value, peak, total
    cdef Py_ssize_t row, vector, column, width = lane_count(x), vectors = ceiling_divide(columns, width)
    for column in range(vectors * width):
        put_one(peaks, column, constant(x, 0))
        put_one(totals, column, constant(x, 0))
        put_one(lost, column, constant(x, 0))
        put_one(ties, column, constant(x, -1 if logarithmic else 0))
    fold_columns(Reduction.MAXIMUM, peaks, False, x, stride, rows, columns, x)
    for row in range(rows):
        for vector in range(vectors):
            column = vector * width
            value, peak = get(x, row * stride + column, columns - column), get(peaks, column, LANES)
            if logarithmic:
                put(ties, column, absorb(MATCHES, get(ties, column, LANES), value, peak), LANES)
                value = absorb(OTHER_EXPONENTIALS, constant(x, 0), value, peak)
            else:
                value = weight_of(value - peak)
                put(y, row * stride + column, value, columns - column)
            value = value + get(lost, column, LANES)
            total = get(totals, column, LANES) + value
            put(lost, column, value - (total - get(totals, column, LANES)), LANES)
            put(totals, column, total, LANES)
    for vector in range(vectors):
        total = get(totals, vector * width, LANES) + get(ties, vector * width, LANES)
        put(totals, vector * width, adjustment_for(logarithmic, total), LANES)
    for row in range(rows):
        for vector in range(vectors):
            column = vector * width
            finish_softmax(logarithmic, y, x, row * stride + column, columns - column, get(peaks, column, LANES),
                           get(totals, column, LANES))


cdef Failure softmax_tasks(Call* call, real_lanes* x, Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    cdef const SoftmaxParameters* parameters = <SoftmaxParameters*>call.parameters
    cdef const Plan* plan = <Plan*>call.plan
    cdef real_lanes* y = <real_lanes*>call.outputs.data
    cdef Py_ssize_t task, start, rows, row, columns, across = ceiling_divide(plan.inner, TASK_COLUMNS)
    cdef bint logarithmic = parameters.logarithmic != 0
    cdef Failure failure = NULL
    cdef Workspace workspace
    clear(&workspace)
    for task in range(begin, end):
        if plan.inner == 1:
            start, rows = task * plan.rows * plan.length, min(plan.rows, plan.outer - task * plan.rows)
            if logarithmic:
                softmax_of_rows(True, at(y, start), at(x, start), rows, plan.length)
            else:
                softmax_of_rows(False, at(y, start), at(x, start), rows, plan.length)
            failure = run_chain(&plan.chain, call, &workspace, start, start + rows * plan.length)
        else:
            start = task // across * plan.length * plan.inner + task % across * TASK_COLUMNS
            columns = min(<Py_ssize_t>TASK_COLUMNS, plan.inner - task % across * TASK_COLUMNS)
            softmax_of_columns(logarithmic, at(y, start), at(x, start), plan.length, columns, plan.inner)
            for row in range(plan.length if plan.chain.step_count else 0):
                if failure == NULL:
                    failure = run_chain(&plan.chain, call, &workspace, start + row * plan.inner,
                                        start + row * plan.inner + columns)
        if failure != NULL:
            break
    return failure


cdef Failure prepare_softmax(Call* call) noexcept nogil:
    cdef const SoftmaxParameters* parameters = <SoftmaxParameters*>call.parameters
    if not plan_tasks(call, parameters.first_axis, parameters.end_axis):
        return mismatch()
    call.flops = call.outputs.size * (25.0 if call.operands.type == FLOAT32 else 600.0)
    return plan_chain(&(<Plan*>call.plan).chain, call)


cdef Failure run_softmax(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    if call.operands.type == FLOAT32:
        return softmax_tasks(call, <vf*>call.operands.data, begin, end)
    return softmax_tasks(call, <double*>call.operands.data, begin, end)


cdef inline void rescale(real_lanes* y, real_lanes* x, real_lanes* scale, real_lanes* bias, Py_ssize_t index,
                         Py_ssize_t count, real_lanes mean, real_lanes factor) noexcept nogil:
    cdef real_lanes value = (get(x, index, count) - mean) * factor
    if scale != NULL:
        value = value * get(scale, index, count)
    if bias != NULL:
        value = value + get(bias, index, count)
    put(y, index, value, count)


cdef void standardize_rows(const Call* call, real_lanes* y, real_lanes* x, Py_ssize_t rows,
                           Py_ssize_t length) noexcept nogil:
    """The variance takes a pass of its own, so that a large mean costs it no accuracy."""
    cdef const LayerInputs* inputs = <LayerInputs*>call.operands
    cdef const LayerParameters* parameters = <LayerParameters*>call.parameters
    cdef real_lanes* scale = <real_lanes*>inputs.scale.data if inputs.scale.rank else <real_lanes*>NULL
    cdef real_lanes* bias = <real_lanes*>inputs.bias.data if inputs.bias.rank else <real_lanes*>NULL
    cdef real_lanes means[TASK_ROWS]
    cdef real_lanes factors[TASK_ROWS]
    cdef real_lanes mean, factor, count = constant(x, length), epsilon = constant(x, parameters.epsilon)
    cdef Py_ssize_t row, index, width = lane_count(x)
    for row in range(rows):
        means[row] = constant(x, 0)
        if parameters.centred:
            means[row] = add_up(Reduction.SUM, y, at(x, row * length), length, means[row]) / count
    for row in range(rows):
        factor = add_up(Reduction.VARIANCE, y, at(x, row * length), length, means[row]) / count
        factors[row] = constant(x, 1) / root(factor + epsilon)
    for row in range(rows):
        index, mean, factor = 0, means[row], factors[row]
        while index + width <= length:
            rescale(y, x, scale, bias, index, LANES, mean, factor)
            index += width
        if index < length:
            rescale(y, x, scale, bias, index, length - index, mean, factor)
        x, y = at(x, length), at(y, length)


cdef Failure prepare_layer(Call* call) noexcept nogil:
    cdef const LayerInputs* inputs = <LayerInputs*>call.operands
    cdef const LayerParameters* parameters = <LayerParameters*>call.parameters
    cdef Plan* plan = <Plan*>call.plan
    if (not plan_tasks(call, parameters.first_axis, inputs.x.rank)
            or inputs.scale.rank and inputs.scale.size != plan.length
            or inputs.bias.rank and inputs.bias.size != plan.length):
        return mismatch()
    call.flops = 8.0 * call.outputs.size
    return plan_chain(&plan.chain, call)


cdef Failure run_layer(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const LayerInputs* inputs = <LayerInputs*>call.operands
    cdef const Plan* plan = <Plan*>call.plan
    cdef char* x = inputs.x.data
    cdef char* y = call.outputs.data
    cdef Py_ssize_t task, start, rows
    cdef Failure failure = NULL
    cdef Workspace workspace
    clear(&workspace)
    for task in range(begin, end):
        start, rows = task * plan.rows * plan.length, min(plan.rows, plan.outer - task * plan.rows)
        if inputs.x.type == FLOAT32:
            standardize_rows(call, at(<vf*>y, start), at(<vf*>x, start), rows, plan.length)
        else:
            standardize_rows(call, <double*>y + start, <double*>x + start, rows, plan.length)
        failure = run_chain(&plan.chain, call, &workspace, start, start + rows * plan.length)
        if failure != NULL:
            break
    return failure


cdef SoftmaxParameters SOFTMAX_PARAMETERS
declare("normalize.softmax", prepare_softmax, run_softmax, sizeof(Plan), Contract(
    inputs="float32|float64:dense", outputs="same:dense", parameters=SOFTMAX_PARAMETERS, takes_epilogue=True))

cdef LayerInputs LAYER_INPUTS
cdef LayerParameters LAYER_PARAMETERS
declare("normalize.layer", prepare_layer, run_layer, sizeof(Plan), Contract(
    inputs=[rule(LAYER_INPUTS.x, "float32|float64:dense"), rule(LAYER_INPUTS.scale, "same:dense"),
            rule(LAYER_INPUTS.bias, "same:dense")],
    outputs="same:dense", parameters=LAYER_PARAMETERS, takes_epilogue=True))
