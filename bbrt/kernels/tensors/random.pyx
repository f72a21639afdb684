"""Random numbers as a pure function of a 64-bit key and each element's position, by Threefry-2x32 with 20 rounds.

The bits are the same on every CPU. So the maths here calls no library, and rounds each product before it is added to.
Every loop is free of branches, for the C compiler to vectorise.
"""
from cython cimport floating
from libc.math cimport INFINITY, M_LN2, M_PI, sqrt, sqrtf
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport FLOAT32, Call, Failure, Operand, borrow, ceiling_divide, fail, int64s, mismatch
from bbrt.kernels.base.maths cimport exp_of_negative
from bbrt.kernels.base.simd cimport LANES, load, load_part, maximum, maximum_lane, splat, store_part, vf


cdef extern from "<sys/random.h>" nogil:
    int getentropy(void* target, size_t size)


cdef enum:
    UNIFORM, NORMAL

DISTRIBUTIONS = {"uniform": UNIFORM, "normal": NORMAL}

cdef enum:
    PAIRS = 64  # a task makes this many pairs of numbers. It decides which bits go where, so it must not change.

cdef struct Keys:
    Operand key
    Operand number  # only `derive_key` has it

cdef struct ChooseInputs:
    Operand logits, uniform

cdef struct Parameters:
    int64_t distribution
    double offset, scale  # of its standard form


cdef inline void mix(uint32_t* x, int rotation) noexcept nogil:
    x[0] += x[1]
    x[1] = (x[1] << rotation | x[1] >> 32 - rotation) ^ x[0]


cdef inline void threefry(uint64_t key, uint32_t* x) noexcept nogil:
    """Encrypts the two words of `x` in place."""
    cdef uint32_t keys[3]
    cdef int group
    keys[0], keys[1] = <uint32_t>key, <uint32_t>(key >> 32)
    keys[2] = keys[0] ^ keys[1] ^ 0x1BD11BDA
    x[0] += keys[0]
    x[1] += keys[1]
    for group in range(1, 6):
        mix(x, 13 if group & 1 else 17)
        mix(x, 15 if group & 1 else 29)
        mix(x, 26 if group & 1 else 16)
        mix(x, 6 if group & 1 else 24)
        x[0] += keys[group % 3]
        x[1] += keys[(group + 1) % 3] + group


cdef void draw_words(uint64_t key, uint64_t first, uint32_t* words) noexcept nogil:
    """The low words of PAIRS counters from `first`, a multiple of PAIRS, and then their high words."""
    cdef uint32_t x[2]
    cdef int pair
    for pair in range(PAIRS):
        x[0], x[1] = <uint32_t>first + pair, <uint32_t>(first >> 32)
        threefry(key, x)
        words[pair], words[PAIRS + pair] = x[0], x[1]


cdef inline void draw_uniform(uint64_t key, uint64_t task, floating* values) noexcept nogil:
    """2 * PAIRS numbers in [0, 1), with every bit of the type's precision."""
    cdef uint32_t words[2 * PAIRS]
    cdef int half, item
    if floating is float:
        draw_words(key, task * PAIRS, words)
        for item in range(2 * PAIRS):
            values[item] = <float><int32_t>(words[item] >> 8) * <float>(1.0 / (1 << 24))
    else:
        for half in range(2):
            draw_words(key, (2 * task + half) * PAIRS, words)
            for item in range(PAIRS):
                values[half * PAIRS + item] = (<int32_t>(words[item] >> 6) * (1.0 / (1 << 26))
                                               + <int32_t>(words[PAIRS + item] >> 5) * (1.0 / (1 << 26) / (1 << 27)))


cdef inline floating product(floating a, floating b) noexcept nogil:
    """Where the CPU fuses a product with a sum, adding zero uses that up, and the result is the same either way."""
    return a * b + <floating>0


