"""Lets one kernel source work on vectors of float32 and, one lane wide, on the other computed types.

A `lanes*` only names the type of the memory: step it with `at`, which counts elements, and never index it.
"""
from libc cimport math
from libc.stdint cimport INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN, UINT64_MAX, int32_t, int64_t, uint64_t

cimport bbrt.kernels.base.maths as maths
from bbrt.kernels.base.simd cimport (
    LANES, choose, first_lane, is_equal, is_less, lane_numbers, load, load_part, maximum, minimum, splat, square_root,
    store, store_part, to_floats, vf,
)

ctypedef fused lanes:
    vf
    double
    int32_t
    int64_t
    uint64_t

ctypedef fused real_lanes:
    vf
    double


cdef inline Py_ssize_t lane_count(lanes* memory) noexcept nogil:
    if lanes is vf:
        return LANES
    else:
        return 1


cdef inline lanes* at(lanes* memory, Py_ssize_t index) noexcept nogil:
    if lanes is vf:
        return <vf*>(<float*>memory + index)
    else:
        return memory + index


cdef inline lanes constant(lanes* memory, double value) noexcept nogil:
    """`value` in every lane of the type that `memory` holds."""
    if lanes is vf:
        return splat(<float>value)
    else:
        return <lanes>value


cdef inline lanes extreme(lanes* memory, bint highest) noexcept nogil:
    if lanes is int32_t:
        return INT32_MAX if highest else INT32_MIN
    elif lanes is int64_t:
        return INT64_MAX if highest else INT64_MIN
    elif lanes is uint64_t:
        return UINT64_MAX if highest else 0
    else:
        return constant(memory, math.INFINITY if highest else -math.INFINITY)


cdef inline lanes get(lanes* memory, Py_ssize_t index, Py_ssize_t count) noexcept nogil:
    """Loads `count` elements, at least one, or as many as fit. Pass LANES where all are known to be there."""
    if lanes is vf:
        return load(<float*>memory + index) if count >= LANES else load_part(<float*>memory + index, count)
    else:
        return memory[index]


cdef inline void put(lanes* memory, Py_ssize_t index, lanes value, Py_ssize_t count) noexcept nogil:
    if lanes is not vf:
        memory[index] = value
    elif count >= LANES:
        store(<float*>memory + index, value)
    else:
        store_part(<float*>memory + index, value, count)


cdef inline lanes get_one(lanes* memory, Py_ssize_t index) noexcept nogil:
    """One element, in every lane."""
    if lanes is vf:
        return splat((<float*>memory)[index])
    else:
        return memory[index]


cdef inline void put_one(lanes* memory, Py_ssize_t index, lanes value) noexcept nogil:
    if lanes is vf:
        (<float*>memory)[index] = first_lane(value)
    else:
        memory[index] = value


cdef inline lanes first_lanes(lanes value, Py_ssize_t count, lanes others) noexcept nogil:
    """`value` in the first `count` lanes, at least one, and `others` in the rest."""
    if lanes is vf:
        return choose(is_less(to_floats(lane_numbers()), splat(<float>count)), value, others)
    else:
        return value


cdef inline lanes if_zero(lanes x, lanes then, lanes otherwise) noexcept nogil:
    if lanes is vf:
        return choose(is_equal(x, splat(0)), then, otherwise)
    else:
        return then if x == 0 else otherwise


cdef inline lanes greater_of(lanes a, lanes b) noexcept nogil:
    """NaN if either is."""
    if lanes is vf:
        return maximum(a, b)
    else:
        return a if (a > b) | math.isnan(<double>a) else b


cdef inline lanes lesser_of(lanes a, lanes b) noexcept nogil:
    if lanes is vf:
        return minimum(a, b)
    else:
        return a if (a < b) | math.isnan(<double>a) else b


cdef inline lanes magnitude(lanes x) noexcept nogil:
    if lanes is vf:
        return maths.absolute(x)
    else:
        return x if x > 0 else 0 - x


cdef inline lanes exponential(lanes x) noexcept nogil:
    """For x <= 0."""
    if lanes is vf:
        return maths.exp_of_negative(x)
    else:
        return <lanes>math.exp(x)


cdef inline real_lanes log_of_one_plus(real_lanes x) noexcept nogil:
    cdef real_lanes rounded = x + constant(&x, 1)
    if real_lanes is vf:
        return maths.log(rounded) + (x - (rounded - splat(1))) / rounded
    else:
        return math.log1p(x)


cdef inline real_lanes root(real_lanes x) noexcept nogil:
    if real_lanes is vf:
        return square_root(x)
    else:
        return math.sqrt(x)
