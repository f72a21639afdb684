"""Winograd's transforms along one axis, at the points 0, 1, -1, 2, -2 and infinity, or with 1/2 and -1/2 as well.

A filter of `size` taps gives `points + 1 - size` outputs. Each function is inlined with constant counts.
"""
from bbrt.kernels.base.simd cimport splat, vf


cdef inline void transform_input(vf* v, const vf* d, int points) noexcept nogil:
    """Each point's row is the polynomial whose roots are the other points."""
    cdef vf even, odd
    if points == 6:
        v[0] = splat(4) * d[0] - splat(5) * d[2] + d[4]
        even, odd = d[4] - splat(4) * d[2], d[3] - splat(4) * d[1]
        v[1], v[2] = even + odd, even - odd
        even, odd = d[4] - d[2], d[3] - d[1]
        v[3], v[4] = even + splat(2) * odd, even - splat(2) * odd
        v[5] = splat(4) * d[1] - splat(5) * d[3] + d[5]
        return
    v[0] = d[0] - d[6] + splat(5.25) * (d[4] - d[2])
    even, odd = d[2] + d[6] - splat(4.25) * d[4], d[1] + d[5] - splat(4.25) * d[3]
    v[1], v[2] = even + odd, even - odd
    even = d[6] + splat(0.25) * d[2] - splat(1.25) * d[4]
    odd = splat(0.5) * d[1] - splat(2.5) * d[3] + splat(2) * d[5]
    v[3], v[4] = even + odd, even - odd
    even = d[6] + splat(4) * d[2] - splat(5) * d[4]
    odd = splat(2) * d[1] - splat(2.5) * d[3] + splat(0.5) * d[5]
    v[5], v[6] = even + odd, even - odd
    v[7] = d[7] - d[1] + splat(5.25) * (d[3] - d[5])


cdef inline float point_of(int pair) noexcept nogil:
    return 1 if pair == 0 else 2 if pair == 1 else 0.5


cdef inline float scale_of(int pair, int points) noexcept nogil:
    """One over the value, at its own point, of the polynomial in `transform_input`."""
    if points == 6:
        return -1.0 / 6 if pair == 0 else 1.0 / 24
    return -2.0 / 9 if pair == 0 else 1.0 / 90 if pair == 1 else 32.0 / 45


cdef inline void transform_filter(vf* u, const vf* g, int size, int points) noexcept nogil:
    """The filter, as a polynomial, at each point."""
    cdef vf halves[2]
    cdef float factor
    cdef int pair, tap
    u[0], u[points - 1] = g[0] * splat(0.25) if points == 6 else g[0], g[size - 1]
    for pair in range(points // 2 - 1):
        factor = scale_of(pair, points)
        for tap in range(size):
            halves[tap % 2] = splat(factor) * g[tap] if tap < 2 else halves[tap % 2] + splat(factor) * g[tap]
            factor *= point_of(pair)
        u[1 + 2 * pair], u[2 + 2 * pair] = halves[0] + halves[1], halves[0] - halves[1]


cdef inline void transform_output(vf* y, const vf* m, int outputs, int points) noexcept nogil:
    cdef vf halves[2]
    cdef float factor
    cdef int pair, output
    for pair in range(points // 2 - 1):
        halves[0], halves[1] = m[1 + 2 * pair] + m[2 + 2 * pair], m[1 + 2 * pair] - m[2 + 2 * pair]
        factor = 1
        for output in range(outputs):
            y[output] = y[output] + splat(factor) * halves[output % 2] if pair else halves[output % 2]
            factor *= point_of(pair)
    y[0] += m[0]
    y[outputs - 1] += m[points - 1]


cdef inline float gain_of(int point, int outputs) noexcept nogil:
    """The most by which `transform_output` multiplies a point. Only those at 2 and -2 grow."""
    return 1 << (outputs - 1) if point == 3 or point == 4 else 1
