"""Support vector machines, in libsvm's terms: one decision per pair of classes, then votes or probabilities."""
from libc cimport math
from libc.stdint cimport int64_t

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport Call, Failure, Operand, ceiling_divide, floats, int64s, mismatch
from bbrt.kernels.base.maths cimport exp, tanh
from bbrt.kernels.base.simd cimport LANES, load, load_part, splat, store, sum_lanes, vf


cdef enum:
    LINEAR, POLY, RBF, SIGMOID

KERNEL_TYPES = {"LINEAR": LINEAR, "POLY": POLY, "RBF": RBF, "SIGMOID": SIGMOID}

cpdef enum:
    PANEL = 32  # support vectors in a panel: two of the widest vectors, which `compare` takes at once

cdef enum:
    TASK_ROWS = 4  # by two vectors is eight sums, which fit the registers and hide a multiply-add's latency

cdef struct DecideInputs:
    Operand rows
    Operand vectors  # [panel, feature, PANEL]
    Operand coefficients
    Operand starts   # of each class's range of support vectors, and the end of the last. One class means regression.
    Operand rho

cdef struct Parameters:
    int64_t kernel_type
    double gamma, constant
    int64_t degree

cdef struct VoteInputs:
    Operand decisions, labels

cdef struct CoupleInputs:
    Operand decisions
    Operand slopes, intercepts  # of each pair's fitted sigmoid


cdef Failure prepare_decide(Call* call) noexcept nogil:
    cdef const DecideInputs* inputs = <DecideInputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef Py_ssize_t rows = inputs.rows.shape[0], classes = inputs.starts.size - 1
    cdef Py_ssize_t vectors = inputs.coefficients.shape[1]
    if (not 1 <= classes < 1 << 24 or inputs.vectors.shape[0] != ceiling_divide(vectors, PANEL)
            or inputs.vectors.shape[1] != inputs.rows.shape[1] or inputs.vectors.shape[2] != PANEL
            or inputs.coefficients.shape[0] != max(classes - 1, 1) or not LINEAR <= parameters.kernel_type <= SIGMOID
            or inputs.rho.size != max(classes * (classes - 1) // 2, 1) or parameters.degree < 0
            or call.outputs.shape[0] != rows or call.outputs.shape[1] != inputs.rho.size):
        return mismatch()
    call.tasks = ceiling_divide(rows, TASK_ROWS)
    call.scratch_bytes = TASK_ROWS * inputs.vectors.shape[0] * PANEL * sizeof(float)
    call.flops = 3.0 * rows * vectors * (inputs.rows.shape[1] + classes + 8)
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
    cdef const DecideInputs* inputs = <DecideInputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef const Operand* x = &inputs.rows
    cdef const float* first_row = <const float*>x.data + first * x.strides[0]
    cdef const float* vectors
    cdef int64_t kind = parameters.kernel_type
    cdef vf gamma = splat(parameters.gamma), constant = splat(parameters.constant), value
    cdef Py_ssize_t index, at, row
    for index in range(stride // (2 * LANES)):
        at = index * 2 * LANES
        vectors = <const float*>inputs.vectors.data + at // PANEL * PANEL * x.shape[1] + at % PANEL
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
            value = power(gamma * value + constant, parameters.degree)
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
    cdef const DecideInputs* inputs = <DecideInputs*>call.operands
    cdef int64_t[::1] starts = int64s(&inputs.starts)
    cdef float[::1] rho = floats(&inputs.rho), decisions = floats(call.outputs)
    cdef const float* weights = <const float*>inputs.coefficients.data
    cdef const float* values
    cdef Py_ssize_t vectors = inputs.coefficients.shape[1], stride = inputs.vectors.shape[0] * PANEL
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


cdef bint holds_pairs(const Operand* decisions, const Operand* y, Py_ssize_t classes) noexcept nogil:
    return (2 <= classes < 1 << 24 and decisions.shape[1] == classes * (classes - 1) // 2
            and y.shape[0] == decisions.shape[0])


cdef Failure prepare_vote(Call* call) noexcept nogil:
    cdef const VoteInputs* inputs = <VoteInputs*>call.operands
    if not holds_pairs(&inputs.decisions, call.outputs, inputs.labels.size) or call.outputs.type != inputs.labels.type:
        return mismatch()
    call.tasks, call.scratch_bytes = call.outputs.size, inputs.labels.size * sizeof(int)
    return NULL


cdef Failure run_vote(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const VoteInputs* inputs = <VoteInputs*>call.operands
    cdef float[::1] decisions = floats(&inputs.decisions)
    cdef int64_t[::1] labels = int64s(&inputs.labels), chosen = int64s(call.outputs)
    cdef Py_ssize_t classes = labels.shape[0], at = begin * inputs.decisions.shape[1], row, first, second, best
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
    cdef const CoupleInputs* inputs = <CoupleInputs*>call.operands
    cdef Py_ssize_t classes = call.outputs.shape[1], pairs = inputs.decisions.shape[1]
    if (not holds_pairs(&inputs.decisions, call.outputs, classes)
            or inputs.slopes.size != pairs or inputs.intercepts.size != pairs):
        return mismatch()
    call.tasks, call.scratch_bytes = call.outputs.shape[0], (classes + 2) * classes * sizeof(double)
    call.nanoseconds = 20 + 40.0 * inputs.decisions.size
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
    cdef const CoupleInputs* inputs = <CoupleInputs*>call.operands
    cdef float[::1] decisions = floats(&inputs.decisions), probabilities = floats(call.outputs)
    cdef float[::1] slopes = floats(&inputs.slopes), intercepts = floats(&inputs.intercepts)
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


cdef DecideInputs DECIDE_INPUTS
cdef Parameters PARAMETERS
declare("svm.decide", prepare_decide, run_decide, 0, Contract(
    inputs=[rule(DECIDE_INPUTS.rows, "float32:strided:2"), rule(DECIDE_INPUTS.vectors, "float32:dense:3"),
            rule(DECIDE_INPUTS.coefficients, "float32:dense:2"), rule(DECIDE_INPUTS.starts, "int64:dense:1"),
            rule(DECIDE_INPUTS.rho, "float32:dense:1")],
    outputs="float32:dense:2", parameters=PARAMETERS))

cdef VoteInputs VOTE_INPUTS
declare("svm.vote", prepare_vote, run_vote, 0, Contract(
    inputs=[rule(VOTE_INPUTS.decisions, "float32:dense:2"), rule(VOTE_INPUTS.labels, "int64|string:dense:1")],
    outputs="int64|string:dense:1"))

cdef CoupleInputs COUPLE_INPUTS
declare("svm.couple", prepare_couple, run_couple, 0, Contract(
    inputs=[rule(COUPLE_INPUTS.decisions, "float32:dense:2"), rule(COUPLE_INPUTS.slopes, "same:dense:1"),
            rule(COUPLE_INPUTS.intercepts, "same:dense:1")],
    outputs="same:dense:2"))
