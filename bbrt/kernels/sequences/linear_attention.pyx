"""Linear attention: a matrix of state per head, which each token decays, corrects and reads.

Columns of the state never meet, so a task takes a strip of them through all the tokens.
"""
from libc.string cimport memset

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport Call, Failure, Operand, ceiling_divide, floats, mismatch, same_shape
from bbrt.kernels.tensors.movement cimport copy_matrix
from bbrt.kernels.base.simd cimport LANES, load, splat, store
from bbrt.kernels.products.few_rows cimport Matrix, multiply_in_place


cdef enum:
    STRIP = 64  # columns: at the usual depths of up to 128, a strip of the state stays in the first-level cache

cdef struct Inputs:  # the last three are absent if their rank is 0
    Operand queries  # [batch, tokens, heads, depth]
    Operand keys     # [batch, tokens, key heads, depth]
    Operand values   # [batch, tokens, state heads, width]
    Operand state    # [batch, state heads, depth, width]: the first
    Operand decay    # [batch, tokens, state heads, depth]: factors
    Operand rates    # [batch, tokens, state heads]

cdef struct Outputs:
    Operand y       # [batch, tokens, output heads, width]
    Operand state   # the last
    Operand states  # [batch, tokens, state heads, depth, width]: after each token; not written if it is empty

cdef struct Parameters:
    double scale

cdef struct Strip:
    Py_ssize_t batch
    Py_ssize_t head
    Py_ssize_t column
    Py_ssize_t columns
    Py_ssize_t depth
    float* state  # [depth, STRIP]


cdef inline float* row_of(const Operand* operand, Py_ssize_t first, Py_ssize_t second, Py_ssize_t third) noexcept nogil:
    return <float*>operand.data + first * operand.strides[0] + second * operand.strides[1] + third * operand.strides[2]


cdef inline void read_state(float* result, const Strip* strip, const float* row) noexcept nogil:
    cdef Matrix state = Matrix(strip.state, strip.depth, ceiling_divide(strip.columns, LANES) * LANES, STRIP, 1)
    multiply_in_place(result, STRIP, &row, 1, &state, False)


cdef inline void save_state(float* target, Py_ssize_t stride, const Strip* strip) noexcept nogil:
    copy_matrix(<char*>(target + strip.column), stride, 1, <char*>strip.state, STRIP, 1, strip.depth, strip.columns,
                sizeof(float))


