"""The last step of a classical model: its post-transform, and for a classifier the best label."""
from libc cimport math
from libc.stdint cimport int64_t
from libc.string cimport memmove

from bbrt._kernels cimport Contract, declare, rule
cimport bbrt.kernels.base.maths as maths
from bbrt.kernels.base.kernel cimport (
    FLOAT32, Call, Failure, Operand, ceiling_divide, floats, int64s, mismatch, same_shape,
)
from bbrt.kernels.base.simd cimport LANES, load_part, store_part


cdef enum:
    NONE, SOFTMAX, LOGISTIC, SOFTMAX_ZERO, PROBIT

TRANSFORMS = {"NONE": NONE, "SOFTMAX": SOFTMAX, "LOGISTIC": LOGISTIC, "SOFTMAX_ZERO": SOFTMAX_ZERO, "PROBIT": PROBIT}

cdef enum:
    TASK_ROWS = 64  # rows are short, so many go through each pass together, to fill its vectors

cdef struct TransformParameters:
    int64_t transform

cdef struct ClassifyInputs:
    Operand scores, labels

cdef struct ClassifyOutputs:
    Operand chosen, scores

cdef struct ClassifyParameters:
    int64_t transform
    double total  # one score `s` for two labels stands for the pair (total - s, s)

ctypedef fused real:
    float
    double


