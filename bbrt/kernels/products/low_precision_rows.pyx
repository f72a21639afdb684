"""Turns rows into the words that the byte and bfloat16 tiles read. Each row is padded to a whole word."""
from libc.math cimport nearbyintf
from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memcpy

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport (
    INT8, Call, Failure, Operand, borrow, ceiling_divide, floats, last_size, mismatch, row_stride_of,
)
from bbrt.kernels.base.small_types cimport store_bfloat16, store_bytes
from bbrt.kernels.base.simd cimport (
    LANES, bits_of, larger, load, load_part, maximum_lane, smaller, splat, splat_integer, vf, vi,
)


cdef enum:
    TASK_WORDS = 4096  # a few microseconds of work, which repays finding where a task starts

cdef enum Packing:
    QUANTIZE
    BFLOATS
    BYTES

cdef struct QuantizeInputs:
    Operand x, scale, zero

cdef struct Range:
    Operand scale, zero

cdef struct Rows:  # rows that need no padding and lie end to end count as one
    Py_ssize_t length
    Py_ssize_t words
    Py_ssize_t stride

cdef struct Levels:  # of a quantisation to bytes, less its zero point
    vf scale
    vf lowest
    vf highest
    vi zero


cdef Failure prepare_rows(Call* call, int per_word) noexcept nogil:
    cdef Rows* rows = <Rows*>call.plan
    cdef Py_ssize_t count
    rows.length, rows.words = last_size(call.operands), last_size(call.outputs)
    rows.stride = row_stride_of(call.operands)
    count = call.operands.size // max(rows.length, 1)
    if rows.words != ceiling_divide(rows.length, per_word) or call.outputs.size != count * rows.words:
        return mismatch()
    if rows.stride == rows.words * per_word == rows.length:
        rows.length, rows.words = call.operands.size, call.outputs.size
    call.tasks = ceiling_divide(call.outputs.size, TASK_WORDS)
    call.nanoseconds = 20 + 0.1 * call.operands.size + 2.0 * call.outputs.size / max(rows.words, 1)
    return NULL


cdef inline void store_packed(void* target, vf x, const Levels* levels, Packing packing) noexcept nogil:
    if packing == BFLOATS:
        store_bfloat16(target, x)
    else:  # adding 1.5 * 2**23 leaves the nearest even integer in the low bits
        x = smaller(larger(x / levels.scale, levels.lowest), levels.highest) + splat(12582912.0)
        store_bytes(target, bits_of(x) + levels.zero)