cdef void update(const Inputs* inputs, const Strip* strip, Py_ssize_t token, float* change) noexcept nogil:
    cdef Py_ssize_t key_head = strip.head * inputs.keys.shape[2] // inputs.values.shape[2]
    cdef const float* key = row_of(&inputs.keys, strip.batch, token, key_head)
    cdef const float* value = row_of(&inputs.values, strip.batch, token, strip.head) + strip.column
    cdef Py_ssize_t step, vector, column, vectors = ceiling_divide(strip.columns, LANES)
    cdef float* row
    cdef float factor
    for step in range(strip.depth if inputs.decay.rank else 0):
        factor = row_of(&inputs.decay, strip.batch, token, strip.head)[step * inputs.decay.strides[3]]
        row = strip.state + step * STRIP
        for vector in range(vectors):
            store(row + vector * LANES, load(row + vector * LANES) * splat(factor))
    if inputs.rates.rank:
        read_state(change, strip, key)
        factor = row_of(&inputs.rates, strip.batch, token, strip.head)[0]
        for column in range(strip.columns):
            change[column] = factor * (value[column] - change[column])
    else:
        for column in range(strip.columns):
            change[column] = value[column]
    for step in range(strip.depth):
        factor, row = key[step], strip.state + step * STRIP
        for vector in range(vectors):
            store(row + vector * LANES, load(row + vector * LANES) + splat(factor) * load(change + vector * LANES))


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Outputs* outputs = <Outputs*>call.outputs
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef float[::1] result = floats(&outputs.y)
    cdef Py_ssize_t heads = inputs.values.shape[2], width = inputs.values.shape[3]
    cdef Py_ssize_t strips = ceiling_divide(width, STRIP), readers = outputs.y.shape[2] // heads
    cdef Py_ssize_t task, token, head, column, first
    cdef float scale = <float>parameters.scale
    cdef float* vector = <float*>scratch
    cdef Strip strip
    strip.state, strip.depth = vector + STRIP, inputs.keys.shape[3]
    for task in range(begin, end):
        strip.batch, strip.head, strip.column = task // strips // heads, task // strips % heads, task % strips * STRIP
        strip.columns = min(<Py_ssize_t>STRIP, width - strip.column)
        memset(scratch, 0, call.scratch_bytes)
        if inputs.state.rank:
            copy_matrix(<char*>strip.state, STRIP, 1,
                        <char*>(row_of(&inputs.state, strip.batch, strip.head, 0) + strip.column),
                        inputs.state.strides[2], 1, strip.depth, strip.columns, sizeof(float))
        for token in range(outputs.y.shape[1]):
            update(inputs, &strip, token, vector)
            if outputs.states.size:
                save_state(row_of(&outputs.states, strip.batch, token, strip.head), outputs.states.strides[3], &strip)
            for head in range(strip.head * readers, (strip.head + 1) * readers):
                read_state(vector, &strip, row_of(&inputs.queries, strip.batch, token,
                                                  head * inputs.queries.shape[2] // outputs.y.shape[2]))
                first = row_of(&outputs.y, strip.batch, token, head) + strip.column - <float*>outputs.y.data
                for column in range(strip.columns):
                    result[first + column] = vector[column] * scale
        save_state(row_of(&outputs.state, strip.batch, strip.head, 0), outputs.state.strides[2], &strip)
    return NULL


cdef bint starts_with(const Operand* operand, int rank, const Py_ssize_t* sizes, int count) noexcept nogil:
    cdef int axis
    for axis in range(count if operand.rank == rank else 0):
        if operand.shape[axis] != sizes[axis]:
            return False
    return operand.rank == rank


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Outputs* outputs = <Outputs*>call.outputs
    cdef const Py_ssize_t* values = inputs.values.shape
    cdef Py_ssize_t heads = values[2], depth = inputs.keys.shape[3], width = values[3]
    cdef Py_ssize_t sizes[5]
    cdef Py_ssize_t state[4]
    sizes[:] = [values[0], values[1], heads, depth, width]
    state[:] = [values[0], heads, depth, width]
    if not (starts_with(&inputs.queries, 4, sizes, 2) and starts_with(&inputs.keys, 4, sizes, 2)
            and starts_with(&outputs.y, 4, sizes, 2) and starts_with(&outputs.state, 4, state, 4)
            and min(heads, inputs.keys.shape[2], inputs.queries.shape[2], depth) > 0
            and inputs.queries.shape[3] == depth and outputs.y.shape[2] % heads == 0 and outputs.y.shape[3] == width
            and (inputs.state.rank == 0 or same_shape(&inputs.state, &outputs.state))
            and (inputs.decay.rank == 0 or starts_with(&inputs.decay, 4, sizes, 4))
            and (inputs.rates.rank == 0 or starts_with(&inputs.rates, 3, sizes, 3))
            and (outputs.states.size == 0 or starts_with(&outputs.states, 5, sizes, 5))):
        return mismatch()
    call.tasks = values[0] * heads * ceiling_divide(width, STRIP)
    call.scratch_bytes = (depth + 1) * STRIP * sizeof(float)
    call.flops = (5.0 * inputs.values.size + 2.0 * outputs.y.size) * depth
    call.nanoseconds = 20 + call.flops / 30 + call.traffic / 50
    return NULL


cdef Inputs INPUTS
cdef Outputs OUTPUTS
cdef Parameters PARAMETERS
declare("linear_attention.sequence", prepare, run, 0, Contract(
    inputs=[rule(INPUTS.queries, "float32:rows:4"), rule(INPUTS.keys, "float32:rows:4"),
            rule(INPUTS.values, "float32:rows:4"), rule(INPUTS.state, "float32:rows"),
            rule(INPUTS.decay, "float32:strided"), rule(INPUTS.rates, "float32:strided")],
    outputs=[rule(OUTPUTS.y, "float32:rows:4"), rule(OUTPUTS.state, "float32:rows:4"),
             rule(OUTPUTS.states, "float32:rows")],
    parameters=PARAMETERS))
