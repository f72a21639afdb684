"""Vectors of floats. Cython takes `vf` for a float and `vi` for an int, so their operators work on whole vectors.

Every scalar, literals included, must go through `splat`. A function that returns a vector cannot index a memoryview.
"""
from libc.stdint cimport int32_t


cdef extern from "simd.h" nogil:
    ctypedef float vf
    ctypedef int32_t vi
    enum:
        LANES
        ACCUMULATORS  # how many vectors a tile can keep in registers beside its operands
        HAS_ROUNDING
        HAS_SCALING

    vf splat(float x)
    vi splat_integer(int32_t x)
    vi lane_numbers()
    vf load(const float* source)
    void store(float* target, vf x)
    # The first `count` lanes, 0 <= count <= LANES. The others load as zero, and their memory is not touched.
    vf load_part(const float* source, long count)
    void store_part(float* target, vf x, long count)
    vi bits_of(vf x)
    vf from_bits(vi x)
    vf to_floats(vi x)
    vi to_integers(vf x)
    vi is_less(vf a, vf b)
    vi is_equal(vf a, vf b)
    vi is_same(vi a, vi b)
    vi is_above_unsigned(vi a, vi b)
    vf choose(vi mask, vf a, vf b)
    # These two give `b` when either is NaN.
    vf larger(vf a, vf b)
    vf smaller(vf a, vf b)
    vf square_root(vf x)
    vf nearest(vf x)  # integer, ties to even; only with HAS_ROUNDING
    vf scaled(vf x, vf exponent)  # x * 2**exponent, for whole exponents; only with HAS_SCALING
    vf shuffle(vf a, vf b, vi lanes)  # lanes from LANES up come from `b`
    float first_lane(vf x)
    void prefetch "__builtin_prefetch"(const void* address)


cdef inline vf exchange(vf x, int distance) noexcept nogil:
    """Swaps each lane with the one `distance` away, a power of two."""
    return shuffle(x, x, lane_numbers() ^ splat_integer(distance & (LANES - 1)))


cdef inline vf maximum(vf a, vf b) noexcept nogil:
    """NaN if either is."""
    return choose(is_equal(a, a), larger(a, b), a)


cdef inline vf minimum(vf a, vf b) noexcept nogil:
    return choose(is_equal(a, a), smaller(a, b), a)


cdef inline vf clamp(vf x, vf low, vf high) noexcept nogil:
    """Keeps a NaN in `x`."""
    return smaller(high, larger(low, x))


cdef inline float sum_lanes(vf x) noexcept nogil:
    cdef int step
    for step in range(4):
        if (1 << step) < LANES:
            x = x + exchange(x, 1 << step)
    return first_lane(x)


cdef inline float maximum_lane(vf x) noexcept nogil:
    cdef int step
    for step in range(4):
        if (1 << step) < LANES:
            x = maximum(x, exchange(x, 1 << step))
    return first_lane(x)
