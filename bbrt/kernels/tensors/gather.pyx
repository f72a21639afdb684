"""Reads a table at indices that come from data.

One kernel serves every kind of gather. `follows` says, for each axis of the table, which axis of the result it follows,
or INDEXED if the indices choose along it. The indices' last axis holds one coordinate for each such axis, and their
other axes broadcast to the result. Negative indices count from the end.
"""
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from bbrt._kernels cimport Contract, declare, plan_nest, rule
from bbrt.kernels.base.kernel cimport (
    INT32, MAX_RANK, REPEATED, Call, Failure, Nest, Operand, advance, borrow, ceiling_divide, fail, floats, int64s,
    last_size, locate, mismatch, raw,
)
from bbrt.kernels.tensors.movement cimport copy_matrix
from bbrt.kernels.base.simd cimport prefetch


cdef enum:
    TASK_ELEMENTS = 8192  # a few microseconds of work, which repays finding where a task starts
    LONG_RUN = 8  # elements; a shorter run is picked one element at a time, with no call
    AHEAD = 4  # rows to prefetch: they lie anywhere, so the hardware cannot guess them

ctypedef fused integer:
    int32_t
    int64_t

cdef struct Inputs:
    Operand table, indices

cdef struct TakeParameters:
    int64_t axis_count
    int64_t follows[REPEATED]

cdef struct ColumnParameters:
    int64_t columns  # that the packed matrix has

cdef struct Gather:
    Lookup lookup
    Py_ssize_t task_places
    Py_ssize_t pieces  # of each run


cdef bint plan_lookup(Lookup* lookup, const Operand* table, const Operand* indices, const Operand* items,
                      const int64_t* follows, int64_t axis_count) noexcept nogil:
    """False unless the operands and `follows` agree."""
    cdef Nest* nest = &lookup.places
    cdef Operand walked[3]
    cdef Py_ssize_t table_strides[MAX_RANK]
    cdef int64_t followed
    cdef int axis, last
    if axis_count != table.rank or indices.rank == 0:
        return False
    for axis in range(items.rank):
        table_strides[axis] = 0
    lookup.coordinates = 0
    for axis in range(table.rank):
        followed = follows[axis]
        if followed == INDEXED:
            lookup.limits[lookup.coordinates] = table.shape[axis]
            lookup.strides[lookup.coordinates] = table.strides[axis]
            lookup.coordinates += 1
        elif 0 <= followed < items.rank and items.shape[followed] <= table.shape[axis]:
            table_strides[followed] += table.strides[axis]
        else:
            return False
    walked[<int>TABLE], walked[<int>INDICES], walked[<int>ITEMS] = items[0], indices[0], items[0]
    walked[<int>TABLE].strides = table_strides
    walked[<int>INDICES].rank -= 1
    if last_size(indices) != lookup.coordinates or not plan_nest(nest, walked, 3, 0):
        return False
    last = nest.rank - 1
    lookup.run = lookup.table_step = lookup.item_step = 1
    if nest.size and nest.strides[last][<int>INDICES] == 0:
        lookup.run = nest.shape[last]
        lookup.table_step, lookup.item_step = nest.strides[last][<int>TABLE], nest.strides[last][<int>ITEMS]
        nest.size //= lookup.run
        nest.shape[last] = 1
        nest.rank = max(last, 1)
    lookup.item_stride = nest.strides[nest.rank - 1][<int>ITEMS]
    return True


cdef inline Failure out_of_range(Call* call, int64_t index, int64_t limit) noexcept nogil:
    return fail(call, "the index {0} is out of range for an axis of size {1}", index, limit)


cdef inline Failure add_coordinate(Call* call, Batch* batch, integer* first, Py_ssize_t step, int64_t limit,
                                   Py_ssize_t stride) noexcept nogil:
    cdef Py_ssize_t place, count = batch.count
    cdef integer[::1] indices = borrow(first, (count - 1) * step + 1)
    cdef int64_t index, outside = 0
    for place in range(count):  # no early exit, so that it vectorises
        index = indices[place * step]
        index += limit if index < 0 else 0
        outside |= index | (limit - 1 - index)
        batch.found[place] += index * stride
    if outside < 0:
        for place in range(count):
            index = indices[place * step]
            if not -limit <= index < limit:
                break
        return out_of_range(call, indices[place * step], limit)
    return NULL


cdef Failure next_batch(const Lookup* lookup, Call* call, const Operand* indices, Batch* batch,
                        Py_ssize_t most) noexcept nogil:
    """Looks up between one and `most` places."""
    cdef const Nest* nest = &lookup.places
    cdef int coordinate, last = nest.rank - 1
    cdef Py_ssize_t count = min(most, <Py_ssize_t>PLACES, nest.shape[last] - batch.index[last])
    cdef Py_ssize_t place, offset = batch.offsets[<int>TABLE], step = nest.strides[last][<int>TABLE]
    cdef Failure failure
    batch.count, batch.first_item = count, batch.offsets[<int>ITEMS]
    for place in range(count):
        batch.found[place] = offset + place * step
    step = nest.strides[last][<int>INDICES]
    for coordinate in range(lookup.coordinates):
        offset = batch.offsets[<int>INDICES] + coordinate * indices.strides[indices.rank - 1]
        if indices.type == INT32:
            failure = add_coordinate(call, batch, <int32_t*>indices.data + offset, step, lookup.limits[coordinate],
                                     lookup.strides[coordinate])
        else:
            failure = add_coordinate(call, batch, <int64_t*>indices.data + offset, step, lookup.limits[coordinate],
                                     lookup.strides[coordinate])
        if failure != NULL:
            return failure
    advance(nest, last, count, batch.index, batch.offsets)
    return NULL


