"""Pads, or with negative amounts crops first.

The result is written line by line. A line is a row of cells, and a cell is all the last axes that are left alone, so
a channels-last image moves whole pixels.
"""
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memmove

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport MAX_RANK, REPEATED, Call, Failure, Operand, ceiling_divide, mismatch
from bbrt.kernels.tensors.movement cimport copy_matrix


cdef enum:
    CONSTANT, REFLECT, EDGE, WRAP

MODES = {"constant": CONSTANT, "reflect": REFLECT, "edge": EDGE, "wrap": WRAP}

cdef enum:
    TASK_ELEMENTS = 8192  # a few microseconds of work, which repays finding where a task starts

cdef struct Inputs:
    Operand x, fill

cdef struct Parameters:
    int64_t mode, axis_count
    int64_t before[REPEATED]  # each axis's amount; the output's size gives the one after it

cdef struct Axis:
    Py_ssize_t size    # of the result
    Py_ssize_t before  # where in the result the kept part starts
    Py_ssize_t kept
    Py_ssize_t stride  # of the source

cdef struct Padding:
    int mode
    int rank  # the last axis runs along a line
    Axis axes[MAX_RANK]
    Py_ssize_t start  # of the kept part, in the source
    Py_ssize_t cell
    Py_ssize_t cell_step
    Py_ssize_t lines
    Py_ssize_t task_lines
    Py_ssize_t task_cells
    Py_ssize_t pieces  # of each line


cdef inline bint is_unchanged(const Axis* axis) noexcept nogil:
    return axis.kept == axis.size


