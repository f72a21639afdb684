"""Pooling over regions of interest: x [batch, height, width, channels] -> [regions, rows, columns, channels].

A task is one row of bins of one region.
"""
from libc.math cimport INFINITY, ceil, fabs, floor, round
from libc.stdint cimport INT32_MAX, int64_t

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.images.blend cimport Tap, blend, fill, real
from bbrt.kernels.base.kernel cimport FLOAT32, Call, Failure, Operand, borrow, fail, int64s, mismatch


cdef enum:
    MAX_SAMPLES = 4096  # along one axis of a bin: far beyond any model's, and it bounds the scratch

cdef struct Inputs:
    Operand x, boxes
    Operand images  # which of the batch each box lies in. `max_pool` lacks it, since its boxes start with that.

cdef struct AlignParameters:
    double scale
    int64_t samples, half_pixel, takes_maximum

cdef struct PoolParameters:
    double scale

cdef struct Bin:  # along one axis
    Tap* taps
    Py_ssize_t count
    double samples
    bint leaves_image


cdef Failure prepare_regions(Call* call, int box_size) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Operand* x = &inputs.x
    cdef const Operand* y = call.outputs
    if (inputs.boxes.shape[1] != box_size or y.shape[0] != inputs.boxes.shape[0] or y.shape[3] != x.shape[3]
            or max(x.shape[1], x.shape[2]) > INT32_MAX):
        return mismatch()
    if y.size and x.size == 0:
        return "an empty image cannot be sampled"
    call.tasks = y.shape[0] * y.shape[1] if y.size else 0
    call.nanoseconds = 20 + y.size * (1 + 60.0 / max(y.shape[3], 1))
    return NULL


cdef inline Py_ssize_t tap_capacity(const Call* call) noexcept nogil:
    """Adaptive samples lie over half a pixel apart, and only those that touch the image have taps."""
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const AlignParameters* parameters = <AlignParameters*>call.parameters
    return 2 * max(parameters.samples, 2 * max(inputs.x.shape[1], inputs.x.shape[2]) + 8)


