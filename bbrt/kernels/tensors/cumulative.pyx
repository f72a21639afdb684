"""Running totals along an axis.

Floats accumulate in float64, so that long sums stay accurate.
"""
from cython cimport floating
from libc.math cimport INFINITY, exp, fabs, log1p
from libc.stdint cimport int64_t

from bbrt._kernels cimport Contract, declare
from bbrt.kernels.base.kernel cimport (
    FLOAT32, FLOAT64, INT64, Call, Failure, borrow, ceiling_divide, mismatch, same_shape,
)


cdef enum:
    SUM, PRODUCT, LOG_SUM_EXP

OPERATIONS = {"sum": SUM, "product": PRODUCT, "log_sum_exp": LOG_SUM_EXP}

cdef enum:
    COLUMNS = 256  # totals that advance together, when later axes lie side by side: 2 KB, on the stack
    ROWS = 4       # and along the last axis, where they hide each other's latency

ctypedef fused number:
    float
    double
    int64_t

ctypedef fused total:
    double
    int64_t

cdef struct Parameters:
    int64_t axis, operation, exclusive, reverse

cdef struct Scan:
    Py_ssize_t outer
    Py_ssize_t length
    Py_ssize_t inner


cdef inline double log_add_exp(double a, double b) noexcept nogil:
    if a == b:  # also for two infinities, whose difference is NaN
        return a + log1p(1)
    return max(a, b) + log1p(exp(-fabs(a - b)))


cdef inline total combine(total a, total b, int operation) noexcept nogil:
    if total is double:
        if operation == LOG_SUM_EXP:
            return log_add_exp(a, b)
    return a + b if operation == SUM else a * b


cdef inline void scan_lanes(const Call* call, number* target_data, total identity, int operation, Py_ssize_t position,
                            Py_ssize_t step, Py_ssize_t lanes, Py_ssize_t lane_stride) noexcept nogil:
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef number[::1] source = borrow(<number*>call.operands.data, call.operands.size)
    cdef number[::1] target = borrow(target_data, call.outputs.size)
    cdef Py_ssize_t lane, length = (<Scan*>call.plan).length, lead = 0
    cdef total totals[COLUMNS]
    if parameters.reverse:
        position, step = position + (length - 1) * step, -step
    for lane in range(lanes):
        totals[lane] = identity
    if parameters.exclusive:
        length, lead = length - 1, step
        for lane in range(lanes):
            target[position + lane * lane_stride] = <number>identity
    for _ in range(length):
        for lane in range(lanes):
            totals[lane] = combine(totals[lane], <total>source[position + lane * lane_stride], operation)
            target[position + lead + lane * lane_stride] = <number>totals[lane]
        position += step


cdef inline void scan_task(const Call* call, number* target, total identity, int operation,
                           Py_ssize_t task) noexcept nogil:
    """Inlined with a constant `operation`."""
    cdef const Scan* plan = <Scan*>call.plan
    cdef Py_ssize_t bands = ceiling_divide(plan.inner, COLUMNS), column = task % bands * COLUMNS, row
    if plan.inner > 1:
        scan_lanes(call, target, identity, operation, task // bands * plan.length * plan.inner + column, plan.inner,
                   min(<Py_ssize_t>COLUMNS, plan.inner - column), 1)
    elif (task + 1) * ROWS <= plan.outer:
        scan_lanes(call, target, identity, operation, task * ROWS * plan.length, 1, ROWS, plan.length)
    else:
        for row in range(task * ROWS, plan.outer):
            scan_lanes(call, target, identity, operation, row * plan.length, 1, 1, 0)


cdef void scan_floats(const Call* call, floating* target, Py_ssize_t task) noexcept nogil:
    cdef const Parameters* parameters = <Parameters*>call.parameters
    if parameters.operation == SUM:
        scan_task(call, target, <double>0, SUM, task)
    elif parameters.operation == PRODUCT:
        scan_task(call, target, <double>1, PRODUCT, task)
    else:
        scan_task(call, target, <double>-INFINITY, LOG_SUM_EXP, task)


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef Scan* plan = <Scan*>call.plan
    cdef int64_t axis = parameters.axis, operation = parameters.operation
    cdef int later
    if (not same_shape(call.operands, call.outputs) or not 0 <= axis < call.outputs.rank
            or not SUM <= operation <= (PRODUCT if call.outputs.type == INT64 else LOG_SUM_EXP)):
        return mismatch()
    if call.outputs.size == 0:
        call.tasks = 0
        return NULL
    plan.length, plan.inner = call.outputs.shape[axis], 1
    for later in range(axis + 1, call.outputs.rank):
        plan.inner *= call.outputs.shape[later]
    plan.outer = call.outputs.size // (plan.length * plan.inner)
    if plan.inner > 1:
        call.tasks = plan.outer * ceiling_divide(plan.inner, COLUMNS)
    else:
        call.tasks = ceiling_divide(plan.outer, ROWS)
    call.nanoseconds = 20 + call.outputs.size * (20.0 if operation == LOG_SUM_EXP else 0.5)
    return NULL


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef Py_ssize_t task
    for task in range(begin, end):
        if call.outputs.type == FLOAT32:
            scan_floats(call, <float*>call.outputs.data, task)
        elif call.outputs.type == FLOAT64:
            scan_floats(call, <double*>call.outputs.data, task)
        elif parameters.operation == SUM:
            scan_task(call, <int64_t*>call.outputs.data, <int64_t>0, SUM, task)
        else:
            scan_task(call, <int64_t*>call.outputs.data, <int64_t>1, PRODUCT, task)
    return NULL


cdef Parameters PARAMETERS
declare("cumulative.scan", prepare, run, sizeof(Scan),
        Contract(inputs="float32|float64|int64:dense", outputs="same:dense", parameters=PARAMETERS))
