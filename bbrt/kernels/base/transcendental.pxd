"""The rarer functions of vectors, from Taylor series and identities. Relative errors are under 1e-6.

They stand apart from maths.pxd so that only the chain's blocks have to compile them.
"""
from libc.math cimport INFINITY, NAN

from bbrt.kernels.base.maths cimport absolute, exp, log, power_of_two, round_to_even, with_sign_of
from bbrt.kernels.base.simd cimport (
    bits_of, choose, clamp, from_bits, is_equal, is_less, is_same, splat, splat_integer, square_root, to_integers, vf,
    vi,
)


cdef enum:
    LARGEST_ANGLE = 8192  # up to here the products in `sine` are exact


cdef inline vf expm1(vf x) noexcept nogil:
    cdef vf near = clamp(x, splat(-20), splat(20))
    cdef vf n = round_to_even(near * splat(1.44269504))
    cdef vf r = near - n * splat(0.693359375) + n * splat(2.12194440e-4)
    cdef vf p = ((r * splat(1.0 / 5040) + splat(1.0 / 720)) * r + splat(1.0 / 120)) * r + splat(1.0 / 24)
    cdef vf scale = power_of_two(to_integers(n))
    p = ((p * r + splat(1.0 / 6)) * r + splat(0.5)) * r * r + r
    return choose(is_less(splat(20), x), exp(x), with_sign_of(scale * p + (scale - splat(1)), x))


cdef inline vf log1p(vf x) noexcept nogil:
    cdef vf u = splat(1) + x
    cdef vf lost = (x - (u - splat(1))) / u  # what rounding `u` cost
    return choose(is_equal(u, splat(1)), x, log(u) + choose(is_equal(lost, lost), lost, splat(0)))


cdef inline vf sine(vf x, int quarter_turns) noexcept nogil:
    """sin(x + quarter_turns * pi / 2) up to LARGEST_ANGLE. Near its zeros only the absolute error is that small."""
    cdef vf n = round_to_even(x * splat(0.636619772))
    cdef vi quadrant = to_integers(n) + splat_integer(quarter_turns)
    cdef vf r = x - n * splat(1.5703125) - n * splat(4.837512969970703e-4) - n * splat(7.549789954891882e-8)
    cdef vf s = r * r
    cdef vf odd = ((s * splat(1.0 / 362880) - splat(1.0 / 5040)) * s + splat(1.0 / 120)) * s - splat(1.0 / 6)
    cdef vf even = ((s * splat(1.0 / 40320) - splat(1.0 / 720)) * s + splat(1.0 / 24)) * s - splat(0.5)
    cdef vf y = choose(is_same(quadrant & splat_integer(1), splat_integer(0)), odd * s * r + r, even * s + splat(1))
    y = from_bits(bits_of(y) ^ ((quadrant & splat_integer(2)) << splat_integer(30)))
    return y if quarter_turns else choose(is_equal(x, splat(0)), x, y)


cdef inline vf atan(vf x) noexcept nogil:
    cdef vf a = absolute(x)
    cdef vi steep = is_less(splat(2.41421356), a), middling = is_less(splat(0.41421356), a)
    cdef vf r = (choose(steep, splat(-1), choose(middling, a - splat(1), a))
                 / choose(steep, a, choose(middling, a + splat(1), splat(1))))
    cdef vf s = r * r, p = splat(1.0 / 17)
    cdef int term
    for term in range(7, 0, -1):
        p = splat(1.0 / (2 * term + 1)) - p * s
    p = r - p * s * r
    return with_sign_of(p + choose(steep, splat(1.57079633), choose(middling, splat(0.785398163), splat(0))), x)


cdef inline vf asin(vf x) noexcept nogil:
    return atan(x / square_root((splat(1) - x) * (splat(1) + x)))


cdef inline vf acos(vf x) noexcept nogil:
    return splat(2) * atan(square_root((splat(1) - x) / (splat(1) + x)))


cdef inline vf cosh(vf x) noexcept nogil:
    cdef vf root = exp(splat(0.5) * absolute(x))  # exp itself overflows before the result does
    return splat(0.5) * root * root + splat(0.5) / (root * root)


cdef inline vf sinh(vf x) noexcept nogil:
    cdef vf e = expm1(absolute(x))
    return with_sign_of(choose(is_less(splat(20), absolute(x)), cosh(x), splat(0.5) * (e + e / (e + splat(1)))), x)


cdef inline vf log_of_twice_or(vf a, vf small) noexcept nogil:
    """log1p(small), or log(2a) where `a` is so large that its square could overflow."""
    cdef vi large = is_less(splat(4096), a)
    return log1p(choose(large, a - splat(1), small)) + choose(large, splat(0.693147181), splat(0))


cdef inline vf asinh(vf x) noexcept nogil:
    cdef vf a = absolute(x)
    return with_sign_of(log_of_twice_or(a, a + a * a / (splat(1) + square_root(splat(1) + a * a))), x)


cdef inline vf acosh(vf x) noexcept nogil:
    cdef vf t = x - splat(1)
    return choose(is_less(t, splat(0)), splat(NAN), log_of_twice_or(x, t + square_root(t * (t + splat(2)))))


cdef inline vf atanh(vf x) noexcept nogil:
    cdef vf a = absolute(x)
    cdef vf y = choose(is_equal(a, splat(1)), splat(INFINITY), splat(0.5) * log1p((a + a) / (splat(1) - a)))
    return choose(is_less(splat(1), a), splat(NAN), with_sign_of(y, x))
