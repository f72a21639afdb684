"""Each element-wise function, applied to one block of contiguous elements."""
from libc cimport math
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from bbrt._kernels cimport itemsize_of
from bbrt.chain_functions cimport Function
cimport bbrt.kernels.base.maths as maths
cimport bbrt.kernels.base.transcendental as transcendental
from bbrt.kernels.base.kernel cimport BOOL, FLOAT32, FLOAT64, INT32, INT64, STRING, UINT64, Failure, borrow, raw
from bbrt.kernels.base.simd cimport LANES, clamp, larger, maximum, maximum_lane, minimum, smaller, square_root, vf

ctypedef fused integer:
    int32_t
    int64_t
    uint64_t

ctypedef fused number:
    float
    double
    int32_t
    int64_t
    uint64_t


cdef Failure on_vectors(int function, void* result, void* first, void* second, void* third,
                        Py_ssize_t count) noexcept nogil:
    cdef vf* y = <vf*>result
    cdef vf* a = <vf*>first
    cdef vf* b = <vf*>second
    cdef vf* c = <vf*>third
    cdef Py_ssize_t i, vectors = (count + LANES - 1) // LANES
    if function == Function.ADD:
        for i in range(vectors):
            y[i] = a[i] + b[i]
    elif function == Function.SUBTRACT:
        for i in range(vectors):
            y[i] = a[i] - b[i]
    elif function == Function.MULTIPLY:
        for i in range(vectors):
            y[i] = a[i] * b[i]
    elif function == Function.DIVIDE:
        for i in range(vectors):
            y[i] = a[i] / b[i]
    elif function == Function.MULTIPLY_ADD:
        for i in range(vectors):
            y[i] = a[i] * b[i] + c[i]
    elif function == Function.MAXIMUM:
        for i in range(vectors):
            y[i] = maximum(a[i], b[i])
    elif function == Function.MINIMUM:
        for i in range(vectors):
            y[i] = minimum(a[i], b[i])
    elif function == Function.CLIP:
        for i in range(vectors):
            y[i] = clamp(a[i], b[i], c[i])
    elif function == Function.NEGATIVE:
        for i in range(vectors):
            y[i] = -a[i]
    elif function == Function.ABSOLUTE:
        for i in range(vectors):
            y[i] = maths.absolute(a[i])
    elif function == Function.SQRT:
        for i in range(vectors):
            y[i] = square_root(a[i])
    elif function == Function.FLOOR:
        for i in range(vectors):
            y[i] = maths.round_down(a[i])
    elif function == Function.CEIL:
        for i in range(vectors):
            y[i] = -maths.round_down(-a[i])
    elif function == Function.ROUND:
        for i in range(vectors):
            y[i] = maths.round_to_even(a[i])
    elif function == Function.EXP:
        for i in range(vectors):
            y[i] = maths.exp(a[i])
    elif function == Function.LOG:
        for i in range(vectors):
            y[i] = maths.log(a[i])
    elif function == Function.TANH:
        for i in range(vectors):
            y[i] = maths.tanh(a[i])
    elif function == Function.ERF:
        for i in range(vectors):
            y[i] = maths.erf(a[i])
    elif function == Function.SIGMOID:
        for i in range(vectors):
            y[i] = maths.sigmoid(a[i])
    elif function == Function.SWISH:
        for i in range(vectors):
            y[i] = a[i] * maths.sigmoid(a[i])
    elif function == Function.HARD_SWISH:
        for i in range(vectors):
            y[i] = maths.hard_swish(a[i])
    elif function == Function.GELU:
        for i in range(vectors):
            y[i] = maths.gelu(a[i])
    elif function == Function.GELU_BY_TANH:
        for i in range(vectors):
            y[i] = maths.gelu_by_tanh(a[i])
    elif function == Function.LEAKY_RELU:
        for i in range(vectors):
            y[i] = maths.leaky_relu(a[i], b[i])
    elif function == Function.SATURATE:
        for i in range(vectors):
            y[i] = smaller(larger(a[i], b[i]), c[i])
    return NULL


cdef inline vf of_angle(int function, vf x) noexcept nogil:
    cdef vf y = transcendental.sine(x, function == Function.COS)
    cdef int lane
    if function == Function.TAN:
        y = y / transcendental.sine(x, 1)
    if not maximum_lane(maths.absolute(x)) <= transcendental.LARGEST_ANGLE:
        for lane in range(LANES):
            if math.fabsf((<float*>&x)[lane]) > transcendental.LARGEST_ANGLE:
                (<float*>&y)[lane] = <float>of_double(function, (<float*>&x)[lane], 0)
    return y


