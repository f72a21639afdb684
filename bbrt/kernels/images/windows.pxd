"""The geometry of a convolution over [batch, up to three spatial axes, channels]."""
from libc.stdint cimport int64_t

from bbrt.kernels.products.activation cimport ActivationParameters
from bbrt.kernels.products.epilogue cimport ProductInputs
from bbrt.kernels.base.kernel cimport REPEATED, Call, Operand
from bbrt.kernels.base.simd cimport LANES, load, load_part, store, store_part, vf


cdef enum:
    AXES = 3  # an input with fewer has leading ones of length 1
    MAX_TAPS = 1 << 24  # keeps a window's weights and its table of rows far from overflowing
    MAX_STEP = (1 << 30) - 1 + (1 << 30)  # keeps products of two sizes inside 64 bits

cdef struct Window:  # along one spatial axis
    int64_t size, stride, dilation
    int64_t before  # padding

cdef struct ConvolutionParameters:
    ActivationParameters activation
    int64_t axis_count
    Window windows[REPEATED]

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


cdef inline bint read_windows(Windows* windows, const Call* call, const Window* given,
                              int64_t axis_count) noexcept nogil:
    cdef const Operand* x = &(<ProductInputs*>call.operands).x
    cdef int index, own, spatial = x.rank - 2
    cdef Axis* axis
    if (not 1 <= spatial <= AXES or call.outputs.rank != x.rank or call.outputs.shape[0] != x.shape[0]
            or axis_count != spatial):
        return False
    windows.images, windows.image_step = x.shape[0], x.strides[0]
    windows.channels, windows.taps = x.shape[x.rank - 1], 1
    for index in range(AXES):
        axis, own = &windows.axes[index], index - AXES + spatial
        axis[0] = Axis(1, 0, 1, 1, 1, 1, 0)
        if own >= 0:
            axis.length, axis.step, axis.count = x.shape[own + 1], x.strides[own + 1], call.outputs.shape[own + 1]
            axis.size, axis.stride = given[own].size, given[own].stride
            axis.dilation, axis.before = given[own].dilation, given[own].before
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