cdef inline void pack_floats(uint32_t* target, const float* source, Py_ssize_t count, const Levels* levels,
                             Packing packing) noexcept nogil:
    cdef int word, per_word = 2 if packing == BFLOATS else 4
    cdef uint32_t tail[LANES]
    while count >= LANES:
        store_packed(target, load(source), levels, packing)
        source += LANES
        target += LANES // per_word
        count -= LANES
    if count:
        store_packed(tail, load_part(source, count), levels, packing)
        for word in range(LANES // per_word):
            if word * per_word < count:
                target[word] = tail[word]


cdef inline void pack_bytes(uint32_t* words, uint8_t* source_data, Py_ssize_t count, bint is_signed) noexcept nogil:
    cdef uint8_t[::1] source = borrow(source_data, count)
    cdef uint8_t[::1] target = borrow(<uint8_t*>words, count)
    cdef Py_ssize_t index
    words[(count - 1) // 4] = 0
    for index in range(count):
        target[index] = source[index] ^ (128 * is_signed)


cdef inline Failure pack(Call* call, Py_ssize_t begin, Py_ssize_t end, const Levels* levels,
                         Packing packing) noexcept nogil:
    cdef Rows rows = (<Rows*>call.plan)[0]
    cdef uint32_t[::1] target = borrow(<uint32_t*>call.outputs.data, call.outputs.size)
    cdef int per_word = 2 if packing == BFLOATS else 4
    cdef Py_ssize_t position = begin * TASK_WORDS, stop = min(end * TASK_WORDS, call.outputs.size)
    cdef Py_ssize_t row = position // rows.words, word = position % rows.words, words, first, count
    while position < stop:
        words = min(rows.words - word, stop - position)
        first, count = row * rows.stride + word * per_word, min(words * per_word, rows.length - word * per_word)
        if packing == BYTES:
            pack_bytes(&target[position], <uint8_t*>call.operands.data + first, count, call.operands.type == INT8)
        else:
            pack_floats(&target[position], &floats(call.operands)[first], count, levels, packing)
        position += words
        row, word = row + 1, 0
    return NULL


cdef Failure prepare_bytes(Call* call) noexcept nogil:
    return prepare_rows(call, 4)


cdef Failure prepare_bfloats(Call* call) noexcept nogil:
    return prepare_rows(call, 2)


cdef inline void read_levels(Levels* levels, const Call* call) noexcept nogil:
    """From a scale and a zero point. Words hold unsigned bytes."""
    cdef const QuantizeInputs* inputs = <QuantizeInputs*>call.operands
    cdef float lowest = -128 if call.outputs.type == INT8 else 0
    cdef float zero = min(max(floats(&inputs.zero)[0], lowest), lowest + 255)
    levels[0] = Levels(splat(floats(&inputs.scale)[0]), splat(lowest - zero), splat(lowest + 255 - zero),
                       splat_integer(<int>zero))


cdef Failure run_quantize(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef Levels levels
    read_levels(&levels, call)
    return pack(call, begin, end, &levels, QUANTIZE)


cdef Failure prepare_elements(Call* call) noexcept nogil:
    cdef const QuantizeInputs* inputs = <QuantizeInputs*>call.operands
    call.tasks = ceiling_divide(call.outputs.size, 4 * TASK_WORDS)
    return NULL if call.outputs.size == inputs.x.size else mismatch()


cdef Failure run_elements(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    """Quantises to a plain tensor of bytes, whose last word may be short."""
    cdef const QuantizeInputs* inputs = <QuantizeInputs*>call.operands
    cdef const float* x = <const float*>inputs.x.data
    cdef Py_ssize_t first = begin * 4 * TASK_WORDS, stop = min(end * 4 * TASK_WORDS, call.outputs.size)
    cdef Py_ssize_t whole = stop - stop % 4
    cdef uint32_t last = 0
    cdef Levels levels
    read_levels(&levels, call)
    pack_floats(<uint32_t*>(call.outputs.data + first), x + first, whole - first, &levels, QUANTIZE)
    pack_floats(&last, x + whole, stop - whole, &levels, QUANTIZE)
    memcpy(call.outputs.data + whole, &last, stop - whole)
    return NULL


cdef Failure run_bytes(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    """Adds 128 to signed bytes, to make them unsigned."""
    return pack(call, begin, end, NULL, BYTES)


cdef Failure run_bfloats(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    return pack(call, begin, end, NULL, BFLOATS)


cdef Failure prepare_range(Call* call) noexcept nogil:
    return NULL


cdef Failure run_range(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    """The scale and zero point that spread 0 and every element over 0 to 255. NaNs are passed over."""
    cdef const Range* outputs = <Range*>call.outputs
    cdef const float* x = <const float*>call.operands.data
    cdef Py_ssize_t count = call.operands.size
    cdef vf low[4]
    cdef vf high[4]
    cdef vf values
    cdef int part
    cdef float below, above, scale
    for part in range(4):
        low[part] = high[part] = splat(0)
    while count > 0:
        for part in range(4):
            if count >= 4 * LANES:
                values = load(x + part * LANES)
            else:
                values = load_part(x + part * LANES, max(0, min(count - part * LANES, <Py_ssize_t>LANES)))
            low[part], high[part] = smaller(values, low[part]), larger(values, high[part])
        x += 4 * LANES
        count -= 4 * LANES
    below = maximum_lane(splat(0) - smaller(smaller(low[0], low[1]), smaller(low[2], low[3])))
    above = maximum_lane(larger(larger(high[0], high[1]), larger(high[2], high[3])))
    scale = (above + below) / <float>255 if above + below > 0 else <float>1
    floats(&outputs.scale)[0] = scale
    floats(&outputs.zero)[0] = nearbyintf(min(below / scale, <float>255))
    return NULL


cdef QuantizeInputs INPUTS
cdef Range RANGE
cdef list LEVELS = [rule(INPUTS.scale, "float32:dense:0"), rule(INPUTS.zero, "float32:dense:0")]
declare("low_precision_rows.quantize", prepare_bytes, run_quantize, sizeof(Rows),
        Contract(inputs=[rule(INPUTS.x, "float32:matrix"), *LEVELS], outputs="uint32:dense"))
declare("low_precision_rows.quantize_elements", prepare_elements, run_elements, 0,
        Contract(inputs=[rule(INPUTS.x, "float32:dense"), *LEVELS], outputs="uint8|int8:dense"))
declare("low_precision_rows.bytes", prepare_bytes, run_bytes, sizeof(Rows),
        Contract(inputs="uint8|int8:matrix", outputs="uint32:dense"))
declare("low_precision_rows.bfloats", prepare_bfloats, run_bfloats, sizeof(Rows),
        Contract(inputs="float32:matrix", outputs="uint32:dense"))
declare("low_precision_rows.range", prepare_range, run_range, 0, Contract(
    inputs="float32:dense", outputs=[rule(RANGE.scale, "float32:dense:0"), rule(RANGE.zero, "float32:dense:0")]))