cdef Failure on_rare_vectors(int function, void* result, void* first, void* second, void* third,
                             Py_ssize_t count) noexcept nogil:
    cdef vf* y = <vf*>result
    cdef vf* a = <vf*>first
    cdef Py_ssize_t i
    for i in range((count + LANES - 1) // LANES):
        if function == Function.EXPM1:
            y[i] = transcendental.expm1(a[i])
        elif function == Function.LOG1P:
            y[i] = transcendental.log1p(a[i])
        elif function in (Function.SIN, Function.COS, Function.TAN):
            y[i] = of_angle(function, a[i])
        elif function == Function.ASIN:
            y[i] = transcendental.asin(a[i])
        elif function == Function.ACOS:
            y[i] = transcendental.acos(a[i])
        elif function == Function.ATAN:
            y[i] = transcendental.atan(a[i])
        elif function == Function.SINH:
            y[i] = transcendental.sinh(a[i])
        elif function == Function.COSH:
            y[i] = transcendental.cosh(a[i])
        elif function == Function.ASINH:
            y[i] = transcendental.asinh(a[i])
        elif function == Function.ACOSH:
            y[i] = transcendental.acosh(a[i])
        else:
            y[i] = transcendental.atanh(a[i])
    return NULL


cdef inline double of_double(int function, double a, double b) noexcept nogil:
    if function == Function.SQRT:
        return math.sqrt(a)
    elif function == Function.FLOOR:
        return math.floor(a)
    elif function == Function.CEIL:
        return math.ceil(a)
    elif function == Function.ROUND:
        return math.nearbyint(a)
    elif function == Function.EXP:
        return math.exp(a)
    elif function == Function.LOG:
        return math.log(a)
    elif function == Function.TANH:
        return math.tanh(a)
    elif function == Function.ERF:
        return math.erf(a)
    elif function == Function.SIGMOID:
        return 1 / (1 + math.exp(-a))
    elif function == Function.SWISH:
        return a / (1 + math.exp(-a))
    elif function == Function.HARD_SWISH:
        return a * min(max(a / 6 + 0.5, 0.0), 1.0)
    elif function == Function.GELU:
        return 0.5 * a * math.erfc(-a * math.M_SQRT1_2)
    elif function == Function.GELU_BY_TANH:
        return 0.5 * a * (1 + math.tanh(math.sqrt(math.M_2_PI) * (a + 0.044715 * a * a * a)))
    elif function == Function.LEAKY_RELU:
        return a * b if a < 0 else a
    elif function == Function.EXPM1:
        return math.expm1(a)
    elif function == Function.LOG1P:
        return math.log1p(a)
    elif function == Function.SIN:
        return math.sin(a)
    elif function == Function.COS:
        return math.cos(a)
    elif function == Function.TAN:
        return math.tan(a)
    elif function == Function.ASIN:
        return math.asin(a)
    elif function == Function.ACOS:
        return math.acos(a)
    elif function == Function.ATAN:
        return math.atan(a)
    elif function == Function.SINH:
        return math.sinh(a)
    elif function == Function.COSH:
        return math.cosh(a)
    elif function == Function.ASINH:
        return math.asinh(a)
    elif function == Function.ACOSH:
        return math.acosh(a)
    return math.atanh(a)


cdef Failure on_doubles(int function, void* result, void* first, void* second, void* third,
                        Py_ssize_t count) noexcept nogil:
    cdef double[::1] y = borrow(<double*>result, count)
    cdef double[::1] a = borrow(<double*>first, count)
    cdef double[::1] b = borrow(<double*>second, count)
    cdef Py_ssize_t i
    for i in range(count):
        y[i] = of_double(function, a[i], b[i])
    return NULL


cdef inline number power(number base, number exponent) noexcept nogil:
    cdef number result = 1
    if number is float:
        return math.powf(base, exponent)
    elif number is double:
        return math.pow(base, exponent)
    else:
        if number is not uint64_t:
            if exponent < 0 and base != 1 and base != -1:
                return 0
        while exponent != 0:
            if exponent & 1:
                result *= base
            base *= base
            exponent //= 2
        return result


cdef inline number divide(int function, number a, number b) noexcept nogil:
    """The quotient, or a remainder. Integers truncate, and an integer `b` is not zero."""
    cdef number remainder
    if number is float or number is double:
        remainder = <number>math.fmod(a, b)
        if function == Function.FLOORED_REMAINDER and remainder == 0:
            return <number>math.copysign(0, b)
    else:
        if number is not uint64_t:
            if b == -1:  # the processor traps on the smallest integer divided by -1
                return -a if function == Function.DIVIDE else 0
        if function == Function.DIVIDE:
            return a // b
        remainder = a % b
    if function == Function.FLOORED_REMAINDER and remainder != 0 and (remainder > 0) != (b > 0):
        return remainder + b
    return remainder


cdef Failure on_numbers(int function, void* result, void* first, void* second, void* third, Py_ssize_t count,
                        number zero) noexcept nogil:
    """Plain loops, which the C compiler vectorises."""
    cdef number[::1] y = borrow(<number*>result, count)
    cdef uint8_t[::1] truth = borrow(<uint8_t*>result, count)
    cdef number[::1] a = borrow(<number*>first, count)
    cdef number[::1] b = borrow(<number*>second, count)
    cdef number[::1] c = borrow(<number*>third, count)
    cdef number raised
    cdef Py_ssize_t i
    if function == Function.EQUAL:
        for i in range(count):
            truth[i] = a[i] == b[i]
    elif function == Function.NOT_EQUAL:
        for i in range(count):
            truth[i] = a[i] != b[i]
    elif function == Function.LESS:
        for i in range(count):
            truth[i] = a[i] < b[i]
    elif function == Function.LESS_EQUAL:
        for i in range(count):
            truth[i] = a[i] <= b[i]
    elif function == Function.POWER:
        for i in range(count):
            y[i] = power(a[i], b[i])
    elif function == Function.DIVIDE and number is double:
        for i in range(count):
            y[i] = <number>(<double>a[i] / <double>b[i])
    elif function in (Function.DIVIDE, Function.TRUNCATED_REMAINDER, Function.FLOORED_REMAINDER):
        for i in range(count):
            if number is not float and number is not double and b[i] == zero:
                return "an integer was divided by zero"
            y[i] = divide(function, a[i], b[i])
    elif number is float:
        pass  # on_vectors does the rest
    elif function == Function.ADD:
        for i in range(count):
            y[i] = a[i] + b[i]
    elif function == Function.SUBTRACT:
        for i in range(count):
            y[i] = a[i] - b[i]
    elif function == Function.MULTIPLY:
        for i in range(count):
            y[i] = a[i] * b[i]
    elif function == Function.MULTIPLY_ADD:
        for i in range(count):
            y[i] = a[i] * b[i] + c[i]
    elif function == Function.MAXIMUM:
        for i in range(count):
            y[i] = a[i] if (a[i] > b[i]) | (a[i] != a[i]) else b[i]
    elif function == Function.MINIMUM:
        for i in range(count):
            y[i] = a[i] if (a[i] < b[i]) | (a[i] != a[i]) else b[i]
    elif function == Function.CLIP:
        for i in range(count):
            raised = b[i] if b[i] > a[i] else a[i]
            y[i] = c[i] if c[i] < raised else raised
    elif function == Function.NEGATIVE:
        for i in range(count):
            y[i] = -a[i]
    elif function == Function.ABSOLUTE:
        for i in range(count):
            y[i] = a[i] if a[i] > zero else zero - a[i]
    return NULL


cdef Failure on_floats(int function, void* y, void* a, void* b, void* c, Py_ssize_t count) noexcept nogil:
    return on_numbers[float](function, y, a, b, c, count, 0)


cdef Failure on_float64s(int function, void* y, void* a, void* b, void* c, Py_ssize_t count) noexcept nogil:
    return on_numbers[double](function, y, a, b, c, count, 0)


cdef void on_bits(int function, void* result, void* first, void* second, Py_ssize_t count,
                  integer zero) noexcept nogil:
    cdef integer[::1] y = borrow(<integer*>result, count)
    cdef integer[::1] a = borrow(<integer*>first, count)
    cdef integer[::1] b = borrow(<integer*>second, count)
    cdef uint64_t width = 8 * sizeof(integer)
    cdef Py_ssize_t i
    if function == Function.SHIFT_LEFT:
        for i in range(count):
            y[i] = a[i] << b[i] if <uint64_t>b[i] < width else zero
    elif function == Function.SHIFT_RIGHT:
        for i in range(count):
            y[i] = a[i] >> b[i] if <uint64_t>b[i] < width else a[i] >> (width - 1) >> 1
    else:
        on_bytes(function, result, first, second, NULL, count * sizeof(integer))


cdef inline Failure on_integers(int function, void* y, void* a, void* b, void* c, Py_ssize_t count,
                                integer zero) noexcept nogil:
    if Function.BITWISE_AND <= function <= Function.SHIFT_RIGHT:
        on_bits(function, y, a, b, count, zero)
        return NULL
    return on_numbers(function, y, a, b, c, count, zero)


cdef Failure on_int32s(int function, void* y, void* a, void* b, void* c, Py_ssize_t count) noexcept nogil:
    return on_integers[int32_t](function, y, a, b, c, count, 0)


cdef Failure on_int64s(int function, void* y, void* a, void* b, void* c, Py_ssize_t count) noexcept nogil:
    return on_integers[int64_t](function, y, a, b, c, count, 0)


cdef Failure on_uint64s(int function, void* y, void* a, void* b, void* c, Py_ssize_t count) noexcept nogil:
    return on_integers[uint64_t](function, y, a, b, c, count, 0)


cdef Failure on_bytes(int function, void* result, void* first, void* second, void* third,
                      Py_ssize_t count) noexcept nogil:
    cdef uint8_t[::1] y = borrow(<uint8_t*>result, count)
    cdef uint8_t[::1] a = borrow(<uint8_t*>first, count)
    cdef uint8_t[::1] b = borrow(<uint8_t*>second, count)
    cdef Py_ssize_t i
    if function == Function.BITWISE_AND:
        for i in range(count):
            y[i] = a[i] & b[i]
    elif function == Function.BITWISE_OR:
        for i in range(count):
            y[i] = a[i] | b[i]
    else:
        for i in range(count):
            y[i] = a[i] ^ b[i]
    return NULL


cdef inline Failure select(raw* result, void* first, void* second, void* third, Py_ssize_t count) noexcept nogil:
    cdef raw[::1] y = borrow(result, count)
    cdef uint8_t[::1] condition = borrow(<uint8_t*>first, count)
    cdef raw[::1] b = borrow(<raw*>second, count)
    cdef raw[::1] c = borrow(<raw*>third, count)
    cdef raw mask
    cdef Py_ssize_t i
    for i in range(count):
        mask = -<raw>(condition[i] != 0)
        y[i] = b[i] & mask | c[i] & ~mask
    return NULL


cdef Failure select_8_bits(int function, void* y, void* a, void* b, void* c, Py_ssize_t count) noexcept nogil:
    return select(<uint8_t*>y, a, b, c, count)


cdef Failure select_16_bits(int function, void* y, void* a, void* b, void* c, Py_ssize_t count) noexcept nogil:
    return select(<uint16_t*>y, a, b, c, count)


cdef Failure select_32_bits(int function, void* y, void* a, void* b, void* c, Py_ssize_t count) noexcept nogil:
    return select(<uint32_t*>y, a, b, c, count)


cdef Failure select_64_bits(int function, void* y, void* a, void* b, void* c, Py_ssize_t count) noexcept nogil:
    return select(<uint64_t*>y, a, b, c, count)


cdef BlockFunction find_block_function(int function, int type) noexcept nogil:
    """What computes `function` on operands of `type`, or NULL. Casts are in conversions.pyx."""
    cdef int itemsize = itemsize_of(type)
    cdef bint bitwise = Function.BITWISE_AND <= function <= Function.SHIFT_RIGHT
    if not Function.CAST < function < Function.FUNCTION_COUNT:
        return NULL
    if function == Function.WHERE:
        if itemsize <= 2:
            return select_8_bits if itemsize == 1 else select_16_bits
        if itemsize <= 8:
            return select_32_bits if itemsize == 4 else select_64_bits
    elif type == FLOAT32 and not bitwise:
        if function < Function.ADD or Function.POWER <= function < Function.SQRT:
            return on_floats
        return on_vectors if function < Function.EXPM1 else on_rare_vectors
    elif type == FLOAT64 and not bitwise and function != Function.SATURATE:
        return on_float64s if function < Function.SQRT else on_doubles
    elif type == BOOL and Function.BITWISE_AND <= function <= Function.BITWISE_XOR:
        return on_bytes
    elif type == STRING and function <= Function.NOT_EQUAL:  # equal strings have equal handles
        return on_int64s
    elif function < Function.SQRT:
        if type == INT32:
            return on_int32s
        if type == INT64 or type == UINT64:
            return on_int64s if type == INT64 else on_uint64s
    return NULL
