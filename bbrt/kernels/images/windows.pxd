"""The geometry of a convolution over [batch, up to three spatial axes, channels].

Its parameters follow the activation's: (size, stride, dilation, padding before) for each spatial axis.
"""
from bbrt.kernels.products.activation cimport ACTIVATION_PARAMETERS
from bbrt.kernels.base.kernel cimport Call, Operand
from bbrt.kernels.base.simd cimport LANES, load, load_part, store, store_part, vf


cdef enum:
    AXES = 3  # an input with fewer has leading ones of length 1
    AXIS_PARAMETERS = 4
    MAX_TAPS = 1 << 24
    MAX_STEP = (1 << 30) - 1 + (1 << 30)  # keeps products of two sizes inside 64 bits

cdef struct Axis:
    Py_ssize_t length  # of the input
    Py_ssize_t step    # between its pixels, in floats
    Py_ssize_t count   # of outputs
    Py_ssize_t size
    Py_ssize_t stride
    Py_ssize_t dilation
    Py_ssize_t before

cdef struct Windows:
    Axis axes[AXES]
    Py_ssize_t images
    Py_ssize_t image_step
    Py_ssize_t channels
    Py_ssize_t taps
    int parameters


cdef inline bint read_windows(Windows* windows, const Call* call) noexcept nogil:
    cdef const Operand* x = call.operands
    cdef int index, own, spatial = x.rank - 2
    cdef Axis* axis
    windows.parameters = spatial * AXIS_PARAMETERS
    if (not 1 <= spatial <= AXES or call.outputs.rank != x.rank or call.outputs.shape[0] != x.shape[0]
            or call.parameter_count < ACTIVATION_PARAMETERS + windows.parameters):
        return False
    windows.images, windows.image_step = x.shape[0], x.strides[0]
    windows.channels, windows.taps = x.shape[x.rank - 1], 1
    for index in range(AXES):
        axis, own = &windows.axes[index], index - AXES + spatial
        axis[0] = Axis(1, 0, 1, 1, 1, 1, 0)
        if own >= 0:
            axis.length, axis.step, axis.count = x.shape[own + 1], x.strides[own + 1], call.outputs.shape[own + 1]
            own = ACTIVATION_PARAMETERS + own * AXIS_PARAMETERS
            axis.size, axis.stride = call.parameters[own], call.parameters[own + 1]
            axis.dilation, axis.before = call.parameters[own + 2], call.parameters[own + 3]
        if (min(axis.size, axis.stride, axis.dilation) < 1 or axis.size > MAX_TAPS // windows.taps
                or max(axis.stride, axis.dilation, axis.count, axis.before) > MAX_STEP
                or axis.before < -MAX_STEP):
            return False
        windows.taps *= axis.size
    return windows.channels <= MAX_STEP


cdef inline Py_ssize_t input_index(const Axis* axis, Py_ssize_t output, Py_ssize_t tap) noexcept nogil:
    return output * axis.stride + tap * axis.dilation - axis.before


cdef inline Py_ssize_t reach_of(const Axis* axis) noexcept nogil:
    """How far past its first pixel a window's last one lies."""
    return (axis.size - 1) * axis.dilation


cdef inline bint is_inside(const Axis* axis, Py_ssize_t index) noexcept nogil:
    return <size_t>index < <size_t>axis.length


cdef inline vf load_lanes(const float* source, Py_ssize_t lanes) noexcept nogil:
    return load(source) if lanes == LANES else load_part(source, lanes)


cdef inline void store_lanes(float* target, vf x, Py_ssize_t lanes) noexcept nogil:
    if lanes == LANES:
        store(target, x)
    else:
        store_part(target, x, lanes)
