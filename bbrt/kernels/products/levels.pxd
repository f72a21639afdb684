"""Rounds a quantised layer's results to the unsigned bytes that the next layer reads."""
from libc.stdint cimport int64_t

from bbrt.kernels.base.simd cimport bits_of, larger, smaller, splat, splat_integer, vf, vi
from bbrt.kernels.base.small_types cimport store_bytes


cdef enum:
    ROUNDING_SHIFT = 3 << 22  # adding it to a float leaves the nearest even integer in the low bits

cdef struct LevelParameters:
    int64_t lowest, highest  # less the zero point
    int64_t zero

cdef struct Levels:
    vf lowest
    vf highest
    vi zero


cdef inline Levels read_levels(const LevelParameters* given) noexcept nogil:
    cdef Levels levels
    levels.lowest, levels.highest = splat(<float>given.lowest), splat(<float>given.highest)
    levels.zero = splat_integer(<int>given.zero)
    return levels


cdef inline vf shifted_level(vf steps, const Levels* levels) noexcept nogil:
    """NaN becomes the lowest level."""
    return smaller(larger(steps, levels.lowest), levels.highest) + splat(ROUNDING_SHIFT)


cdef inline vf nearest_level(vf steps, const Levels* levels) noexcept nogil:
    return shifted_level(steps, levels) - splat(ROUNDING_SHIFT)


cdef inline void store_levels(void* target, vf steps, const Levels* levels) noexcept nogil:
    store_bytes(target, bits_of(shifted_level(steps, levels)) + levels.zero)