cdef void pick_elements(raw* target_data, const Operand* table, const Batch* batch, Py_ssize_t run,
                        Py_ssize_t step) noexcept nogil:
    cdef raw[::1] source = borrow(<raw*>table.data, table.span)
    cdef raw[::1] target = borrow(target_data, batch.count * run)
    cdef Py_ssize_t place, position
    for position in range(run):
        for place in range(batch.count):
            target[place * run + position] = source[batch.found[place] + position * step]


cdef void pick_runs(char* target, const Operand* table, const Batch* batch, Py_ssize_t first, Py_ssize_t run,
                    Py_ssize_t step) noexcept nogil:
    """Copies `run` elements from each place, starting at its `first`."""
    cdef int itemsize = table.itemsize
    cdef const char* source = table.data + first * step * itemsize
    cdef Py_ssize_t place, size = run * itemsize
    for place in range(batch.count):
        prefetch(source + batch.found[min(place + AHEAD, batch.count - 1)] * itemsize)
        if step == 1:
            memcpy(target + place * size, source + batch.found[place] * itemsize, size)
        else:
            copy_matrix(target + place * size, 0, 1, source + batch.found[place] * itemsize, 0, step, 1, run, itemsize)


cdef void pick(const Lookup* lookup, const Call* call, const Batch* batch, Py_ssize_t first) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef int itemsize = call.outputs.itemsize
    cdef char* target = call.outputs.data + (batch.first_item + first) * itemsize
    if lookup.run >= LONG_RUN or itemsize > 8:
        pick_runs(target, &inputs.table, batch, first, min(lookup.run - first, <Py_ssize_t>TASK_ELEMENTS),
                  lookup.table_step)
    elif itemsize == 1:
        pick_elements(<uint8_t*>target, &inputs.table, batch, lookup.run, lookup.table_step)
    elif itemsize == 2:
        pick_elements(<uint16_t*>target, &inputs.table, batch, lookup.run, lookup.table_step)
    elif itemsize == 4:
        pick_elements(<uint32_t*>target, &inputs.table, batch, lookup.run, lookup.table_step)
    else:
        pick_elements(<uint64_t*>target, &inputs.table, batch, lookup.run, lookup.table_step)


cdef Failure prepare_take(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const TakeParameters* parameters = <TakeParameters*>call.parameters
    cdef Gather* plan = <Gather*>call.plan
    if not plan_lookup(&plan.lookup, &inputs.table, &inputs.indices, call.outputs, parameters.follows,
                       parameters.axis_count):
        return mismatch()
    plan.task_places = max(1, TASK_ELEMENTS // plan.lookup.run)
    plan.pieces = ceiling_divide(plan.lookup.run, TASK_ELEMENTS)
    call.tasks = ceiling_divide(plan.lookup.places.size, plan.task_places) * plan.pieces
    call.traffic = 2.0 * call.outputs.size * call.outputs.itemsize
    call.nanoseconds = 20 + plan.lookup.places.size + call.traffic / 50
    return NULL


cdef Failure run_take(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Gather* plan = <Gather*>call.plan
    cdef Batch batch
    cdef Py_ssize_t task, first, left
    cdef Failure failure
    for task in range(begin, end):
        first = task // plan.pieces * plan.task_places
        left = min(plan.task_places, plan.lookup.places.size - first)
        locate(&plan.lookup.places, first, batch.index, batch.offsets)
        while left:
            failure = next_batch(&plan.lookup, call, &inputs.indices, &batch, left)
            if failure != NULL:
                return failure
            pick(&plan.lookup, call, &batch, task % plan.pieces * TASK_ELEMENTS)
            left -= batch.count
    return NULL


cdef Failure prepare_columns(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const ColumnParameters* parameters = <ColumnParameters*>call.parameters
    cdef const Py_ssize_t* panels = inputs.table.shape
    if (not 0 <= parameters.columns <= panels[0] * panels[2] or last_size(call.outputs) != panels[1]
            or call.outputs.size != inputs.indices.size * panels[1]):
        return mismatch()
    call.tasks = inputs.indices.size if call.outputs.size else 0
    call.traffic = 68.0 * call.outputs.size  # each element takes a cache line of its own
    return NULL


cdef Failure run_columns(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    """Reads columns of a matrix that is packed as [panel, depth, column]."""
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const ColumnParameters* parameters = <ColumnParameters*>call.parameters
    cdef float[::1] panels = floats(&inputs.table), target = floats(call.outputs)
    cdef int64_t[::1] indices = int64s(&inputs.indices)
    cdef Py_ssize_t depth = inputs.table.shape[1], width = inputs.table.shape[2], task, first, step
    cdef int64_t column, columns = parameters.columns
    for task in range(begin, end):
        column = indices[task]
        if not -columns <= column < columns:
            return out_of_range(call, column, columns)
        column += columns if column < 0 else 0
        first = column // width * depth * width + column % width
        for step in range(depth):
            target[task * depth + step] = panels[first + step * width]
    return NULL


cdef Inputs INPUTS
cdef TakeParameters TAKE_PARAMETERS
cdef ColumnParameters COLUMN_PARAMETERS
declare("gather.take", prepare_take, run_take, sizeof(Gather), Contract(
    inputs=[rule(INPUTS.table, "any:strided"), rule(INPUTS.indices, "int32|int64:strided")],
    outputs="same:dense", parameters=TAKE_PARAMETERS))
declare("gather.packed_columns", prepare_columns, run_columns, 0, Contract(
    inputs=[rule(INPUTS.table, "float32:dense:3"), rule(INPUTS.indices, "int64:dense")],
    outputs="float32:dense", parameters=COLUMN_PARAMETERS))
