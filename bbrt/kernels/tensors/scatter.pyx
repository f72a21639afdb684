"""Copies a table and writes updates into it, at places given as for a gather.

Updates apply in order on one thread, so repeated indices always give the same result.
"""
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memmove

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.tensors.gather cimport Batch, Lookup, next_batch, plan_lookup
from bbrt.kernels.base.kernel cimport (
    FLOAT32, FLOAT64, INT32, INT64, REPEATED, UINT64, Call, Failure, Operand, borrow, locate, mismatch, same_shape,
)
from bbrt.kernels.tensors.movement cimport copy_matrix


cdef enum:
    REPLACE, ADD, MULTIPLY, MAXIMUM, MINIMUM

REDUCTIONS = {"none": REPLACE, "add": ADD, "mul": MULTIPLY, "max": MAXIMUM, "min": MINIMUM}

cdef struct Inputs:
    Operand table, indices, updates

cdef struct Parameters:
    int64_t reduction, axis_count
    int64_t follows[REPEATED]

ctypedef fused number:
    float
    double
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t


cdef inline number combine(number old, number new, int reduction) noexcept nogil:
    if reduction == REPLACE:
        return new
    if reduction == ADD:
        return old + new
    if reduction == MULTIPLY:
        return old * new
    if number is float or number is double:
        old = new if new != new else old  # a NaN on either side stays
    if reduction == MAXIMUM:
        return new if new > old else old
    return new if new < old else old


cdef inline void apply(number* table_data, const Lookup* lookup, const Call* call, const Batch* batch,
                       int reduction) noexcept nogil:
    """Inlined with a constant `reduction`."""
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef number[::1] table = borrow(table_data, call.outputs.span)
    cdef number[::1] updates = borrow(<number*>inputs.updates.data, inputs.updates.span)
    cdef Py_ssize_t run = lookup.run, table_step = lookup.table_step, item_step = lookup.item_step
    cdef Py_ssize_t place, position, target, source
    for place in range(batch.count):
        target, source = batch.found[place], batch.first_item + place * lookup.item_stride
        if run == 1:
            table[target] = combine(table[target], updates[source], reduction)
            continue
        for position in range(run):
            table[target + position * table_step] = combine(
                table[target + position * table_step], updates[source + position * item_step], reduction)


cdef inline void reduce(number* table, const Lookup* lookup, const Call* call, const Batch* batch,
                        int reduction) noexcept nogil:
    if reduction == ADD:
        apply(table, lookup, call, batch, ADD)
    elif reduction == MULTIPLY:
        apply(table, lookup, call, batch, MULTIPLY)
    elif reduction == MAXIMUM:
        apply(table, lookup, call, batch, MAXIMUM)
    else:
        apply(table, lookup, call, batch, MINIMUM)


cdef void replace(const Lookup* lookup, const Call* call, const Batch* batch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef int itemsize = call.outputs.itemsize
    cdef char* table = call.outputs.data
    cdef Py_ssize_t place
    if lookup.run >= 8 or itemsize > 8:
        for place in range(batch.count):
            copy_matrix(table + batch.found[place] * itemsize, 0, lookup.table_step,
                        inputs.updates.data + (batch.first_item + place * lookup.item_stride) * itemsize, 0,
                        lookup.item_step, 1, lookup.run, itemsize)
    elif itemsize == 1:
        apply(<uint8_t*>table, lookup, call, batch, REPLACE)
    elif itemsize == 2:
        apply(<uint16_t*>table, lookup, call, batch, REPLACE)
    elif itemsize == 4:
        apply(<uint32_t*>table, lookup, call, batch, REPLACE)
    else:
        apply(<uint64_t*>table, lookup, call, batch, REPLACE)


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef Lookup* lookup = <Lookup*>call.plan
    cdef int64_t reduction = parameters.reduction
    if (not same_shape(&inputs.table, call.outputs)
            or not plan_lookup(lookup, call.outputs, &inputs.indices, &inputs.updates, parameters.follows,
                               parameters.axis_count)
            or not REPLACE <= reduction <= MINIMUM
            or reduction != REPLACE and call.outputs.type not in (FLOAT32, FLOAT64, INT32, INT64, UINT64)):
        return mismatch()
    call.nanoseconds = 20 + lookup.places.size + call.traffic / 50
    return NULL


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef const Lookup* lookup = <Lookup*>call.plan
    cdef int reduction = parameters.reduction, type = call.outputs.type
    cdef char* table = call.outputs.data
    cdef Py_ssize_t left = lookup.places.size
    cdef Batch batch
    cdef Failure failure
    if call.outputs.size and table != inputs.table.data:
        memmove(table, inputs.table.data, call.outputs.size * call.outputs.itemsize)
    if left:
        locate(&lookup.places, 0, batch.index, batch.offsets)
    while left:
        failure = next_batch(lookup, call, &inputs.indices, &batch, left)
        if failure != NULL:
            return failure
        if reduction == REPLACE:
            replace(lookup, call, &batch)
        elif type == FLOAT32:
            reduce(<float*>table, lookup, call, &batch, reduction)
        elif type == FLOAT64:
            reduce(<double*>table, lookup, call, &batch, reduction)
        elif type == INT32:
            reduce(<int32_t*>table, lookup, call, &batch, reduction)
        elif type == INT64:
            reduce(<int64_t*>table, lookup, call, &batch, reduction)
        else:
            reduce(<uint64_t*>table, lookup, call, &batch, reduction)
        left -= batch.count
    return NULL


cdef Failure prepare_in_place(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    call.traffic = 2 * inputs.updates.size * inputs.updates.itemsize
    return prepare(call)


cdef Failure run_in_place(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    """The table is the output, and so may have gaps."""
    if call.outputs.size and call.outputs.data != (<Inputs*>call.operands).table.data:
        return mismatch()
    return run(call, begin, end, scratch)


cdef Inputs INPUTS
cdef Parameters PARAMETERS
declare("scatter.update", prepare, run, sizeof(Lookup), Contract(
    inputs=[rule(INPUTS.table, "any:dense"), rule(INPUTS.indices, "int32|int64:strided"),
            rule(INPUTS.updates, "same:strided")],
    outputs="same:dense", parameters=PARAMETERS, overwrites=["table"]))
declare("scatter.in_place", prepare_in_place, run_in_place, sizeof(Lookup), Contract(
    inputs=[rule(INPUTS.table, "any:strided"), rule(INPUTS.indices, "int32|int64:strided"),
            rule(INPUTS.updates, "same:strided")],
    outputs="same:strided", parameters=PARAMETERS, overwrites=["table"]))
