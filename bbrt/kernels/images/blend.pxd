"""Weighted sums of pixels, the inner step of every interpolation. A pixel is a run of contiguous channels."""
from libc.math cimport fabs

from bbrt.kernels.base.simd cimport LANES, load, load_part, splat, store, store_part, vf


ctypedef fused real:
    float
    double

cdef enum:
    NEAREST, LINEAR, CUBIC  # a mode blends 2**mode pixels along each axis

cdef struct Tap:
    Py_ssize_t offset  # in elements
    double weight


cdef inline dict modes_by_name():
    return {"nearest": NEAREST, "linear": LINEAR, "cubic": CUBIC}


cdef inline double cubic_weight(double distance, double a) noexcept nogil:
    """Keys's cubic convolution filter."""
    cdef double x = fabs(distance)
    if x <= 1:
        return ((a + 2) * x - (a + 3)) * x * x + 1
    return (((x - 5) * x + 8) * x - 4) * a if x < 2 else 0


cdef inline void blend(real* target, const real* source, const Tap* taps, Py_ssize_t count, Py_ssize_t channels,
                       bint accumulate) noexcept nogil:
    """Stores, or adds to `target`, the weighted sum of the pixels at `count` taps of `source`."""
    cdef Py_ssize_t tap, vector, channel, rest = channels % LANES, whole = channels - rest
    cdef vf total
    cdef double scalar
    # -0 copies a lone tap exactly. But the compiler drops it, and may then fuse either of two products into their sum.
    cdef float zero = -0.0 if count == 1 else 0.0
    if real is float:
        for vector in range(channels // LANES):
            total = load(target + vector * LANES) if accumulate else splat(zero)
            for tap in range(count):
                total = total + splat(<float>taps[tap].weight) * load(source + taps[tap].offset + vector * LANES)
            store(target + vector * LANES, total)
        if rest:
            total = load_part(target + whole, rest) if accumulate else splat(zero)
            for tap in range(count):
                total = total + splat(<float>taps[tap].weight) * load_part(source + taps[tap].offset + whole, rest)
            store_part(target + whole, total, rest)
    else:
        for channel in range(channels):
            scalar = target[channel] if accumulate else zero
            for tap in range(count):
                scalar += taps[tap].weight * source[taps[tap].offset + channel]
            target[channel] = scalar


cdef inline void fill(real* target, real value, Py_ssize_t channels) noexcept nogil:
    cdef Py_ssize_t channel
    for channel in range(channels):
        target[channel] = value
