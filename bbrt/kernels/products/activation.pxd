"""What a product or a convolution does to its sums while they are still in registers.

y = clamp(curve(sum) * scale + shift, low, high). Without a curve, only the clamp applies.
"""
from libc.math cimport INFINITY

from bbrt.chain_functions cimport Function
from bbrt.kernels.base.kernel cimport Call, real_parameter
from bbrt.kernels.base.maths cimport hard_swish, leaky_relu
from bbrt.kernels.base.simd cimport clamp, splat, vf


cdef enum:
    ACTIVATION_PARAMETERS = 6  # low, high, curve, slope, scale, shift

cdef struct Activation:
    float low
    float high
    bint clamps
    int curve  # HARD_SWISH, LEAKY_RELU with `slope`, or 0
    float slope
    float scale
    float shift


cdef inline Activation read_activation(const Call* call) noexcept nogil:
    cdef float low = <float>real_parameter(call, 0), high = <float>real_parameter(call, 1)
    return Activation(low, high, low != -INFINITY or high != INFINITY, <int>call.parameters[2],
                      <float>real_parameter(call, 3), <float>real_parameter(call, 4), <float>real_parameter(call, 5))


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