cdef inline Py_ssize_t source_of(const Axis* axis, Py_ssize_t position, int mode) noexcept nogil:
    """The position in the kept part that gives this one of the result, or -1 for the constant."""
    cdef Py_ssize_t period = axis.kept if mode == WRAP else 2 * axis.kept - 2
    position -= axis.before
    if 0 <= position < axis.kept:
        return position
    if mode == CONSTANT:
        return -1
    if mode == EDGE or axis.kept == 1:
        return 0 if position < 0 else axis.kept - 1
    if not -period <= position < period:
        position %= period
    position += period if position < 0 else 0
    return position if position < axis.kept else period - position


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef Padding* plan = <Padding*>call.plan
    cdef const Operand* source = &inputs.x
    cdef Axis* axis
    cdef int64_t before, cropped
    cdef int number
    if (source.rank != call.outputs.rank or source.rank == 0 or parameters.axis_count != source.rank
            or inputs.fill.size != 1 or not CONSTANT <= parameters.mode <= WRAP):
        return mismatch()
    if call.outputs.size == 0:
        call.tasks = 0
        return NULL
    plan.mode, plan.rank, plan.start = parameters.mode, source.rank, 0
    for number in range(source.rank):
        axis, before = &plan.axes[number], parameters.before[number]
        cropped = -max(min(before, 0), -source.shape[number])
        axis.size, axis.stride = call.outputs.shape[number], source.strides[number]
        axis.before = min(max(before, 0), axis.size)
        axis.kept = min(source.shape[number] - cropped, axis.size - axis.before)
        plan.start += cropped * axis.stride
        if axis.kept == 0 and plan.mode != CONSTANT:
            return "an empty axis can only be padded with a constant"
    plan.cell = plan.cell_step = 1
    while plan.rank > 1 and is_unchanged(&plan.axes[plan.rank - 1]):
        axis = &plan.axes[plan.rank - 1]
        if plan.cell == 1:
            plan.cell_step = axis.stride if axis.size > 1 else 1
        elif axis.size > 1 and axis.stride != plan.cell * plan.cell_step:
            break
        plan.cell *= axis.size
        plan.rank -= 1
    axis = &plan.axes[plan.rank - 1]
    plan.lines = call.outputs.size // (axis.size * plan.cell)
    plan.task_cells = ceiling_divide(TASK_ELEMENTS, plan.cell)
    plan.task_lines = max(1, plan.task_cells // axis.size)
    plan.pieces = ceiling_divide(axis.size, plan.task_cells)
    call.tasks = ceiling_divide(plan.lines, plan.task_lines) * plan.pieces
    call.nanoseconds = 20 + 10 * plan.lines + call.traffic / 50
    return NULL


cdef inline void copy_element(char* target, const char* source, int itemsize) noexcept nogil:
    if itemsize == 4:  # one move, and no call
        memcpy(target, source, 4)
    else:
        memcpy(target, source, itemsize)


cdef inline void fill(const Call* call, char* target, Py_ssize_t count) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef int itemsize = call.outputs.itemsize
    cdef Py_ssize_t position
    if count >= 8:
        copy_matrix(target, 0, 1, inputs.fill.data, 0, 0, 1, count, itemsize)
        return
    for position in range(count):
        copy_element(target + position * itemsize, inputs.fill.data, itemsize)


cdef inline void write_border(const Padding* plan, const Call* call, char* line, const char* source, Py_ssize_t begin,
                              Py_ssize_t end) noexcept nogil:
    cdef const Axis* axis = &plan.axes[plan.rank - 1]
    cdef int itemsize = call.outputs.itemsize
    cdef Py_ssize_t position
    cdef const char* cell
    if plan.mode == CONSTANT:
        fill(call, line + begin * plan.cell * itemsize, (end - begin) * plan.cell)
        return
    for position in range(begin, end):
        cell = source + source_of(axis, position, plan.mode) * axis.stride * itemsize
        if plan.cell == 1:
            copy_element(line + position * itemsize, cell, itemsize)
        else:
            copy_matrix(line + position * plan.cell * itemsize, 0, 1, cell, 0, plan.cell_step, 1, plan.cell, itemsize)


cdef void write_line(const Padding* plan, const Call* call, char* line, const Py_ssize_t* index, Py_ssize_t begin,
                     Py_ssize_t end) noexcept nogil:
    """Writes the cells from `begin` to `end` of the line at `index`."""
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Axis* axis = &plan.axes[plan.rank - 1]
    cdef int number, itemsize = call.outputs.itemsize
    cdef const char* source = inputs.x.data + plan.start * itemsize
    cdef Py_ssize_t position, low = min(max(begin, axis.before), end)
    cdef Py_ssize_t high = max(min(end, axis.before + axis.kept), low)
    for number in range(plan.rank - 1):
        position = source_of(&plan.axes[number], index[number], plan.mode)
        if position < 0:
            fill(call, line + begin * plan.cell * itemsize, (end - begin) * plan.cell)
            return
        source += position * plan.axes[number].stride * itemsize
    write_border(plan, call, line, source, begin, low)
    write_border(plan, call, line, source, high, end)
    line += low * plan.cell * itemsize
    source += (low - axis.before) * axis.stride * itemsize
    if high > low and plan.cell_step == 1 and axis.stride == plan.cell:
        memmove(line, source, (high - low) * plan.cell * itemsize)  # they overlap only in a damaged op list
    elif high > low:
        copy_matrix(line, plan.cell, 1, source, axis.stride, plan.cell_step, high - low, plan.cell, itemsize)


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Padding* plan = <Padding*>call.plan
    cdef Py_ssize_t cells = plan.axes[plan.rank - 1].size, task, first_line, first_cell, line
    cdef Py_ssize_t index[MAX_RANK]
    cdef int number
    for task in range(begin, end):
        first_line, first_cell = task // plan.pieces * plan.task_lines, task % plan.pieces * plan.task_cells
        line = first_line
        for number in range(plan.rank - 2, -1, -1):
            line, index[number] = line // plan.axes[number].size, line % plan.axes[number].size
        for line in range(first_line, min(first_line + plan.task_lines, plan.lines)):
            write_line(plan, call, call.outputs.data + line * cells * plan.cell * call.outputs.itemsize, index,
                       first_cell, min(first_cell + plan.task_cells, cells))
            for number in range(plan.rank - 2, -1, -1):
                index[number] += 1
                if index[number] < plan.axes[number].size:
                    break
                index[number] = 0
    return NULL


cdef Inputs INPUTS
cdef Parameters PARAMETERS
declare("padding.pad", prepare, run, sizeof(Padding), Contract(
    inputs=[rule(INPUTS.x, "any:strided"), rule(INPUTS.fill, "same:strided")],
    outputs="same:dense", parameters=PARAMETERS))
