"""Linear attention: a matrix of state per head, which each token decays, corrects and reads.

Inputs: queries [batch, tokens, heads, depth], keys [batch, tokens, key heads, depth], values [batch, tokens, state
heads, width], the first state [batch, state heads, depth, width], decay factors [batch, tokens, state heads, depth] and
rates [batch, tokens, state heads]. The last three are absent if their rank is 0. The one parameter is the scale.

Outputs: the result [batch, tokens, output heads, width], the last state, and the state after each token [batch, tokens,
state heads, depth, width], which is not written if it is empty. Columns of the state never meet, so a task takes a
strip of them through all the tokens.
"""
from libc.string cimport memset

from bbrt._kernels cimport register
from bbrt.kernels.base.kernel cimport (
    Call, Failure, Operand, ceiling_divide, floats, mismatch, real_parameter, same_shape,
)
from bbrt.kernels.tensors.movement cimport copy_matrix
from bbrt.kernels.base.simd cimport LANES, load, splat, store
from bbrt.kernels.products.few_rows cimport Matrix, multiply_in_place


cdef enum:
    QUERIES, KEYS, VALUES, STATE, DECAY, RATES

cdef enum:
    STRIP = 64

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


cdef void update(const Operand* inputs, const Strip* strip, Py_ssize_t token, float* change) noexcept nogil:
    cdef Py_ssize_t key_head = strip.head * inputs[KEYS].shape[2] // inputs[VALUES].shape[2]
    cdef const float* key = row_of(&inputs[KEYS], strip.batch, token, key_head)
    cdef const float* value = row_of(&inputs[VALUES], strip.batch, token, strip.head) + strip.column
    cdef Py_ssize_t step, vector, column, vectors = ceiling_divide(strip.columns, LANES)
    cdef float* row
    cdef float factor
    for step in range(strip.depth if inputs[DECAY].rank else 0):
        factor = row_of(&inputs[DECAY], strip.batch, token, strip.head)[step * inputs[DECAY].strides[3]]
        row = strip.state + step * STRIP
        for vector in range(vectors):
            store(row + vector * LANES, load(row + vector * LANES) * splat(factor))
    if inputs[RATES].rank:
        read_state(change, strip, key)
        factor = row_of(&inputs[RATES], strip.batch, token, strip.head)[0]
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
    cdef const Operand* inputs = call.operands
    cdef const Operand* outputs = call.outputs
    cdef float[::1] result = floats(outputs)
    cdef Py_ssize_t heads = inputs[VALUES].shape[2], width = inputs[VALUES].shape[3]
    cdef Py_ssize_t strips = ceiling_divide(width, STRIP), readers = outputs.shape[2] // heads
    cdef Py_ssize_t task, token, head, column, first
    cdef float scale = <float>real_parameter(call, 0)
    cdef float* vector = <float*>scratch
    cdef Strip strip
    strip.state, strip.depth = vector + STRIP, inputs[KEYS].shape[3]
    for task in range(begin, end):
        strip.batch, strip.head, strip.column = task // strips // heads, task // strips % heads, task % strips * STRIP
        strip.columns = min(<Py_ssize_t>STRIP, width - strip.column)
        memset(scratch, 0, call.scratch_bytes)
        if inputs[STATE].rank:
            copy_matrix(<char*>strip.state, STRIP, 1,
                        <char*>(row_of(&inputs[STATE], strip.batch, strip.head, 0) + strip.column),
                        inputs[STATE].strides[2], 1, strip.depth, strip.columns, sizeof(float))
        for token in range(outputs.shape[1]):
            update(inputs, &strip, token, vector)
            if outputs[2].size:
                save_state(row_of(&outputs[2], strip.batch, token, strip.head), outputs[2].strides[3], &strip)
            for head in range(strip.head * readers, (strip.head + 1) * readers):
                read_state(vector, &strip, row_of(&inputs[QUERIES], strip.batch, token,
                                                  head * inputs[QUERIES].shape[2] // outputs.shape[2]))
                first = row_of(outputs, strip.batch, token, head) + strip.column - <float*>outputs.data
                for column in range(strip.columns):
                    result[first + column] = vector[column] * scale
        save_state(row_of(&outputs[1], strip.batch, strip.head, 0), outputs[1].strides[2], &strip)
    return NULL


cdef bint starts_with(const Operand* operand, int rank, const Py_ssize_t* sizes, int count) noexcept nogil:
    cdef int axis
    for axis in range(count if operand.rank == rank else 0):
        if operand.shape[axis] != sizes[axis]:
            return False
    return operand.rank == rank


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const Operand* inputs = call.operands
    cdef const Operand* outputs = call.outputs
    cdef const Py_ssize_t* values = inputs[VALUES].shape
    cdef Py_ssize_t heads = values[2], depth = inputs[KEYS].shape[3], width = values[3]
    cdef Py_ssize_t sizes[5]
    cdef Py_ssize_t state[4]
    sizes[:] = [values[0], values[1], heads, depth, width]
    state[:] = [values[0], heads, depth, width]
    if not (starts_with(&inputs[QUERIES], 4, sizes, 2) and starts_with(&inputs[KEYS], 4, sizes, 2)
            and starts_with(outputs, 4, sizes, 2) and starts_with(&outputs[1], 4, state, 4)
            and min(heads, inputs[KEYS].shape[2], inputs[QUERIES].shape[2], depth) > 0
            and inputs[QUERIES].shape[3] == depth and outputs.shape[2] % heads == 0 and outputs.shape[3] == width
            and (inputs[STATE].rank == 0 or same_shape(&inputs[STATE], &outputs[1]))
            and (inputs[DECAY].rank == 0 or starts_with(&inputs[DECAY], 4, sizes, 4))
            and (inputs[RATES].rank == 0 or starts_with(&inputs[RATES], 3, sizes, 3))
            and (outputs[2].size == 0 or starts_with(&outputs[2], 5, sizes, 5))):
        return mismatch()
    call.tasks = values[0] * heads * ceiling_divide(width, STRIP)
    call.scratch_bytes = (depth + 1) * STRIP * sizeof(float)
    call.flops = (5.0 * inputs[VALUES].size + 2.0 * outputs.size) * depth
    call.nanoseconds = 20 + call.flops / 30 + call.traffic / 50
    return NULL


register("linear_attention.sequence", prepare, run, 0,
         "float32:rows:4 float32:rows:4 float32:rows:4 float32:rows float32:strided float32:strided "
         "-> float32:rows:4 float32:rows:4 float32:rows", 1, True)
