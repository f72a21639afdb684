"""Byte products and convolutions that write words of bytes. Their float results last only a block, in the cache."""
from libc.stdint cimport int64_t

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport (
    MAX_RANK, REPEATED, Call, Failure, Operand, Run, ceiling_divide, floats, last_size, mismatch, same_shape,
)
from bbrt.kernels.base.simd cimport LANES, load, load_part, splat, store, store_part, to_floats, vf
from bbrt.kernels.base.small_types cimport load_bytes
from bbrt.kernels.images cimport convolution
from bbrt.kernels.images.windows cimport Window, read_windows
from bbrt.kernels.products cimport dense
from bbrt.kernels.products.activation cimport ActivationParameters
from bbrt.kernels.products.byte_tile cimport byte_tile
from bbrt.kernels.products.epilogue cimport MAX_BLOCK_ROWS, TASK_COLUMNS, ProductInputs
from bbrt.kernels.products.levels cimport LevelParameters, Levels, nearest_level, read_levels, store_levels
from bbrt.kernels.products.tile cimport PANEL, Product, multiply


cdef enum:
    RESULT_BYTES = 4 * 2 * MAX_BLOCK_ROWS * TASK_COLUMNS  # of a block's floats; it may take on a short rest of the rows
    TASK_BYTES = 16384  # a few microseconds of widening

cdef struct Inputs:
    ProductInputs product
    Operand starts, scales  # of each column's sum, padded as the bias is
    Operand residual        # words like the output's, or of rank 0 for none

cdef struct ResidualSum:  # the product is rounded to levels of its own before the residual joins it
    LevelParameters own_levels
    double own_scale, scale  # of the product's levels and the residual's, in steps of the output
    int64_t zero             # of the residual

cdef struct DenseParameters:
    ActivationParameters activation
    LevelParameters levels
    ResidualSum residual_sum
    int64_t small  # whether no weight is larger than the byte tile's SMALL_WEIGHT

cdef struct ConvolutionParameters:  # starts as DenseParameters does
    ActivationParameters activation
    LevelParameters levels
    ResidualSum residual_sum
    int64_t small
    int64_t padding  # the word to pad with
    int64_t axis_count
    Window windows[REPEATED]

cdef struct StepParameters:
    int64_t zero

cdef struct Rounding:
    Levels levels, own_levels
    vf own_scale, scale, zero

cdef struct Bytes:  # the output, counted in bytes, so that it has a column for each sum
    Operand operand
    Py_ssize_t shape[MAX_RANK]
    Py_ssize_t strides[MAX_RANK]


cdef void view_as_bytes(Bytes* view, const Operand* words) noexcept nogil:
    cdef int axis
    for axis in range(words.rank):
        view.shape[axis], view.strides[axis] = words.shape[axis], 4 * words.strides[axis]
    view.shape[words.rank - 1], view.strides[words.rank - 1] = 4 * last_size(words), 1
    view.operand = Operand(words.data, words.type, 1, words.rank, &view.shape[0], &view.strides[0], 4 * words.size,
                           4 * words.span)


cdef inline void store_vector(void* target, vf steps, const void* residual, const Rounding* rounding,
                              bint has_residual) noexcept nogil:
    if has_residual:
        steps = (nearest_level(steps, &rounding.own_levels) * rounding.own_scale
                 + (to_floats(load_bytes(residual)) - rounding.zero) * rounding.scale)
    store_levels(target, steps, &rounding.levels)


