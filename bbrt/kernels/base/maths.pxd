"""Vector maths. Coefficients are minimax fits; test_maths.py holds each function to its stated bound."""
from libc.math cimport INFINITY, NAN

from bbrt.kernels.base.simd cimport (
    HAS_ROUNDING, HAS_SCALING, bits_of, choose, clamp, from_bits, is_equal, is_less, larger, nearest, scaled, smaller,
    splat, splat_integer, to_floats, vf, vi,
)


cdef enum:
    DENORMAL_BITS = 24  # times 2 to this power, whatever does not round to zero is a normal number


cdef inline vf absolute(vf x) noexcept nogil:
    return from_bits(bits_of(x) & splat_integer(0x7fffffff))


cdef inline vf with_sign_of(vf magnitude, vf x) noexcept nogil:
    return from_bits(bits_of(absolute(magnitude)) | (bits_of(x) & ~splat_integer(0x7fffffff)))


cdef inline vf round_to_even(vf x) noexcept nogil:
    cdef vf whole = splat(8388608.0)  # from 2**23 up a float has no fraction, so adding it rounds
    if HAS_ROUNDING:
        return nearest(x)
    return choose(is_less(absolute(x), whole), with_sign_of((absolute(x) + whole) - whole, x), x)


cdef inline vf round_down(vf x) noexcept nogil:
    cdef vf whole = round_to_even(x)
    return choose(is_less(x, whole), whole - splat(1), whole)


cdef inline vf exp_of_remainder(vf x, vf* whole, vi* exponent) noexcept nogil:
    """Splits x into n ln 2 + r, and gives exp(r), and n as a float and as an integer."""
    cdef vf shift = splat(12582912.0)  # 1.5 * 2**23: the sum's low bits are the rounded integer
    cdef vf shifted = x * splat(1.44269504) + shift
    cdef vf n = shifted - shift
    cdef vf r = x - n * splat(0.693359375) + n * splat(2.12194440e-4)  # ln 2 in two parts; the first product is exact
    cdef vf p = splat(0.00837464717) * r + splat(0.0418983157)
    p = (p * r + splat(0.16666458)) * r + splat(0.499991484)
    whole[0], exponent[0] = n, bits_of(shifted) - bits_of(shift)
    return (p * r + splat(1)) * r + splat(1)


cdef inline vf power_of_two(vi exponent) noexcept nogil:
    return from_bits((exponent + splat_integer(127)) << splat_integer(23))


cdef inline vf zero_if_exp_vanishes(vf x, vf y) noexcept nogil:
    """`y`, but zero where exp(x) rounds to zero. That spares what follows an underflow, which is slow on Intel CPUs."""
    return choose(is_less(x, splat(-104)), splat(0), y)


cdef inline vf exp(vf x) noexcept nogil:
    """Relative error under 3e-7 where the result is normal."""
    cdef vi exponent
    cdef vf whole, mantissa = exp_of_remainder(clamp(x, splat(-104), splat(89)), &whole, &exponent)
    mantissa = zero_if_exp_vanishes(x, mantissa)
    if HAS_SCALING:
        return scaled(mantissa, whole)
    cdef vi half = exponent >> splat_integer(1)  # two factors reach the denormals and infinity
    return mantissa * power_of_two(half) * power_of_two(exponent - half)


cdef inline vf lifted_exp(vf x, int lift) noexcept nogil:
    """exp(x) * 2**lift for x <= 0, or zero where that would be under about 2**-126. It is quicker than `exp`.

    Where a division will cancel it, a lift keeps the smallest results without denormals, which are slow on Intel CPUs.
    """
    cdef vi exponent
    cdef vf whole, mantissa = exp_of_remainder(larger(splat(-88 - lift * 0.693147181), x), &whole, &exponent)
    return mantissa * power_of_two(exponent + splat_integer(lift))


cdef inline vf exp_of_negative(vf x) noexcept nogil:
    """For sums beside a 1, where no denormal could show."""
    return lifted_exp(x, 0)