cdef inline void exponentiate(real* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t index, lanes
    if real is float:
        for index in range(ceiling_divide(count, LANES)):
            lanes = min(<Py_ssize_t>LANES, count - index * LANES)
            store_part(values + index * LANES, maths.exp(load_part(values + index * LANES, lanes)), lanes)
    else:
        for index in range(count):
            values[index] = math.exp(values[index])


cdef double probit(double probability) noexcept nogil:
    """Winitzki's approximation, within 0.2%: the one that ONNX's reference and other runtimes agree on."""
    cdef double centred = 2 * probability - 1
    cdef double logarithm = math.log((1 - centred) * (1 + centred))
    cdef double middle = 2 / (math.M_PI * 0.147) + logarithm / 2
    return math.copysign(math.sqrt(2 * (math.sqrt(middle * middle - logarithm / 0.147) - middle)), centred)


cdef void softmax(real* values, Py_ssize_t rows, Py_ssize_t width, bint keeps_zeros) noexcept nogil:
    cdef Py_ssize_t row, index
    cdef real largest, total
    for row in range(rows):
        largest = -math.INFINITY
        for index in range(row * width, (row + 1) * width):
            if keeps_zeros and math.fabs(values[index]) <= 1e-7:
                values[index] = -math.INFINITY
            largest = max(largest, values[index])
        if keeps_zeros and largest == -math.INFINITY:
            largest = 0
        for index in range(row * width, (row + 1) * width):
            values[index] -= largest
    exponentiate(values, rows * width)
    for row in range(rows):
        total = 0
        for index in range(row * width, (row + 1) * width):
            total += values[index]
        for index in range(row * width, (row + 1) * width):
            values[index] = values[index] / total if total != 0 else <real>1 / width


cdef void transform(real* values, Py_ssize_t rows, Py_ssize_t width, int64_t kind) noexcept nogil:
    cdef Py_ssize_t index
    if kind == LOGISTIC:
        for index in range(rows * width):
            values[index] = -values[index]
        exponentiate(values, rows * width)
        for index in range(rows * width):
            values[index] = <real>1 / (<real>1 + values[index])
    elif kind == PROBIT:
        for index in range(rows * width):
            values[index] = <real>probit(values[index])
    elif kind != NONE:
        softmax(values, rows, width, kind == SOFTMAX_ZERO)


cdef Failure plan_rows(Call* call, const Operand* scores, int64_t kind) noexcept nogil:
    call.tasks = ceiling_divide(scores.shape[0], TASK_ROWS) if scores.size else 0
    call.nanoseconds = 20 + 2.0 * scores.size
    return NULL if NONE <= kind <= PROBIT else mismatch()


cdef Failure prepare_transform(Call* call) noexcept nogil:
    cdef const TransformParameters* parameters = <TransformParameters*>call.parameters
    if not same_shape(call.operands, call.outputs):
        return mismatch()
    return plan_rows(call, call.operands, parameters.transform)


cdef Failure run_transform(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const TransformParameters* parameters = <TransformParameters*>call.parameters
    cdef Py_ssize_t width = call.outputs.shape[1], row_bytes = width * call.outputs.itemsize, task, rows
    cdef char* values
    for task in range(begin, end):
        rows = min(<Py_ssize_t>TASK_ROWS, call.outputs.shape[0] - task * TASK_ROWS)
        values = call.outputs.data + task * TASK_ROWS * row_bytes
        memmove(values, call.operands.data + task * TASK_ROWS * row_bytes, rows * row_bytes)
        if call.outputs.type == FLOAT32:
            transform(<float*>values, rows, width, parameters.transform)
        else:
            transform(<double*>values, rows, width, parameters.transform)
    return NULL


cdef Failure prepare_classify(Call* call) noexcept nogil:
    cdef const ClassifyInputs* inputs = <ClassifyInputs*>call.operands
    cdef const ClassifyOutputs* outputs = <ClassifyOutputs*>call.outputs
    cdef const ClassifyParameters* parameters = <ClassifyParameters*>call.parameters
    cdef Py_ssize_t rows = inputs.scores.shape[0], width = inputs.scores.shape[1], classes = inputs.labels.size
    if (classes == 0 or width != classes and (width != 1 or classes != 2) or outputs.chosen.size != rows
            or outputs.chosen.type != inputs.labels.type or outputs.scores.shape[0] != rows
            or outputs.scores.shape[1] != classes):
        return mismatch()
    return plan_rows(call, &inputs.scores, parameters.transform)


cdef Failure run_classify(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const ClassifyInputs* inputs = <ClassifyInputs*>call.operands
    cdef const ClassifyOutputs* outputs = <ClassifyOutputs*>call.outputs
    cdef const ClassifyParameters* parameters = <ClassifyParameters*>call.parameters
    cdef float[::1] raw = floats(&inputs.scores), scores = floats(&outputs.scores)
    cdef int64_t[::1] labels = int64s(&inputs.labels), chosen = int64s(&outputs.chosen)
    cdef Py_ssize_t width = inputs.scores.shape[1], classes = labels.shape[0], task, first, last, row, index, best
    cdef float total = <float>parameters.total, score, largest
    for task in range(begin, end):
        first, last = task * TASK_ROWS, min((task + 1) * TASK_ROWS, chosen.shape[0])
        if width != classes:
            for row in range(first, last):
                score = raw[row]
                scores[2 * row], scores[2 * row + 1] = total - score, score
                chosen[row] = labels[<Py_ssize_t>(score + score > total)]
        else:
            for row in range(first, last):
                best, largest = 0, raw[row * width]
                for index in range(width):
                    score = scores[row * width + index] = raw[row * width + index]
                    best = index if score > largest else best
                    largest = max(largest, score)
                chosen[row] = labels[best]
        transform(&scores[first * classes], last - first, classes, parameters.transform)
    return NULL


cdef TransformParameters TRANSFORM_PARAMETERS
declare("scores.transform", prepare_transform, run_transform, 0,
        Contract(inputs="float32|float64:dense:2", outputs="same:dense:2", parameters=TRANSFORM_PARAMETERS))

cdef ClassifyInputs CLASSIFY_INPUTS
cdef ClassifyOutputs CLASSIFY_OUTPUTS
cdef ClassifyParameters CLASSIFY_PARAMETERS
declare("scores.classify", prepare_classify, run_classify, 0, Contract(
    inputs=[rule(CLASSIFY_INPUTS.scores, "float32:dense:2"), rule(CLASSIFY_INPUTS.labels, "int64|string:dense:1")],
    outputs=[rule(CLASSIFY_OUTPUTS.chosen, "int64|string:dense:1"), rule(CLASSIFY_OUTPUTS.scores, "float32:dense:2")],
    parameters=CLASSIFY_PARAMETERS))