cdef inline void store_block(const Call* call, const Product* part, Py_ssize_t place, Py_ssize_t stride,
                             bint has_residual) noexcept nogil:
    """To the output from the byte at `place` on, in rows that are `stride` apart."""
    cdef const DenseParameters* given = <DenseParameters*>call.parameters
    cdef const ResidualSum* total = &given.residual_sum
    cdef Rounding rounding
    cdef char* target = call.outputs.data + place
    cdef const char* residual = (<Inputs*>call.operands).residual.data + place if has_residual else target
    cdef const float* results = part.output
    cdef Py_ssize_t vector, columns = part.columns, rest = columns % LANES, whole = columns - rest
    cdef float tail[LANES]
    rounding.levels, rounding.own_levels = read_levels(&given.levels), read_levels(&total.own_levels)
    rounding.own_scale, rounding.scale = splat(<float>total.own_scale), splat(<float>total.scale)
    rounding.zero = splat(<float>total.zero)
    for _ in range(part.row_count):
        for vector in range(whole // LANES):
            store_vector(target + vector * LANES, load(results + vector * LANES), residual + vector * LANES, &rounding,
                         has_residual)
        if rest:
            if has_residual:
                store(tail, load_part(<const float*>(residual + whole), rest // 4))
            store_vector(tail, load_part(results + whole, rest), tail, &rounding, has_residual)
            store_part(<float*>(target + whole), load(tail), rest // 4)
        target, residual, results = target + stride, residual + stride, results + columns


cdef void multiply_into_bytes(Product* product, const Call* call, Py_ssize_t first_column) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const DenseParameters* parameters = <DenseParameters*>call.parameters
    cdef float* results = <float*>call.shared  # this thread's own; see `run_as_bytes`
    cdef Py_ssize_t column = 0, place = product.output - <float*>call.outputs.data
    cdef Product part = product[0]
    part.run_tiles, part.output = byte_tile(parameters.small), results
    while column < product.columns:
        part.columns = part.output_stride = min(product.columns - column, <Py_ssize_t>TASK_COLUMNS)
        part.panels, part.bias = product.panels + column // PANEL * product.panel_stride, product.bias + column
        part.starts = <const int*>inputs.starts.data + first_column + column
        part.scales = &floats(&inputs.scales)[first_column + column]
        multiply(&part)
        if inputs.residual.rank:
            store_block(call, &part, place + column, product.output_stride, True)
        else:
            store_block(call, &part, place + column, product.output_stride, False)
        column += part.columns


cdef Failure prepare_as_bytes(Call* call, bint has_windows) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const ConvolutionParameters* parameters = <ConvolutionParameters*>call.parameters
    cdef convolution.Convolution* plan = <convolution.Convolution*>call.plan
    cdef Operand words = call.outputs[0]
    cdef Failure failure = mismatch()
    cdef Bytes view
    if (not words.rank or not inputs.starts.size == inputs.scales.size == inputs.product.bias.size
            or inputs.residual.rank and not same_shape(&inputs.residual, &words)):
        return failure
    view_as_bytes(&view, &words)
    call.outputs[0] = view.operand
    if not has_windows:
        failure = dense.prepare_panels(call, &parameters.activation, multiply_into_bytes)
    elif read_windows(&plan.windows, call, parameters.windows, parameters.axis_count):
        plan.group_columns = 0
        failure = convolution.prepare_segments(call, &parameters.activation, multiply_into_bytes, parameters.padding)
    call.outputs[0] = words
    call.scratch_bytes += RESULT_BYTES
    return failure


cdef Failure run_as_bytes(const Call* call, Run run, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef Call own = call[0]  # other threads read the original
    cdef Bytes view
    view_as_bytes(&view, call.outputs)
    own.outputs, own.shared = &view.operand, scratch  # the results are too large for a small thread's stack
    return run(&own, begin, end, scratch + RESULT_BYTES)


cdef Failure prepare_dense(Call* call) noexcept nogil:
    return prepare_as_bytes(call, False)


cdef Failure prepare_convolution(Call* call) noexcept nogil:
    return prepare_as_bytes(call, True)


cdef Failure run_dense(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    return run_as_bytes(call, dense.run, begin, end, scratch)


cdef Failure run_convolution(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    return run_as_bytes(call, convolution.run, begin, end, scratch)


cdef Failure prepare_steps(Call* call) noexcept nogil:
    call.tasks = ceiling_divide(call.outputs.size, TASK_BYTES)
    return NULL if call.outputs.size == 4 * call.operands.size else mismatch()


cdef Failure run_steps(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    """The way back: each byte of the words, less the zero point, as a float."""
    cdef const unsigned char* source = <unsigned char*>call.operands.data
    cdef float[::1] target = floats(call.outputs)
    cdef int zero = <int>(<StepParameters*>call.parameters).zero
    cdef Py_ssize_t index
    for index in range(begin * TASK_BYTES, min(end * TASK_BYTES, call.outputs.size)):
        target[index] = source[index] - zero
    return NULL


cdef Inputs INPUTS
cdef StepParameters STEPS
cdef DenseParameters DENSE
cdef ConvolutionParameters CONVOLUTION
cdef list RULES = [rule(INPUTS.product.x, "uint32:rows"), rule(INPUTS.product.weights, "uint32:dense:3"),
                   rule(INPUTS.product.bias, "float32:dense"), rule(INPUTS.product.addend, "float32:matrix"),
                   rule(INPUTS.starts, "int32:dense"), rule(INPUTS.scales, "float32:dense"),
                   rule(INPUTS.residual, "uint32:dense")]
declare("requantized.dense_bytes", prepare_dense, run_dense, sizeof(dense.Dense),
        Contract(inputs=RULES, outputs="uint32:dense", parameters=DENSE))
declare("requantized.convolve_bytes", prepare_convolution, run_convolution, sizeof(convolution.Convolution),
        Contract(inputs=RULES, outputs="uint32:dense", parameters=CONVOLUTION))
declare("requantized.steps", prepare_steps, run_steps, 0,
        Contract(inputs="uint32:dense", outputs="float32:dense", parameters=STEPS))