cdef Failure prepare_align(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const AlignParameters* parameters = <AlignParameters*>call.parameters
    cdef Failure failure = prepare_regions(call, 4)
    if failure != NULL:
        return failure
    if inputs.images.size != call.outputs.shape[0]:
        return mismatch()
    if not 0 <= parameters.samples <= MAX_SAMPLES:
        return fail(call, "sampling_ratio must be from 0 to {0}, found {1}", MAX_SAMPLES, parameters.samples)
    call.scratch_bytes = 3 * tap_capacity(call) * sizeof(Tap)
    return NULL


cdef inline void add_tap(Bin* bin, Py_ssize_t offset, double weight, bint merges) noexcept nogil:
    """Neighbouring samples share pixels, so an average needs each pixel only once."""
    cdef Py_ssize_t earlier
    for earlier in range(max(bin.count - 2, 0), bin.count if merges else 0):
        if bin.taps[earlier].offset == offset:
            bin.taps[earlier].weight += weight
            return
    bin.taps[bin.count] = Tap(offset, weight)
    bin.count += 1


cdef void place_bin(Bin* bin, const Call* call, int axis, real low, real high, Py_ssize_t position) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const AlignParameters* parameters = <AlignParameters*>call.parameters
    cdef Py_ssize_t length = inputs.x.shape[axis], stride = inputs.x.strides[axis], sample, index
    cdef real scale = <real>parameters.scale, shift = 0.5 if parameters.half_pixel else 0
    cdef real start = low * scale - shift, size = (high * scale - shift) - start
    cdef bint merges = not parameters.takes_maximum
    cdef double step, first = 0, x
    if not parameters.half_pixel and size < 1:
        size = 1
    size /= <real>call.outputs.shape[axis]
    bin.samples = parameters.samples if parameters.samples else max(ceil(size), 0.0)
    bin.count, step = 0, size / bin.samples
    if not parameters.samples:  # a region may be far larger than the image: skip to where the image starts
        first = max(floor((-1 - (start + position * size)) / step) - 1, 0.0)
    bin.leaves_image = first > 0
    for sample in range(tap_capacity(call) // 2):
        if not first + sample < bin.samples:
            return
        x = start + position * size + (first + sample + 0.5) * step
        if not -1 <= x <= length:
            bin.leaves_image = True
            continue
        x = min(max(x, 0.0), length - 1.0)
        index = <Py_ssize_t>x
        add_tap(bin, index * stride, 1 - (x - index), merges)
        add_tap(bin, min(index + 1, length - 1) * stride, x - index, merges)


cdef inline void raise_to(real* target, const real* pixel, real weight, Py_ssize_t channels) noexcept nogil:
    cdef Py_ssize_t channel
    for channel in range(channels):
        target[channel] = max(target[channel], weight * pixel[channel])


cdef inline void average_bin(real* target, const real* image, const Bin* down, const Bin* across, Tap* taps,
                             Py_ssize_t capacity, Py_ssize_t channels) noexcept nogil:
    cdef Py_ssize_t row, column, count = 0
    cdef double share = 1 / (down.samples * across.samples), weight
    cdef bint started = False
    for row in range(down.count):
        weight = down.taps[row].weight * share
        for column in range(across.count):
            taps[count] = Tap(down.taps[row].offset + across.taps[column].offset, weight * across.taps[column].weight)
            count += 1
        if row == down.count - 1 or count + across.count > capacity:
            blend(target, image, taps, count, channels, started)
            count, started = 0, True


cdef void align_row(real* target, const Call* call, Py_ssize_t region, Py_ssize_t row, Tap* taps) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const AlignParameters* parameters = <AlignParameters*>call.parameters
    cdef real[::1] box = borrow(<real*>inputs.boxes.data + 4 * region, 4)
    cdef const real* image = <real*>inputs.x.data + int64s(&inputs.images)[region] * inputs.x.strides[0]
    cdef Py_ssize_t column, i, j, channels = call.outputs.shape[3], capacity = tap_capacity(call)
    cdef Bin down, across
    down.taps, across.taps = taps + capacity, taps + 2 * capacity
    place_bin(&down, call, 1, box[1], box[3], row)
    for column in range(call.outputs.shape[2]):
        place_bin(&across, call, 2, box[0], box[2], column)
        if down.count == 0 or across.count == 0:
            fill(target, <real>0, channels)
        elif parameters.takes_maximum:  # of the weighted corners, not their sum, as ONNX's own tests define it
            fill(target, <real>(0 if down.leaves_image or across.leaves_image else -INFINITY), channels)
            for i in range(down.count):
                for j in range(across.count):
                    raise_to(target, image + down.taps[i].offset + across.taps[j].offset,
                             <real>(down.taps[i].weight * across.taps[j].weight), channels)
        else:
            average_bin(target, image, &down, &across, taps, capacity, channels)
        target += channels


cdef inline Failure missing_image(Call* call, int64_t image) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    return fail(call, "a region is in image {0}, but the batch has {1}", image, inputs.x.shape[0])


cdef Failure run_align(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef Py_ssize_t task, rows = call.outputs.shape[1], row_size = call.outputs.shape[2] * call.outputs.shape[3]
    cdef int64_t[::1] images = int64s(&inputs.images)
    for task in range(begin, end):
        if not 0 <= images[task // rows] < inputs.x.shape[0]:
            return missing_image(call, images[task // rows])
        if inputs.x.type == FLOAT32:
            align_row(<float*>call.outputs.data + task * row_size, call, task // rows, task % rows, <Tap*>scratch)
        else:
            align_row(<double*>call.outputs.data + task * row_size, call, task // rows, task % rows, <Tap*>scratch)
    return NULL


cdef Failure prepare_pool(Call* call) noexcept nogil:
    return prepare_regions(call, 5)


cdef inline Py_ssize_t bin_edge(const Call* call, int axis, real low, real high, Py_ssize_t position,
                                bint is_end) noexcept nogil:
    """Where a bin starts or ends, in whole pixels inside the image."""
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const PoolParameters* parameters = <PoolParameters*>call.parameters
    cdef real scale = <real>parameters.scale
    cdef double start = round(low * scale), size = max(round(high * scale) - start + 1, 1.0)
    cdef double edge = (position + is_end) * size / call.outputs.shape[axis]
    edge = start + (ceil(edge) if is_end else floor(edge))
    return <Py_ssize_t>min(edge, <double>inputs.x.shape[axis]) if edge > 0 else 0


cdef Failure pool_row(real* target, Call* call, Py_ssize_t region, Py_ssize_t row) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Operand* x = &inputs.x
    cdef real[::1] box = borrow(<real*>inputs.boxes.data + 5 * region, 5)
    cdef Py_ssize_t top = bin_edge(call, 1, box[2], box[4], row, False)
    cdef Py_ssize_t bottom = bin_edge(call, 1, box[2], box[4], row, True), left, right, column, i, j
    cdef const real* image
    if not 0 <= box[0] < <double>x.shape[0]:
        return missing_image(call, <int64_t>box[0] if fabs(box[0]) < 1e18 else -1)
    image = <real*>x.data + <Py_ssize_t>box[0] * x.strides[0]
    for column in range(call.outputs.shape[2]):
        left, right = bin_edge(call, 2, box[1], box[3], column, False), bin_edge(call, 2, box[1], box[3], column, True)
        fill(target, <real>(-INFINITY if top < bottom and left < right else 0), x.shape[3])
        for i in range(top, bottom):
            for j in range(left, right):
                raise_to(target, image + i * x.strides[1] + j * x.strides[2], <real>1, x.shape[3])
        target += x.shape[3]
    return NULL


cdef Failure run_pool(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef Py_ssize_t task, rows = call.outputs.shape[1], row_size = call.outputs.shape[2] * call.outputs.shape[3]
    cdef Failure failure
    for task in range(begin, end):
        if inputs.x.type == FLOAT32:
            failure = pool_row(<float*>call.outputs.data + task * row_size, call, task // rows, task % rows)
        else:
            failure = pool_row(<double*>call.outputs.data + task * row_size, call, task // rows, task % rows)
        if failure != NULL:
            return failure
    return NULL


cdef Inputs INPUTS
cdef AlignParameters ALIGN_PARAMETERS
cdef PoolParameters POOL_PARAMETERS
cdef list RULES = [rule(INPUTS.x, "float32|float64:rows:4"), rule(INPUTS.boxes, "same:dense:2")]
declare("regions.align", prepare_align, run_align, 0, Contract(
    inputs=[*RULES, rule(INPUTS.images, "int64:dense:1")], outputs="same:dense:4", parameters=ALIGN_PARAMETERS))
declare("regions.max_pool", prepare_pool, run_pool, 0,
        Contract(inputs=RULES, outputs="same:dense:4", parameters=POOL_PARAMETERS))
