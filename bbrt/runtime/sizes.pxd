"""The integer program that works out a stretch's sizes."""
from libc.math cimport fabs, floor
from libc.stdint cimport int64_t
from libc.string cimport memcpy


cdef extern from * nogil:
    bint add_overflows "__builtin_add_overflow"(int64_t a, int64_t b, int64_t* result)
    bint multiply_overflows "__builtin_mul_overflow"(int64_t a, int64_t b, int64_t* result)


cdef enum:
    ADD, MULTIPLY, FLOOR_DIVIDE, MIN, MAX, BROADCAST, SELECT, SCALE

cdef struct SizeStep:
    int64_t operation
    int64_t target
    int64_t a
    int64_t b
    int64_t c


cdef inline bint evaluate(const SizeStep* step, int64_t* registers) noexcept nogil:
    """False on overflow. Dividing by zero gives zero, and leaves the complaint to a `require`."""
    cdef int64_t a = registers[step.a], b = registers[step.b]
    cdef int64_t* target = &registers[step.target]
    cdef double scale = 0
    if step.operation == ADD:
        return not add_overflows(a, b, target)
    elif step.operation == MULTIPLY:
        return not multiply_overflows(a, b, target)
    elif step.operation == FLOOR_DIVIDE:
        if b == 0 or b == -1:
            return not multiply_overflows(a, b, target)
        target[0] = a // b - (a % b != 0 and (a < 0) != (b < 0))
    elif step.operation == MIN:
        target[0] = min(a, b)
    elif step.operation == MAX:
        target[0] = max(a, b)
    elif step.operation == BROADCAST:
        target[0] = b if a == 1 else a
    elif step.operation == SELECT:
        target[0] = b if a else registers[step.c]
    else:
        memcpy(&scale, &b, sizeof(double))
        scale = floor(<float>(<float>a * <float>scale))  # in float32, as exporters and other runtimes do
        target[0] = <int64_t>scale if fabs(scale) < 1e18 else 0
        return fabs(scale) < 1e18
    return True
