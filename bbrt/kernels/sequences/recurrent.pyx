"""RNN, GRU and LSTM over whole sequences. A task takes some rows of the batch through every step of one direction.

Gates are in ONNX's order.
"""
from libc cimport math
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from bbrt._kernels cimport Contract, declare, rule
cimport bbrt.kernels.base.maths as maths
from bbrt.kernels.base.kernel cimport (
    FLOAT32, REPEATED, Call, Failure, Operand, borrow, ceiling_divide, fail, int64s, mismatch, same_shape,
)
from bbrt.kernels.base.simd cimport LANES, clamp, load, load_part, splat, store, vf
from bbrt.kernels.products.tile cimport PANEL, Product, multiply, start_product


cdef enum:  # by their number of gates
    RNN = 1
    GRU = 3
    LSTM = 4

cdef enum:
    SIGMOID, TANH, RELU, AFFINE, LEAKY_RELU, THRESHOLDED_RELU, SCALED_TANH, HARD_SIGMOID, ELU, SOFTSIGN, SOFTPLUS

GATES = {"RNN": RNN, "GRU": GRU, "LSTM": LSTM}
ACTIVATIONS = {"sigmoid": SIGMOID, "tanh": TANH, "relu": RELU, "affine": AFFINE, "leakyrelu": LEAKY_RELU,
               "thresholdedrelu": THRESHOLDED_RELU, "scaledtanh": SCALED_TANH, "hardsigmoid": HARD_SIGMOID, "elu": ELU,
               "softsign": SOFTSIGN, "softplus": SOFTPLUS}

cdef enum:
    BLOCK_ROWS = 24  # whole tiles of rows, which share each step's reading of the weights

cdef struct Activation:
    int64_t kind
    double alpha
    double beta

cdef struct Inputs:  # the last four are absent if their rank is 0
    Operand x             # [steps, batch, directions, gates * size]: the input, already projected and biased
    Operand weights       # [directions, gates * panels, size, PANEL]: with each gate padded to whole panels
    Operand bias          # [directions, gates * panels * PANEL]: added to their product
    Operand hidden, cell  # [directions, batch, size]: the first state
    Operand peepholes     # [directions, 3 * size]
    Operand lengths       # [batch]

cdef struct Outputs:
    Operand y             # [steps, batch, directions, size]: the hidden state at every step
    Operand hidden, cell  # the last state

cdef struct Parameters:
    int64_t gates, reverse
    int64_t variant  # a GRU's linear_before_reset, or an LSTM's input_forget
    double clip
    int64_t activation_count
    Activation activations[REPEATED]  # three for each direction

cdef struct Plan:
    Py_ssize_t steps
    Py_ssize_t batch
    Py_ssize_t size
    Py_ssize_t padded  # the size in whole panels
    Py_ssize_t gates
    Py_ssize_t block_rows
    Py_ssize_t row_blocks
    bint variant
    double clip
    Activation activations[2][3]

ctypedef fused real:
    float
    double


cdef double activate_one(const Activation* activation, double x) noexcept nogil:
    cdef double alpha = activation.alpha, beta = activation.beta
    if activation.kind == SIGMOID:
        return 1 / (1 + math.exp(-x))
    if activation.kind == TANH:
        return math.tanh(x)
    if activation.kind == RELU:
        return 0 if x < 0 else x
    if activation.kind == AFFINE:
        return alpha * x + beta
    if activation.kind == LEAKY_RELU:
        return alpha * x if x < 0 else x
    if activation.kind == THRESHOLDED_RELU:
        return 0 if x < alpha else x
    if activation.kind == SCALED_TANH:
        return alpha * math.tanh(beta * x)
    if activation.kind == HARD_SIGMOID:
        x = alpha * x + beta
        return 0 if x < 0 else 1 if x > 1 else x
    if activation.kind == ELU:
        return alpha * math.expm1(x) if x < 0 else x
    if activation.kind == SOFTSIGN:
        return x / (1 + math.fabs(x))
    return (0 if x < 0 else x) + math.log1p(math.exp(-math.fabs(x)))


