"""Non-maximum suppression. `select` picks the boxes of each image and class, and `list` writes them as one table."""
from libc.math cimport fabsf
from libc.stdint cimport INT32_MAX, UINT32_MAX, int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport Call, Failure, Operand, borrow, ceiling_divide, floats, int64s, mismatch
from bbrt.kernels.base.simd cimport (
    LANES, choose, is_less, larger, load, load_part, smaller, splat, store, sum_lanes, vf, vi,
)


cdef enum:
    TOP, LEFT, BOTTOM, RIGHT, AREA, FIELDS

cdef enum:
    GROUP = FIELDS * LANES  # kept boxes lie in groups of one vector per field

cdef struct Inputs:
    Operand boxes, scores
    Operand limit    # of boxes for each image and class
    Operand overlap  # above which a box is suppressed
    Operand lowest   # a box must score above this, unless it is NaN

cdef struct Parameters:
    int64_t is_centered  # whether a box is a centre and sizes, or else two corners

cdef struct Selection:
    Operand chosen  # [image, class, place]
    Operand counts


cdef Failure prepare_select(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Selection* outputs = <Selection*>call.outputs
    cdef const Operand* boxes = &inputs.boxes
    cdef const Operand* scores = &inputs.scores
    cdef const Operand* chosen = &outputs.chosen
    if not inputs.limit.size == inputs.overlap.size == inputs.lowest.size == 1:
        return mismatch()
    if (boxes.shape[0] != scores.shape[0] or boxes.shape[1] != scores.shape[2] or boxes.shape[2] != 4
            or boxes.shape[1] > INT32_MAX or chosen.shape[0] != scores.shape[0] or chosen.shape[1] != scores.shape[1]
            or chosen.shape[2] > boxes.shape[1] or outputs.counts.size != scores.shape[0] * scores.shape[1]):
        return mismatch()
    call.tasks = outputs.counts.size
    call.scratch_bytes = kept_bytes(call) + boxes.shape[1] * sizeof(uint64_t)
    call.nanoseconds = 50 + 2.0 * scores.size
    return NULL


cdef inline Py_ssize_t kept_bytes(const Call* call) noexcept nogil:
    cdef const Selection* outputs = <Selection*>call.outputs
    return ceiling_divide(outputs.chosen.shape[2], LANES) * GROUP * sizeof(float)


cdef inline uint64_t key_of(float score, Py_ssize_t box) noexcept nogil:
    """An integer that is larger for a higher score, and on a tie for the earlier box."""
    cdef uint32_t bits = 0, sign = <uint32_t>1 << 31
    score += <float>0  # makes -0 equal to 0
    memcpy(&bits, &score, sizeof(float))
    bits = ~bits if bits & sign else bits | sign
    return <uint64_t>bits << 32 | (UINT32_MAX - <uint32_t>box)


cdef inline void sift_down(uint64_t* keys, Py_ssize_t count, Py_ssize_t parent) noexcept nogil:
    cdef uint64_t[::1] heap = borrow(keys, max(count, 1))
    cdef uint64_t key = heap[parent]
    cdef Py_ssize_t child = 2 * parent + 1
    while child < count:
        child += heap[min(child + 1, count - 1)] > heap[child]
        if heap[child] < key:
            break
        heap[parent] = heap[child]
        parent, child = child, 2 * child + 1
    heap[parent] = key


cdef Py_ssize_t find_candidates(uint64_t* keys, float* row, Py_ssize_t boxes, float threshold) noexcept nogil:
    """Builds a heap, since a limit usually ends the selection long before a sort would pay."""
    cdef Py_ssize_t vector, box, first, last, count = 0
    cdef float[::1] scores = borrow(row, boxes)
    cdef uint64_t[::1] heap = borrow(keys, boxes)
    cdef bint takes_all = threshold != threshold
    cdef vi passes
    for vector in range(ceiling_divide(boxes, LANES)):
        first, last = vector * LANES, min((vector + 1) * LANES, boxes)
        passes = is_less(splat(threshold), load_part(&scores[first], last - first))
        if takes_all or sum_lanes(choose(passes, splat(1), splat(0))) > 0:
            for box in range(first, last):
                heap[count] = key_of(scores[box], box)
                count += takes_all or scores[box] > threshold
    for box in range(count // 2 - 1, -1, -1):
        sift_down(keys, count, box)
    return count


cdef inline void read_box(float* box, const float* source, Py_ssize_t stride, bint is_centered) noexcept nogil:
    cdef float a, b, half = 0.5
    cdef int axis
    for axis in range(2):
        a, b = source[axis * stride], source[(axis + 2) * stride]
        if is_centered:
            box[TOP + axis], box[BOTTOM + axis] = a - b * half, a + b * half
        else:
            box[TOP + axis], box[BOTTOM + axis] = min(a, b), max(a, b)
    box[AREA] = fabsf((box[BOTTOM] - box[TOP]) * (box[RIGHT] - box[LEFT]))


cdef inline bint overlaps(const float* box, const float* kept, Py_ssize_t count, float threshold) noexcept nogil:
    cdef vf height, width, shared, zero = splat(0)
    cdef vi too_much
    for _ in range(ceiling_divide(count, LANES)):
        height = smaller(splat(box[BOTTOM]), load(kept + BOTTOM * LANES)) - larger(splat(box[TOP]), load(kept))
        width = (smaller(splat(box[RIGHT]), load(kept + RIGHT * LANES))
                 - larger(splat(box[LEFT]), load(kept + LEFT * LANES)))
        shared = larger(larger(height, zero) * width, zero)
        too_much = is_less(splat(threshold), shared / (splat(box[AREA]) + load(kept + AREA * LANES) - shared))
        if sum_lanes(choose(too_much, splat(1), zero)) > 0:
            return True
        kept += GROUP
    return False


cdef Failure run_select(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Selection* outputs = <Selection*>call.outputs
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef const Operand* boxes = &inputs.boxes
    cdef const Operand* scores = &inputs.scores
    cdef Py_ssize_t task, image, index, candidates, count, field, capacity = outputs.chosen.shape[2]
    cdef Py_ssize_t limit = min(int64s(&inputs.limit)[0], capacity)
    cdef float threshold = floats(&inputs.overlap)[0]
    cdef float* kept = <float*>scratch
    cdef uint64_t* keys = <uint64_t*>(scratch + kept_bytes(call))
    cdef uint64_t[::1] heap = borrow(keys, boxes.shape[1])
    cdef int32_t[::1] chosen = borrow(<int32_t*>outputs.chosen.data, outputs.chosen.span)
    cdef float* row
    cdef float box[FIELDS]
    if not 0 <= threshold <= 1:
        return "iou_threshold must be from 0 to 1"
    for task in range(begin, end):
        image = task // scores.shape[1]
        row = <float*>scores.data + image * scores.strides[0] + task % scores.shape[1] * scores.strides[1]
        candidates = find_candidates(keys, row, boxes.shape[1], floats(&inputs.lowest)[0])
        count = 0
        while candidates and count < limit:
            index = UINT32_MAX - <uint32_t>heap[0]
            candidates -= 1
            heap[0] = heap[candidates]
            sift_down(keys, candidates, 0)
            read_box(box, &floats(boxes)[image * boxes.strides[0] + index * boxes.strides[1]], boxes.strides[2],
                     parameters.is_centered != 0)
            if overlaps(box, kept, count, threshold):
                continue
            for field in range(FIELDS):
                if count % LANES == 0:  # the lanes still unused hold empty boxes
                    store(kept + count // LANES * GROUP + field * LANES, splat(0))
                kept[count // LANES * GROUP + field * LANES + count % LANES] = box[field]
            chosen[task * capacity + count] = index
            count += 1
        int64s(&outputs.counts)[task] = count
    return NULL


cdef Failure prepare_list(Call* call) noexcept nogil:
    """Gives rows of (image, class, box)."""
    cdef const Selection* inputs = <Selection*>call.operands
    cdef Py_ssize_t tasks = inputs.chosen.shape[0] * inputs.chosen.shape[1]
    return NULL if inputs.counts.size == tasks and call.outputs.shape[1] == 3 else mismatch()


cdef Failure run_list(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Selection* inputs = <Selection*>call.operands
    cdef int32_t[::1] chosen = borrow(<int32_t*>inputs.chosen.data, inputs.chosen.span)
    cdef int64_t[::1] counts = int64s(&inputs.counts), rows = int64s(call.outputs)
    cdef Py_ssize_t task, number, row = 0, classes = inputs.chosen.shape[1], capacity = inputs.chosen.shape[2]
    for task in range(inputs.counts.size):
        if not 0 <= counts[task] <= min(capacity, call.outputs.shape[0] - row):
            return mismatch()
        for number in range(counts[task]):
            rows[3 * row], rows[3 * row + 1] = task // classes, task % classes
            rows[3 * row + 2] = chosen[task * capacity + number]
            row += 1
    return NULL


cdef Inputs INPUTS
cdef Parameters PARAMETERS
cdef Selection SELECTION
cdef list SELECTION_RULES = [rule(SELECTION.chosen, "int32:dense:3"), rule(SELECTION.counts, "int64:dense:1")]
declare("suppression.select", prepare_select, run_select, 0, Contract(
    inputs=[rule(INPUTS.boxes, "float32:strided:3"), rule(INPUTS.scores, "float32:rows:3"),
            rule(INPUTS.limit, "int64:dense"), rule(INPUTS.overlap, "float32:dense"),
            rule(INPUTS.lowest, "float32:dense")],
    outputs=SELECTION_RULES, parameters=PARAMETERS))
declare("suppression.list", prepare_list, run_list, 0, Contract(inputs=SELECTION_RULES, outputs="int64:dense:2"))