cdef inline vf log(vf x) noexcept nogil:
    """Relative error under 3e-7."""
    cdef vi denormal = is_less(x, splat(1.17549435e-38))
    cdef vi bits = bits_of(choose(denormal, x * splat(8388608.0), x))
    cdef vi exponent = (bits - splat_integer(0x3f3504f3)) >> splat_integer(23)  # leaves a mantissa in [0.707, 1.414)
    cdef vf f = from_bits(bits - (exponent << splat_integer(23))) - splat(1)
    cdef vf p = (splat(0.0897726774) * f - splat(0.144263447)) * f + splat(0.148841497)
    p = ((p * f - splat(0.165518695)) * f + splat(0.199634469)) * f - splat(0.250025805)
    p = (p * f + splat(0.333339339)) * f - splat(0.499999831)
    p = to_floats(exponent - (denormal & splat_integer(23))) * splat(0.693147181) + (p * f * f + f)
    p = choose(is_less(splat(0), x), p, choose(is_equal(x, splat(0)), splat(-INFINITY), splat(NAN)))
    return choose(is_equal(x, splat(INFINITY)), x, p)


cdef inline vf tanh(vf x) noexcept nogil:
    """Relative error under 5e-7."""
    cdef vf near = clamp(x, splat(-9.5), splat(9.5))  # the fit passes 1 before this
    cdef vf s = near * near
    cdef vf p = (splat(1.33546545e-08) * s + splat(2.06090765e-05)) * s + splat(0.00349558773)
    cdef vf q = (splat(7.77655522e-07) * s + splat(0.00032856342)) * s + splat(0.0258769806)
    p = (p * s + splat(0.133810253)) * s + splat(1)
    q = (q * s + splat(0.467143409)) * s + splat(1)
    return clamp(near * p / q, splat(-1), splat(1))


cdef inline vf erf(vf x) noexcept nogil:
    """Relative error under 5e-7."""
    cdef vf near = clamp(x, splat(-4.5), splat(4.5))  # the fit passes 1 before this
    cdef vf s = near * near
    cdef vf p = (splat(2.10825554e-06) * s + splat(0.000285676533)) * s + splat(0.00367403092)
    cdef vf q = (splat(3.87317544e-05) * s + splat(0.00114552424)) * s + splat(0.0147850949)
    p = ((p * s + splat(0.0524800165)) * s + splat(0.187900115)) * s + splat(1.12837915)
    q = ((q * s + splat(0.11312995)) * s + splat(0.499855016)) * s + splat(1)
    return clamp(near * p / q, splat(-1), splat(1))


cdef inline vf lifted_sigmoid(vf x, int lift) noexcept nogil:
    """Gives zero where the result would be under about 2**(-126 - lift)."""
    cdef vf e = lifted_exp(-absolute(x), lift), one = splat(1 << lift)
    return choose(is_less(x, splat(0)), e, one) / (one + e)


cdef inline vf sigmoid(vf x) noexcept nogil:
    """Relative error under 5e-7 where the result is normal."""
    return lifted_sigmoid(x, DENORMAL_BITS)


cdef inline vf gelu(vf x) noexcept nogil:
    """From a fit to the logarithm of the normal distribution's tail, since 1 + erf cancels where x is negative."""
    cdef vf a = smaller(splat(15), absolute(x))  # the tail is zero by then, and the fit turns upward later
    cdef vf p = ((splat(1.76281141e-05) * a - splat(0.000481809727)) * a + splat(0.00542526719)) * a
    p = (((p - splat(0.036752415)) * a - splat(0.318186679)) * a - splat(0.79789629)) * a - splat(0.693147181)
    return larger(splat(0), x) - a * exp_of_negative(p)


cdef inline vf gelu_by_tanh(vf x) noexcept nogil:
    """1 + tanh would cancel too. It would be zero long before the denormals, so those are not needed."""
    return x * lifted_sigmoid(x * (x * x * splat(0.0713548163) + splat(1.59576912)), 0)


cdef inline vf leaky_relu(vf x, vf slope) noexcept nogil:
    return choose(is_less(x, splat(0)), x * slope, x)


cdef inline vf hard_swish(vf x) noexcept nogil:
    return x * smaller(splat(1), larger(splat(0), x * splat(1.0 / 6.0) + splat(0.5)))