cdef bint activate_vectors(const Activation* activation, float* target, const float* source,
                           Py_ssize_t count) noexcept nogil:
    """The activations that trained models use. False for the others."""
    cdef Py_ssize_t vector
    cdef vf x
    if activation.kind not in (SIGMOID, TANH, RELU, HARD_SIGMOID):
        return False
    for vector in range(count // LANES):
        x = load(source + vector * LANES)
        if activation.kind == SIGMOID:
            x = maths.sigmoid(x)
        elif activation.kind == TANH:
            x = maths.tanh(x)
        elif activation.kind == RELU:
            x = clamp(x, splat(0), splat(math.INFINITY))
        else:
            x = clamp(x * splat(activation.alpha) + splat(activation.beta), splat(0), splat(1))
        store(target + vector * LANES, x)
    return True


cdef inline void activate(const Activation* activation, real* target, const real* source,
                          Py_ssize_t count) noexcept nogil:
    """`count` is a whole number of panels."""
    cdef Py_ssize_t index
    if real is float:
        if activate_vectors(activation, target, source, count):
            return
    for index in range(count):
        target[index] = <real>activate_one(activation, source[index])


cdef inline void add_input(const Plan* plan, real* gate, const real* x) noexcept nogil:
    cdef Py_ssize_t index = 0
    if real is float:
        while index < plan.size:
            store(gate + index, load(gate + index) + load_part(x + index, min(<Py_ssize_t>LANES, plan.size - index)))
            index += LANES
    else:
        for index in range(plan.size):
            gate[index] += x[index]


cdef void open_gate(const Plan* plan, const Activation* activation, real* data, const real* x, const real* peephole,
                    const real* cell) noexcept nogil:
    """gate = activation(clip(gate + x + peephole * cell))"""
    cdef real[::1] gate = borrow(data, plan.padded)
    cdef real limit = <real>plan.clip
    cdef Py_ssize_t index
    add_input(plan, data, x)
    if peephole != NULL:
        for index in range(plan.size):
            gate[index] += peephole[index] * cell[index]
    if limit != math.INFINITY:
        for index in range(plan.padded):
            gate[index] = limit if gate[index] > limit else -limit if gate[index] < -limit else gate[index]
    activate(activation, data, data, plan.padded)


cdef void step_lstm(const Plan* plan, const Activation* activations, real* data, const real* x, const real* peepholes,
                    real* hidden, real* cell) noexcept nogil:
    cdef Py_ssize_t index, size = plan.size, padded = plan.padded
    cdef real[::1] gates = borrow(data, LSTM * padded)  # input, output, forget, candidate
    open_gate(plan, &activations[0], data, x, peepholes, cell)
    open_gate(plan, &activations[1], data + 3 * padded, x + 3 * size, <real*>NULL, cell)
    if plan.variant:
        for index in range(padded):
            gates[2 * padded + index] = 1 - gates[index]
    else:
        open_gate(plan, &activations[0], data + 2 * padded, x + 2 * size,
                  peepholes + 2 * size if peepholes != NULL else peepholes, cell)
    for index in range(padded):
        cell[index] = gates[2 * padded + index] * cell[index] + gates[index] * gates[3 * padded + index]
    open_gate(plan, &activations[0], data + padded, x + size,
              peepholes + size if peepholes != NULL else peepholes, cell)
    activate(&activations[2], hidden, cell, padded)
    for index in range(padded):
        hidden[index] *= gates[padded + index]


cdef void reset_gru(const Plan* plan, const Activation* activations, real* data, const real* x,
                    const real* hidden) noexcept nogil:
    """Opens the update and reset gates, and leaves what the reset gate lets through in the candidate's place."""
    cdef Py_ssize_t index, padded = plan.padded
    cdef real[::1] gates = borrow(data, GRU * padded)  # update, reset, candidate
    open_gate(plan, &activations[0], data, x, <real*>NULL, hidden)
    open_gate(plan, &activations[0], data + padded, x + plan.size, <real*>NULL, hidden)
    if plan.variant:
        for index in range(padded):
            gates[2 * padded + index] *= gates[padded + index]
    else:  # the candidate's product is still to come, and reads this
        for index in range(padded):
            gates[padded + index] *= hidden[index]


cdef void step_gru(const Plan* plan, const Activation* activations, real* data, const real* x,
                   real* hidden) noexcept nogil:
    cdef Py_ssize_t index, padded = plan.padded
    cdef real[::1] gates = borrow(data, GRU * padded)
    open_gate(plan, &activations[1], data + 2 * padded, x + 2 * plan.size, <real*>NULL, hidden)
    for index in range(padded):
        hidden[index] = (1 - gates[index]) * gates[2 * padded + index] + gates[index] * hidden[index]


cdef void multiply_gates(const Plan* plan, const Call* call, Py_ssize_t direction, real* gates, const real* rows,
                         Py_ssize_t row_stride, Py_ssize_t row_count, Py_ssize_t first_gate,
                         Py_ssize_t gate_count) noexcept nogil:
    """Sets some of each row's gates to rows x weights + bias."""
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef Py_ssize_t first = (direction * plan.gates + first_gate) * plan.padded, row, panel, step, lane
    cdef const real* panels = <const real*>inputs.weights.data + first * plan.size
    cdef const real* bias = <const real*>inputs.bias.data + first
    cdef const float* pointers[BLOCK_ROWS]
    cdef double sums[PANEL]
    cdef Product product
    gates += first_gate * plan.padded
    if real is float:
        for row in range(row_count):
            pointers[row] = rows + row * row_stride
        start_product(&product)
        product.rows, product.row_count, product.depth = pointers, row_count, plan.size
        product.panels, product.panel_stride, product.bias = panels, plan.size * PANEL, bias
        product.output, product.output_stride = gates, plan.gates * plan.padded
        product.columns = gate_count * plan.padded
        multiply(&product)
    else:
        for panel in range(gate_count * plan.padded // PANEL):
            for row in range(row_count):
                memcpy(sums, bias + panel * PANEL, sizeof(sums))
                for step in range(plan.size):
                    for lane in range(PANEL):
                        sums[lane] += rows[row * row_stride + step] * panels[(panel * plan.size + step) * PANEL + lane]
                memcpy(gates + row * plan.gates * plan.padded + panel * PANEL, sums, sizeof(sums))


cdef inline char* row_of(const Operand* operand, Py_ssize_t first, Py_ssize_t second, Py_ssize_t third) noexcept nogil:
    return operand.data + operand.itemsize * (first * operand.strides[0] + second * operand.strides[1]
                                              + third * operand.strides[2])


cdef void run_rows(const Plan* plan, const Call* call, Py_ssize_t direction, Py_ssize_t first_row, Py_ssize_t row_count,
                   const Py_ssize_t* lengths, real* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Outputs* outputs = <Outputs*>call.outputs
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef const Activation* activations = plan.activations[direction]
    cdef Py_ssize_t padded = plan.padded, stride = plan.gates * padded, size_bytes = plan.size * sizeof(real)
    cdef Py_ssize_t row, step, longest = 0
    cdef real* hidden = scratch
    cdef real* cell = hidden + row_count * padded
    cdef real* gates = cell + row_count * padded
    cdef const real* peepholes = NULL
    cdef const real* x[BLOCK_ROWS]
    cdef Py_ssize_t times[BLOCK_ROWS]
    cdef bint backwards = direction == 1 or parameters.reverse
    cdef bint resets_first = plan.gates == GRU and not plan.variant
    if inputs.peepholes.rank and plan.gates == LSTM:
        peepholes = <const real*>inputs.peepholes.data + direction * 3 * plan.size
    memset(scratch, 0, 2 * row_count * padded * sizeof(real))
    for row in range(row_count):
        longest = max(longest, lengths[row])
        if inputs.lengths.rank and lengths[row] == 0:
            continue
        if inputs.hidden.rank:
            memcpy(hidden + row * padded, row_of(&inputs.hidden, direction, first_row + row, 0), size_bytes)
        if inputs.cell.rank:
            memcpy(cell + row * padded, row_of(&inputs.cell, direction, first_row + row, 0), size_bytes)
    for step in range(longest):
        multiply_gates(plan, call, direction, gates, hidden, padded, row_count, 0, plan.gates - resets_first)
        for row in range(row_count):
            times[row] = lengths[row] - 1 - step if backwards else step
            x[row] = <const real*>row_of(&inputs.x, times[row], first_row + row, direction)
            if plan.gates == GRU and step < lengths[row]:
                reset_gru(plan, activations, gates + row * stride, x[row], hidden + row * padded)
        if resets_first:
            multiply_gates(plan, call, direction, gates, gates + padded, stride, row_count, 2, 1)
        for row in range(row_count):
            if step >= lengths[row]:
                continue
            if plan.gates == LSTM:
                step_lstm(plan, activations, gates + row * stride, x[row], peepholes, hidden + row * padded,
                          cell + row * padded)
            elif plan.gates == GRU:
                step_gru(plan, activations, gates + row * stride, x[row], hidden + row * padded)
            else:
                open_gate(plan, activations, gates + row * stride, x[row], peepholes, cell)
                memcpy(hidden + row * padded, gates + row * stride, size_bytes)
            memcpy(row_of(&outputs.y, times[row], first_row + row, direction), hidden + row * padded, size_bytes)
    for row in range(row_count):
        for step in range(lengths[row], plan.steps):
            memset(row_of(&outputs.y, step, first_row + row, direction), 0, size_bytes)
        memcpy(row_of(&outputs.hidden, direction, first_row + row, 0), hidden + row * padded, size_bytes)
        memcpy(row_of(&outputs.cell, direction, first_row + row, 0), cell + row * padded, size_bytes)


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Outputs* outputs = <Outputs*>call.outputs
    cdef const Plan* plan = <Plan*>call.plan
    cdef const Operand* given = &inputs.lengths
    cdef Py_ssize_t task, first_row, row_count, row
    cdef Py_ssize_t lengths[BLOCK_ROWS]
    for task in range(begin, end):
        first_row = task % plan.row_blocks * plan.block_rows
        row_count = min(plan.block_rows, plan.batch - first_row)
        for row in range(row_count):
            lengths[row] = int64s(given)[first_row + row] if given.rank else plan.steps
            if not 0 <= lengths[row] <= plan.steps:
                return fail(call, "sequence_lens holds {0}, but the sequence has {1} steps", lengths[row], plan.steps)
        if outputs.y.type == FLOAT32:
            run_rows(plan, call, task // plan.row_blocks, first_row, row_count, lengths, <float*>scratch)
        else:
            run_rows(plan, call, task // plan.row_blocks, first_row, row_count, lengths, <double*>scratch)
    return NULL


cdef bint operands_agree(const Plan* plan, const Call* call, Py_ssize_t directions) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Outputs* outputs = <Outputs*>call.outputs
    cdef const Operand* last = &outputs.hidden
    cdef const Py_ssize_t* x = inputs.x.shape
    cdef const Py_ssize_t* weights = inputs.weights.shape
    return (x[0] == plan.steps and x[1] == plan.batch and x[2] == directions and x[3] == plan.gates * plan.size
            and weights[0] == directions and weights[1] * PANEL == plan.gates * plan.padded and weights[2] == plan.size
            and weights[3] == PANEL and inputs.bias.size == directions * plan.gates * plan.padded
            and last.shape[0] == directions and last.shape[1] == plan.batch and last.shape[2] == plan.size
            and same_shape(last, &outputs.cell)
            and (inputs.hidden.rank == 0 or same_shape(last, &inputs.hidden))
            and (inputs.cell.rank == 0 or same_shape(last, &inputs.cell))
            and (inputs.peepholes.rank == 0 or inputs.peepholes.size == directions * 3 * plan.size)
            and (inputs.lengths.rank == 0 or inputs.lengths.size == plan.batch))


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const Outputs* outputs = <Outputs*>call.outputs
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef Plan* plan = <Plan*>call.plan
    cdef Py_ssize_t directions = outputs.y.shape[2], blocks
    cdef int index
    plan.steps, plan.batch, plan.size = outputs.y.shape[0], outputs.y.shape[1], outputs.y.shape[3]
    plan.padded = ceiling_divide(plan.size, PANEL) * PANEL
    plan.gates, plan.variant = parameters.gates, parameters.variant != 0
    plan.clip = parameters.clip
    if (plan.gates not in (RNN, GRU, LSTM) or directions not in (1, 2) or not operands_agree(plan, call, directions)
            or parameters.activation_count != 3 * directions):
        return mismatch()
    for index in range(3 * directions):
        plan.activations[index // 3][index % 3] = parameters.activations[index]
    if outputs.hidden.size == 0:
        call.tasks = 0
        return NULL
    # A second task pays once each has enough rows to keep the tile busy.
    blocks = max(ceiling_divide(plan.batch, BLOCK_ROWS), 2 if directions == 1 and plan.batch >= 8 else 1)
    plan.block_rows = ceiling_divide(plan.batch, blocks)
    plan.row_blocks = ceiling_divide(plan.batch, plan.block_rows)
    call.tasks = directions * plan.row_blocks
    call.scratch_bytes = plan.block_rows * (plan.gates + 2) * plan.padded * outputs.y.itemsize
    call.flops = 2.0 * outputs.y.size * plan.gates * plan.size
    call.nanoseconds = 50 + 100.0 * plan.steps * call.tasks + 2.0 * outputs.y.size + call.flops / 50
    return NULL


cdef Inputs INPUTS
cdef Outputs OUTPUTS
cdef Parameters PARAMETERS
declare("recurrent.sequence", prepare, run, sizeof(Plan), Contract(
    inputs=[rule(INPUTS.x, "float32|float64:rows:4"), rule(INPUTS.weights, "same:dense:4"),
            rule(INPUTS.bias, "same:dense"), rule(INPUTS.hidden, "same:rows"), rule(INPUTS.cell, "same:rows"),
            rule(INPUTS.peepholes, "same:dense"), rule(INPUTS.lengths, "int64:dense")],
    outputs=[rule(OUTPUTS.y, "same:rows:4"), rule(OUTPUTS.hidden, "same:rows:3"), rule(OUTPUTS.cell, "same:rows:3")],
    parameters=PARAMETERS))