cdef inline floating logarithm(floating x) noexcept nogil:
    """For positive normal numbers: log(m) = 2 atanh((m - 1) / (m + 1)), with m in [0.707, 1.414)."""
    cdef int32_t exponent, bits = 0
    cdef int term
    cdef float power = <float>x
    cdef floating ratio, square, series = 0
    memcpy(&bits, &power, 4)
    exponent = (bits - 0x3f3504f3) >> 23
    bits = (127 + exponent) << 23
    memcpy(&power, &bits, 4)
    ratio = (x - power) / (x + power)
    square = ratio * ratio
    for term in range(4 if sizeof(floating) == 4 else 10, -1, -1):
        series = product(series, square) + <floating>(2.0 / (2 * term + 1))
    return product(series, ratio) + product(<floating>exponent, <floating>M_LN2)


cdef inline floating taylor(floating square, int odd) noexcept nogil:
    """cos(x), or sin(x) / x if `odd`, from the square of an x within pi / 2 of zero."""
    cdef floating series = 1
    cdef int term
    for term in range(6 if sizeof(floating) == 4 else 11, 0, -1):
        series = <floating>1 - product(series, square * <floating>(1.0 / ((2 * term + odd) * (2 * term + odd - 1))))
    return series


cdef inline void make_normal(floating* values) noexcept nogil:
    """The Box-Muller transform. The angle is found from its half, for which short series suffice."""
    cdef floating radius, half, sine, cosine
    cdef int pair
    for pair in range(PAIRS):
        radius = <floating>-2 * logarithm(<floating>1 - values[pair])
        if floating is float:
            radius = sqrtf(radius)
        else:
            radius = sqrt(radius)
        half = (values[PAIRS + pair] - <floating>0.5) * <floating>M_PI
        sine, cosine = product(half, taylor(half * half, 1)), taylor(half * half, 0)
        values[pair] = radius * (product(cosine, cosine) - product(sine, sine))
        values[PAIRS + pair] = radius * (sine + sine) * cosine


cdef void draw(const Call* call, floating* target_data, Py_ssize_t task) noexcept nogil:
    cdef const Keys* inputs = <Keys*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef floating[::1] target = borrow(target_data, call.outputs.size)
    cdef floating offset = parameters.offset, scale = parameters.scale
    cdef floating values[2 * PAIRS]
    cdef Py_ssize_t item, first = task * 2 * PAIRS
    draw_uniform(int64s(&inputs.key)[0], task, &values[0])
    if parameters.distribution == NORMAL:
        make_normal(&values[0])
    for item in range(min(2 * PAIRS, call.outputs.size - first)):
        target[first + item] = product(values[item], scale) + offset


cdef Failure prepare_draw(Call* call) noexcept nogil:
    cdef const Keys* inputs = <Keys*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    if inputs.key.size != 1 or not UNIFORM <= parameters.distribution <= NORMAL:
        return mismatch()
    call.tasks = ceiling_divide(call.outputs.size, 2 * PAIRS)
    call.nanoseconds = 100 + call.outputs.size * (1.5 if parameters.distribution == NORMAL else 0.5)
    return NULL


