"""What a product or a convolution does to its sums while they are still in registers.

y = clamp(curve(sum) * scale + shift, low, high). Without a curve, only the clamp applies.
"""
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from bbrt.chain_functions cimport Function
from bbrt.kernels.base.maths cimport hard_swish, leaky_relu
from bbrt.kernels.base.simd cimport clamp, splat, vf


cdef struct ActivationParameters:
    double low, high
    int64_t curve
    double slope, scale, shift

cdef struct Activation:
    float low
    float high
    bint clamps
    int curve  # HARD_SWISH, LEAKY_RELU with `slope`, or 0
    float slope
    float scale
    float shift


cdef inline Activation read_activation(const ActivationParameters* given) noexcept nogil:
    cdef float low = <float>given.low, high = <float>given.high
    return Activation(low, high, low != -INFINITY or high != INFINITY, <int>given.curve, <float>given.slope,
                      <float>given.scale, <float>given.shift)


cdef inline void activate(vf* sums, int count, const Activation* activation) noexcept nogil:
    """For a constant `count`."""
    cdef int index
    if activation.curve == Function.HARD_SWISH:
        for index in range(count):
            sums[index] = hard_swish(sums[index]) * splat(activation.scale) + splat(activation.shift)
    elif activation.curve == Function.LEAKY_RELU:
        for index in range(count):
            sums[index] = (leaky_relu(sums[index], splat(activation.slope)) * splat(activation.scale)
                           + splat(activation.shift))
    if activation.clamps:
        for index in range(count):
            sums[index] = clamp(sums[index], splat(activation.low), splat(activation.high))
