"""Support vector machines, in libsvm's terms: one decision per pair of classes, then votes or probabilities."""
from libc cimport math
from libc.stdint cimport int64_t

from bbrt._kernels cimport register
from bbrt.kernels.base.kernel cimport Call, Failure, Operand, ceiling_divide, floats, int64s, mismatch, real_parameter
from bbrt.kernels.base.maths cimport exp, tanh
from bbrt.kernels.base.simd cimport LANES, load, load_part, splat, store, sum_lanes, vf


cdef enum:
    LINEAR, POLY, RBF, SIGMOID

cdef enum:
    PANEL = 32  # support vectors are packed as [panel, feature, PANEL]
    TASK_ROWS = 4

cdef enum:  # the operands of `decide`
    ROWS, VECTORS, COEFFICIENTS, STARTS, RHO


cdef Failure prepare_decide(Call* call) noexcept nogil:
    """STARTS gives each class's range of support vectors. One class means regression. Parameters: the kernel function,
    its gamma, its constant term and its degree."""
    cdef const Operand* operands = call.operands
    cdef Py_ssize_t rows = operands[ROWS].shape[0], classes = operands[STARTS].size - 1
    cdef Py_ssize_t vectors = operands[COEFFICIENTS].shape[1]
    if (not 1 <= classes < 1 << 24 or operands[VECTORS].shape[0] != ceiling_divide(vectors, PANEL)
            or operands[VECTORS].shape[1] != operands[ROWS].shape[1] or operands[VECTORS].shape[2] != PANEL
            or operands[COEFFICIENTS].shape[0] != max(classes - 1, 1) or not LINEAR <= call.parameters[0] <= SIGMOID
            or operands[RHO].size != max(classes * (classes - 1) // 2, 1) or call.parameters[3] < 0
            or call.outputs.shape[0] != rows or call.outputs.shape[1] != operands[RHO].size):
        return mismatch()
    call.tasks = ceiling_divide(rows, TASK_ROWS)
    call.scratch_bytes = TASK_ROWS * operands[VECTORS].shape[0] * PANEL * sizeof(float)
    call.flops = 3.0 * rows * vectors * (operands[ROWS].shape[1] + classes + 8)
    return NULL


cdef inline void compare(const Operand* x, const float* first_row, const float* vectors, float* results,
                         Py_ssize_t stride, int rows, bint radial) noexcept nogil:
    """Products of rows with two vectors' worth of a panel, or squared distances. Those come from differences, since
    |x|^2 - 2xs + |s|^2 loses every digit on data that lies far from the origin."""
    cdef vf sums[TASK_ROWS][2]
    cdef vf value, support
    cdef Py_ssize_t feature
    cdef int row, half
    for row in range(rows):
        sums[row][0] = sums[row][1] = splat(0)
    for feature in range(x.shape[1]):
        for row in range(rows):
            value = splat(first_row[row * x.strides[0] + feature * x.strides[1]])
            for half in range(2):
                support = load(vectors + feature * PANEL + half * LANES)
                sums[row][half] += (value - support) * (value - support) if radial else value * support
    for row in range(rows):
        for half in range(2):
            store(results + row * stride + half * LANES, sums[row][half])


cdef inline vf power(vf base, int64_t exponent) noexcept nogil:
    cdef vf result = splat(1)
    while exponent:
        if exponent & 1:
            result = result * base
        base = base * base
        exponent >>= 1
    return result


cdef void fill_similarities(const Call* call, Py_ssize_t first, Py_ssize_t rows, float* results,
                            Py_ssize_t stride) noexcept nogil:
    cdef const Operand* x = &call.operands[ROWS]
    cdef const float* first_row = <const float*>x.data + first * x.strides[0]
    cdef const float* vectors
    cdef int64_t kind = call.parameters[0]
    cdef vf gamma = splat(real_parameter(call, 1)), constant = splat(real_parameter(call, 2)), value
    cdef Py_ssize_t index, at, row
    for index in range(stride // (2 * LANES)):
        at = index * 2 * LANES
        vectors = <const float*>call.operands[VECTORS].data + at // PANEL * PANEL * x.shape[1] + at % PANEL
        if rows == TASK_ROWS:
            compare(x, first_row, vectors, results + at, stride, TASK_ROWS, kind == RBF)
        else:
            for row in range(rows):
                compare(x, first_row + row * x.strides[0], vectors, results + row * stride + at, stride, 1, kind == RBF)
    for index in range(rows * stride // LANES):
        value = load(results + index * LANES)
        if kind == RBF:
            value = exp(-gamma * value)
        elif kind == POLY:
            value = power(gamma * value + constant, call.parameters[3])
        elif kind == SIGMOID:
            value = tanh(gamma * value + constant)
        store(results + index * LANES, value)


cdef inline vf weigh(const float* values, const float* weights, Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    cdef vf sums = splat(0)
    while begin + LANES <= end:
        sums += load(values + begin) * load(weights + begin)
        begin += LANES
    return sums + load_part(values + begin, end - begin) * load_part(weights + begin, end - begin)


cdef Failure run_decide(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef int64_t[::1] starts = int64s(&call.operands[STARTS])
    cdef float[::1] rho = floats(&call.operands[RHO]), decisions = floats(call.outputs)
    cdef const float* weights = <const float*>call.operands[COEFFICIENTS].data
    cdef const float* values
    cdef Py_ssize_t vectors = call.operands[COEFFICIENTS].shape[1], stride = call.operands[VECTORS].shape[0] * PANEL
    cdef Py_ssize_t classes = starts.shape[0] - 1, task, rows, row, first, second, pair, at
    for first in range(classes):
        if not 0 <= starts[first] <= starts[first + 1] <= vectors:
            return mismatch()
    for task in range(begin, end):
        rows = min(<Py_ssize_t>TASK_ROWS, call.outputs.shape[0] - task * TASK_ROWS)
        fill_similarities(call, task * TASK_ROWS, rows, <float*>scratch, stride)
        for row in range(rows):
            values, at, pair = <float*>scratch + row * stride, (task * TASK_ROWS + row) * rho.shape[0], 0
            if classes == 1:
                decisions[at] = rho[0] + sum_lanes(weigh(values, weights, starts[0], starts[1]))
            for first in range(classes):
                for second in range(first + 1, classes):
                    decisions[at + pair] = rho[pair] + sum_lanes(
                        weigh(values, weights + (second - 1) * vectors, starts[first], starts[first + 1])
                        + weigh(values, weights + first * vectors, starts[second], starts[second + 1]))
                    pair += 1
    return NULL


cdef bint holds_pairs(const Call* call, Py_ssize_t classes) noexcept nogil:
    return (2 <= classes < 1 << 24 and call.operands.shape[1] == classes * (classes - 1) // 2
            and call.outputs.shape[0] == call.operands.shape[0])


cdef Failure prepare_vote(Call* call) noexcept nogil:
    if not holds_pairs(call, call.operands[1].size) or call.outputs.type != call.operands[1].type:
        return mismatch()
    call.tasks, call.scratch_bytes = call.outputs.size, call.operands[1].size * sizeof(int)
    return NULL


cdef Failure run_vote(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef float[::1] decisions = floats(call.operands)
    cdef int64_t[::1] labels = int64s(&call.operands[1]), chosen = int64s(call.outputs)
    cdef Py_ssize_t classes = labels.shape[0], at = begin * call.operands.shape[1], row, first, second, best
    cdef int* votes = <int*>scratch
    for row in range(begin, end):
        best = 0
        for first in range(classes):
            votes[first] = 0
        for first in range(classes):
            for second in range(first + 1, classes):
                votes[first if decisions[at] > 0 else second] += 1
                at += 1
            best = first if votes[first] > votes[best] else best
        chosen[row] = labels[best]
    return NULL


cdef Failure prepare_couple(Call* call) noexcept nogil:
    """The second and third inputs are the slope and intercept of each pair's fitted sigmoid."""
    cdef Py_ssize_t classes = call.outputs.shape[1], pairs = call.operands.shape[1]
    if not holds_pairs(call, classes) or call.operands[1].size != pairs or call.operands[2].size != pairs:
        return mismatch()
    call.tasks, call.scratch_bytes = call.outputs.shape[0], (classes + 2) * classes * sizeof(double)
    call.nanoseconds = 20 + 40.0 * call.operands.size
    return NULL


cdef void minimise(const double* q, double* p, double* qp, Py_ssize_t classes) noexcept nogil:
    """Finds the probabilities p that minimise p'Qp (Wu, Lin and Weng's second method), stopping where libsvm does."""
    cdef Py_ssize_t i, j
    cdef double pqp, error, change, shrink
    for i in range(classes):
        p[i] = 1.0 / classes
    for _ in range(max(100, classes)):
        pqp = error = 0
        for i in range(classes):
            qp[i] = 0
            for j in range(classes):
                qp[i] += q[i * classes + j] * p[j]
            pqp += p[i] * qp[i]
        for i in range(classes):
            error = max(error, math.fabs(qp[i] - pqp))
        if error < 0.005 / classes:
            return
        for i in range(classes):
            change = (pqp - qp[i]) / q[i * classes + i]
            shrink = 1 / (1 + change)
            p[i] += change
            pqp = (pqp + change * (change * q[i * classes + i] + 2 * qp[i])) * shrink * shrink
            for j in range(classes):
                qp[j] = (qp[j] + change * q[i * classes + j]) * shrink
                p[j] *= shrink


cdef Failure run_couple(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef float[::1] decisions = floats(call.operands), probabilities = floats(call.outputs)
    cdef float[::1] slopes = floats(&call.operands[1]), intercepts = floats(&call.operands[2])
    cdef Py_ssize_t classes = call.outputs.shape[1], row, i, j, pair
    cdef double* q = <double*>scratch
    cdef double* p = q + classes * classes
    cdef double wins
    for row in range(begin, end):
        pair = 0
        for i in range(classes):
            q[i * classes + i] = 0
        for i in range(classes):
            for j in range(i + 1, classes):
                wins = 1 / (1 + math.exp(decisions[row * slopes.shape[0] + pair] * slopes[pair] + intercepts[pair]))
                wins = min(max(wins, 1e-7), 1 - 1e-7)
                q[i * classes + i] += (1 - wins) * (1 - wins)
                q[j * classes + j] += wins * wins
                q[i * classes + j] = q[j * classes + i] = -wins * (1 - wins)
                pair += 1
        minimise(q, p, p + classes, classes)
        for i in range(classes):
            probabilities[row * classes + i] = <float>p[i]
    return NULL


register("svm.decide", prepare_decide, run_decide, 0,
         "float32:strided:2 float32:dense:3 float32:dense:2 int64:dense:1 float32:dense:1 -> float32:dense:2", 4, True)
register("svm.vote", prepare_vote, run_vote, 0, "float32:dense:2 int64|string:dense:1 -> int64|string:dense:1")
register("svm.couple", prepare_couple, run_couple, 0, "float32:dense:2 same:dense:1 same:dense:1 -> same:dense:2")