cdef Failure run_draw(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef Py_ssize_t task
    for task in range(begin, end):
        if call.outputs.type == FLOAT32:
            draw(call, <float*>call.outputs.data, task)
        else:
            draw(call, <double*>call.outputs.data, task)
    return NULL


cdef Failure prepare_key(Call* call) noexcept nogil:
    cdef int index
    for index in range(call.input_count + 1):
        if call.operands[index].size != 1:
            return mismatch()
    return NULL


cdef Failure run_fresh_key(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    """Asks the system each time. With no state in the process, there is none for a forked child to repeat."""
    if getentropy(call.outputs.data, 8):
        return "the system gave no random bits"
    return NULL


cdef Failure run_derive_key(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    """An independent key for each key and number. Its counter is inverted, to keep clear of those that `draw` uses."""
    cdef const Keys* inputs = <Keys*>call.operands
    cdef uint64_t counter = ~int64s(&inputs.number)[0]
    cdef uint32_t x[2]
    x[0], x[1] = <uint32_t>counter, <uint32_t>(counter >> 32)
    threefry(int64s(&inputs.key)[0], x)
    int64s(call.outputs)[0] = <uint64_t>x[1] << 32 | x[0]
    return NULL


cdef Failure prepare_choose(Call* call) noexcept nogil:
    cdef const ChooseInputs* inputs = <ChooseInputs*>call.operands
    cdef const Py_ssize_t* shape = call.outputs.shape
    if inputs.logits.shape[0] != shape[0] or inputs.uniform.size != call.outputs.size:
        return mismatch()
    call.tasks = shape[0] if shape[1] else 0
    call.scratch_bytes = inputs.logits.shape[1] * sizeof(double)
    call.nanoseconds = 20 + 1.5 * inputs.logits.size + 20.0 * call.outputs.size
    return NULL


cdef double accumulate_weights(const float* logits, Py_ssize_t classes, double* totals) noexcept nogil:
    cdef Py_ssize_t vector, position, count
    cdef vf peak = splat(-INFINITY)
    cdef float weights[LANES]
    cdef double total = 0
    for vector in range(classes // LANES):
        peak = maximum(peak, load(logits + vector * LANES))
    for position in range(classes // LANES * LANES, classes):
        peak = maximum(peak, splat(logits[position]))
    peak = splat(maximum_lane(peak))
    for vector in range(ceiling_divide(classes, LANES)):
        count = min(<Py_ssize_t>LANES, classes - vector * LANES)
        store_part(weights, exp_of_negative(load_part(logits + vector * LANES, count) - peak), LANES)
        for position in range(count):
            total += weights[position]
            totals[vector * LANES + position] = total
    return total


cdef Failure run_choose(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    """Turns uniform numbers into classes, by each row's unnormalised log-probabilities."""
    cdef const ChooseInputs* inputs = <ChooseInputs*>call.operands
    cdef Py_ssize_t classes = inputs.logits.shape[1], samples = call.outputs.shape[1], row, sample, low, size
    cdef double[::1] uniform = borrow(<double*>inputs.uniform.data, inputs.uniform.size)
    cdef double[::1] totals = borrow(<double*>scratch, classes)
    cdef int64_t[::1] target = int64s(call.outputs)
    cdef double total, point
    for row in range(begin, end):
        total = accumulate_weights(<float*>inputs.logits.data + row * classes, classes, <double*>scratch)
        if not total > 0:
            return fail(call, "row {0} has no finite largest log-probability", row, 0)
        for sample in range(row * samples, (row + 1) * samples):
            point, low, size = uniform[sample] * total, 0, classes
            while size > 1:
                low += size // 2 if totals[low + size // 2 - 1] <= point else 0
                size -= size // 2
            target[sample] = low
    return NULL


cdef Keys KEYS
cdef ChooseInputs CHOOSE_INPUTS
cdef Parameters PARAMETERS
declare("random.draw", prepare_draw, run_draw, 0, Contract(
    inputs=[rule(KEYS.key, "int64:dense")], outputs="float32|float64:dense", parameters=PARAMETERS, pure=False))
declare("random.fresh_key", prepare_key, run_fresh_key, 0, Contract(outputs="int64:dense", pure=False))
declare("random.derive_key", prepare_key, run_derive_key, 0, Contract(
    inputs=[rule(KEYS.key, "int64:dense"), rule(KEYS.number, "int64:dense")], outputs="int64:dense"))
declare("random.choose", prepare_choose, run_choose, 0, Contract(
    inputs=[rule(CHOOSE_INPUTS.logits, "float32:dense:2"), rule(CHOOSE_INPUTS.uniform, "float64:dense")],
    outputs="int64:dense:2"))
