"""Reductions over any axes, at any strides. The axes reduced are those where the output has size 1.

Outputs are computed a block at a time. If the input's contiguous axis is kept, vectors run across the block's outputs;
otherwise they run along each output's elements. Long reductions are halved recursively, which keeps sums accurate.
"""
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint64_t

from bbrt._kernels cimport Contract, declare, plan_nest, rule
from bbrt.kernels.base.folds cimport ROW_LIMIT, RUN_LIMIT, divide, fold_columns, fold_run, identity, merge
from bbrt.kernels.base.kernel cimport (
    FLOAT32, FLOAT64, INT32, INT64, MAX_NESTED, MAX_RANK, Call, Failure, Nest, Operand, advance, borrow, ceiling_divide,
    locate, mismatch, same_shape,
)
from bbrt.kernels.base.lanes cimport at, get_one, lanes, put_one
from bbrt.kernels.tensors.movement cimport copy_matrix
from bbrt.kernels.base.simd cimport splat, vf
from bbrt.reduction_kinds cimport Reduction


cdef extern from * nogil:
    """
    #define COUNT_UP(counter, amount) __atomic_add_fetch(counter, amount, __ATOMIC_ACQ_REL)
    """
    Py_ssize_t COUNT_UP(Py_ssize_t* counter, Py_ssize_t amount)


cdef enum:
    BLOCK = 1024  # outputs: their partial results stay in the first-level cache
    TASK_ELEMENTS = 16384  # a few microseconds of work, which repays finding where a task starts
    # A block's rows are read side by side: as many as stay in the first-level cache, or as the prefetcher can follow.
    BAND_ELEMENTS = 4096
    STREAMS = 8
    MAX_PIECES = 16  # fixed, so that sums do not depend on the thread count, and enough to keep threads busy
    PARTIAL_BYTES = 16384  # every plan holds this much, so it is kept small

ctypedef fused number:  # for testing equality, which int64 can do for uint64
    float
    double
    int32_t
    int64_t

cdef struct CentredInputs:
    Operand x
    Operand centres  # shaped like the output

cdef struct FoldParameters:
    int64_t kind

cdef struct SearchParameters:
    int64_t kind  # MAXIMUM or MINIMUM
    int64_t last  # whether the last of equal extremes wins

cdef struct Plan:
    Nest kept     # over the input, the centres and the output
    Nest reduced  # over the input
    int kind
    int type
    int itemsize
    bint by_columns
    Py_ssize_t run     # how many reduced elements lie side by side
    Py_ssize_t band    # how many are folded in one sweep over a block's columns
    Py_ssize_t leaf    # how many are folded without halving
    Py_ssize_t block   # outputs per task
    Py_ssize_t blocks
    # With few outputs, each task folds one piece of the reduced elements, and whichever ends last merges the pieces.
    Py_ssize_t pieces
    Py_ssize_t finished
    char partials[PARTIAL_BYTES]

cdef struct Block:  # outputs that follow each other on the tightest kept axis
    Py_ssize_t first  # counted through the kept nest
    Py_ssize_t count
    Py_ssize_t index[MAX_RANK]
    Py_ssize_t offsets[MAX_NESTED]


cdef bint plan_axes(Plan* plan, const Operand* x, const Operand* centres, const Operand* y) noexcept nogil:
    """Divides the axes between the two nests, each in the order that the input has them in memory."""
    cdef const Operand* originals[4]
    cdef Operand views[4]
    cdef Py_ssize_t shapes[4][MAX_RANK]
    cdef Py_ssize_t strides[4][MAX_RANK]
    cdef int axis, other, place, view
    originals[0], originals[1], originals[2], originals[3] = x, centres, y, x
    if x.rank != y.rank or not same_shape(centres, y):
        return False
    for axis in range(x.rank):
        if y.shape[axis] != x.shape[axis] and y.shape[axis] != 1:
            return False
        place = 0
        for other in range(x.rank):  # as unsigned and less one, a broadcast's stride is the widest
            place += (<size_t>x.strides[other] - 1 > <size_t>x.strides[axis] - 1
                      or x.strides[other] == x.strides[axis] and other < axis)
        for view in range(4):
            shapes[view][place], strides[view][place] = y.shape[axis], originals[view].strides[axis]
        shapes[3][place] = x.shape[axis] if y.shape[axis] == 1 else 1
    for view in range(4):
        views[view].rank, views[view].shape, views[view].strides = x.rank, shapes[view], strides[view]
    return plan_nest(&plan.kept, views, 3, 0) and plan_nest(&plan.reduced, &views[3], 1, 0)


cdef Failure plan_blocks(Call* call, const Operand* centres, int kind) noexcept nogil:
    cdef Plan* plan = <Plan*>call.plan
    cdef Py_ssize_t width
    if not plan_axes(plan, call.operands, centres, call.outputs):
        return mismatch()
    plan.kind, plan.type, plan.itemsize = kind, call.operands.type, call.operands.itemsize
    width = max(plan.kept.shape[plan.kept.rank - 1], 1)
    plan.by_columns = plan.kept.strides[plan.kept.rank - 1][0] == 1
    plan.run = plan.reduced.shape[plan.reduced.rank - 1] if plan.reduced.strides[plan.reduced.rank - 1][0] == 1 else 1
    if plan.by_columns:
        plan.leaf, plan.block = 2 * ROW_LIMIT, BLOCK
        plan.band = min(max(BAND_ELEMENTS // width, <Py_ssize_t>STREAMS), <Py_ssize_t>ROW_LIMIT)
    else:
        plan.leaf = max(min(ROW_LIMIT * plan.run, <Py_ssize_t>RUN_LIMIT), 1)
        plan.block = min(ceiling_divide(TASK_ELEMENTS, max(plan.run, 1)), <Py_ssize_t>BLOCK)
    plan.blocks = plan.kept.size // width * ceiling_divide(width, plan.block)
    plan.pieces, plan.finished = 1, 0
    call.tasks = plan.blocks
    call.flops = call.operands.size * (30.0 if kind == Reduction.SUM_OF_EXPONENTIALS else 1.0)
    return NULL


cdef inline void find_block(const Plan* plan, Py_ssize_t number, Block* block) noexcept nogil:
    cdef Py_ssize_t width = plan.kept.shape[plan.kept.rank - 1], across = ceiling_divide(width, plan.block)
    block.first, block.count = number // across * width + number % across * plan.block, 0
    locate(&plan.kept, block.first, block.index, block.offsets)
    next_block(plan, block)


cdef inline void next_block(const Plan* plan, Block* block) noexcept nogil:
    cdef int last = plan.kept.rank - 1
    advance(&plan.kept, last, block.count, block.index, block.offsets)
    block.first += block.count
    block.count = min(plan.block, plan.kept.shape[last] - block.index[last])


cdef inline void fold_leaf(int kind, const Plan* plan, lanes* result, lanes* x, lanes* centres, Py_ssize_t count,
                           Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    cdef const Nest* nest = &plan.reduced
    cdef int last = nest.rank - 1
    cdef Py_ssize_t index[MAX_RANK]
    cdef Py_ssize_t offsets[MAX_NESTED]
    cdef Py_ssize_t output, steps, position = begin, stride = plan.kept.strides[plan.kept.rank - 1][0]
    cdef lanes value = identity(kind, x)
    if begin == end:
        for output in range(count):
            put_one(result, output, value)
        return
    locate(nest, begin, index, offsets)
    while position < end:
        steps = min(end - position, nest.shape[last] - index[last])
        if plan.by_columns:
            steps = min(steps, plan.band)
            fold_columns(kind, result, position > begin, at(x, offsets[0]), nest.strides[last][0], steps, count,
                         centres)
        else:
            steps = min(steps, plan.run)
            for output in range(count):
                if kind >= Reduction.VARIANCE:
                    value = get_one(centres, output)
                value = fold_run(kind, at(x, offsets[0] + output * stride), steps, value)
                put_one(result, output, merge(kind, get_one(result, output), value) if position > begin else value)
        advance(nest, last, steps, index, offsets)
        position += steps


cdef void merge_partials(int kind, lanes* result, lanes* partials, Py_ssize_t pieces, Py_ssize_t count) noexcept nogil:
    if kind not in (Reduction.PRODUCT, Reduction.MAXIMUM, Reduction.MINIMUM):
        fold_columns(Reduction.SUM, result, True, partials, count, pieces, count, partials)
    elif kind == Reduction.PRODUCT:
        fold_columns(Reduction.PRODUCT, result, True, partials, count, pieces, count, partials)
    elif kind == Reduction.MAXIMUM:
        fold_columns(Reduction.MAXIMUM, result, True, partials, count, pieces, count, partials)
    else:
        fold_columns(Reduction.MINIMUM, result, True, partials, count, pieces, count, partials)


cdef void fold(const Plan* plan, lanes* result, lanes* x, lanes* centres, Py_ssize_t count, Py_ssize_t begin,
               Py_ssize_t end) noexcept nogil:
    """Folds the reduced elements from `begin` to `end`, for `count` outputs."""
    cdef double second_half[BLOCK]
    cdef Py_ssize_t middle
    if end - begin > plan.leaf:
        middle = begin + ceiling_divide(end - begin, 2 * plan.leaf) * plan.leaf
        fold(plan, result, x, centres, count, begin, middle)
        fold(plan, <lanes*>second_half, x, centres, count, middle, end)
        merge_partials(plan.kind, result, <lanes*>second_half, 1, count)
    elif plan.kind == Reduction.SUM or plan.kind == Reduction.MEAN:
        fold_leaf(Reduction.SUM, plan, result, x, centres, count, begin, end)
    elif plan.kind == Reduction.PRODUCT:
        fold_leaf(Reduction.PRODUCT, plan, result, x, centres, count, begin, end)
    elif plan.kind == Reduction.MAXIMUM:
        fold_leaf(Reduction.MAXIMUM, plan, result, x, centres, count, begin, end)
    elif plan.kind == Reduction.MINIMUM:
        fold_leaf(Reduction.MINIMUM, plan, result, x, centres, count, begin, end)
    elif plan.kind == Reduction.SUM_OF_MAGNITUDES:
        fold_leaf(Reduction.SUM_OF_MAGNITUDES, plan, result, x, centres, count, begin, end)
    elif plan.kind == Reduction.SUM_OF_SQUARES:
        fold_leaf(Reduction.SUM_OF_SQUARES, plan, result, x, centres, count, begin, end)
    elif lanes is vf or lanes is double:
        if plan.kind == Reduction.VARIANCE:
            fold_leaf(Reduction.VARIANCE, plan, result, x, centres, count, begin, end)
        else:
            fold_leaf(Reduction.SUM_OF_EXPONENTIALS, plan, result, x, centres, count, begin, end)


cdef void write_block(const Call* call, const Block* block, lanes* result) noexcept nogil:
    cdef const Plan* plan = <Plan*>call.plan
    cdef Py_ssize_t output, length = plan.reduced.size
    if plan.kind == Reduction.MEAN or plan.kind == Reduction.VARIANCE:
        if lanes is vf:
            divide(result, result, block.count, splat(<float>length))
        elif lanes is double:
            divide(result, result, block.count, <double>length)
        else:
            for output in range(block.count if length else 0):
                result[output] = result[output] // <uint64_t>length if lanes is uint64_t else result[output] // length
    copy_matrix(call.outputs.data + block.offsets[2] * plan.itemsize, 0, plan.kept.strides[plan.kept.rank - 1][2],
                <char*>result, 0, 1, 1, block.count, plan.itemsize)


cdef void reduce_blocks(Call* call, lanes* x, Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    cdef Plan* plan = <Plan*>call.plan
    cdef double centres[BLOCK]
    cdef double results[BLOCK]
    cdef lanes* partials = <lanes*>plan.partials
    cdef lanes* result = <lanes*>results
    cdef Py_ssize_t task, length = plan.reduced.size, piece = begin // plan.blocks
    cdef Py_ssize_t piece_length = ceiling_divide(length, plan.pieces * plan.leaf) * plan.leaf
    cdef Block block
    find_block(plan, begin % plan.blocks, &block)
    for _ in range(end - begin):
        if block.first == plan.kept.size:
            piece += 1
            find_block(plan, 0, &block)
        if plan.kind >= Reduction.VARIANCE:
            copy_matrix(<char*>centres, 0, 1,
                        (<CentredInputs*>call.operands).centres.data + block.offsets[1] * plan.itemsize, 0,
                        plan.kept.strides[plan.kept.rank - 1][1], 1, block.count, plan.itemsize)
        if plan.pieces > 1:
            result = at(partials, piece * plan.kept.size + block.first)
        fold(plan, result, at(x, block.offsets[0]), <lanes*>centres, block.count, min(piece * piece_length, length),
             min((piece + 1) * piece_length, length))
        if plan.pieces == 1:
            write_block(call, &block, result)
        next_block(plan, &block)
    if plan.pieces > 1 and COUNT_UP(&plan.finished, end - begin) == call.tasks:
        plan.finished = 0
        merge_partials(plan.kind, partials, at(partials, plan.kept.size), plan.pieces - 1, plan.kept.size)
        for task in range(plan.blocks):
            find_block(plan, task, &block)
            write_block(call, &block, at(partials, block.first))


cdef Failure plan_fold(Call* call, const Operand* centres, int kind) noexcept nogil:
    cdef Plan* plan = <Plan*>call.plan
    cdef Failure failure = plan_blocks(call, centres, kind)
    if failure == NULL and 0 < plan.blocks < MAX_PIECES // 2:
        plan.pieces = max(1, min(MAX_PIECES // plan.blocks, PARTIAL_BYTES // (plan.kept.size * plan.itemsize),
                                 call.operands.size // (2 * TASK_ELEMENTS), plan.reduced.size // plan.leaf))
        call.tasks *= plan.pieces
    return failure


cdef Failure prepare_fold(Call* call) noexcept nogil:
    cdef int64_t kind = (<FoldParameters*>call.parameters).kind
    return plan_fold(call, call.outputs, kind) if 0 <= kind < Reduction.VARIANCE else mismatch()


cdef Failure prepare_centred(Call* call) noexcept nogil:
    cdef int64_t kind = (<FoldParameters*>call.parameters).kind
    if kind not in (Reduction.VARIANCE, Reduction.SUM_OF_EXPONENTIALS):
        return mismatch()
    return plan_fold(call, &(<CentredInputs*>call.operands).centres, kind)


cdef Failure run_fold(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Operand* x = call.operands
    if x.type == FLOAT32:
        reduce_blocks(call, <vf*>x.data, begin, end)
    elif x.type == FLOAT64:
        reduce_blocks(call, <double*>x.data, begin, end)
    elif x.type == INT32:
        reduce_blocks(call, <int32_t*>x.data, begin, end)
    elif x.type == INT64:
        reduce_blocks(call, <int64_t*>x.data, begin, end)
    else:
        reduce_blocks(call, <uint64_t*>x.data, begin, end)
    return NULL


cdef void find_places(const Call* call, const Block* block, number* extremes) noexcept nogil:
    """Writes where each output's extreme first or last occurs. The loops have no exits, so that they vectorise."""
    cdef const SearchParameters* parameters = <SearchParameters*>call.parameters
    cdef const Plan* plan = <Plan*>call.plan
    cdef number[::1] x = borrow(<number*>call.operands.data + block.offsets[0], call.operands.span - block.offsets[0])
    cdef int64_t[::1] y = borrow(<int64_t*>call.outputs.data + block.offsets[2], call.outputs.span - block.offsets[2])
    cdef const Py_ssize_t* strides = plan.kept.strides[plan.kept.rank - 1]
    cdef Py_ssize_t output, place, stride = plan.reduced.strides[0][0]
    cdef int32_t rank, best, flip = -1 if parameters.last else 0  # flipping its bits makes the last place the least
    cdef int32_t bests[BLOCK]
    if plan.by_columns:
        for output in range(block.count):
            bests[output] = INT32_MAX
        for place in range(plan.reduced.size):
            for output in range(block.count):
                rank = ranking(<int32_t>place ^ flip, x[place * stride + output], extremes[output])
                bests[output] = min(bests[output], rank)
    else:
        for output in range(block.count):
            best = INT32_MAX
            for place in range(plan.reduced.size):
                rank = ranking(<int32_t>place ^ flip, x[output * strides[0] + place * stride], extremes[output])
                best = min(best, rank)
            bests[output] = best
    for output in range(block.count):
        y[output * strides[2]] = bests[output] ^ flip


cdef inline int32_t ranking(int32_t place, number value, number extreme) noexcept nogil:
    """`place` if the value there is the extreme, and otherwise more than any place."""
    cdef int32_t matches = value == extreme
    if number is float or number is double:
        matches |= value != value
    return place & -matches | INT32_MAX & (matches - 1)


cdef Failure prepare_search(Call* call) noexcept nogil:
    """NaN beats any number."""
    cdef const SearchParameters* parameters = <SearchParameters*>call.parameters
    cdef const Plan* plan = <Plan*>call.plan
    cdef int64_t kind = parameters.kind
    if kind not in (Reduction.MAXIMUM, Reduction.MINIMUM) or plan_blocks(call, call.outputs, kind) != NULL:
        return mismatch()
    if plan.kept.size and not plan.reduced.size:
        return "an empty axis has no largest or smallest element"
    return NULL if plan.reduced.rank == 1 and plan.reduced.size <= INT32_MAX else mismatch()


cdef Failure run_search(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Plan* plan = <Plan*>call.plan
    cdef double extremes[BLOCK]
    cdef char* x
    cdef Block block
    find_block(plan, begin, &block)
    for _ in range(end - begin):
        x = call.operands.data + block.offsets[0] * plan.itemsize
        if plan.type == FLOAT32:
            fold(plan, <vf*>extremes, <vf*>x, <vf*>NULL, block.count, 0, plan.reduced.size)
            find_places(call, &block, <float*>extremes)
        elif plan.type == FLOAT64:
            fold(plan, <double*>extremes, <double*>x, <double*>NULL, block.count, 0, plan.reduced.size)
            find_places(call, &block, <double*>extremes)
        elif plan.type == INT32:
            fold(plan, <int32_t*>extremes, <int32_t*>x, <int32_t*>NULL, block.count, 0, plan.reduced.size)
            find_places(call, &block, <int32_t*>extremes)
        else:
            if plan.type == INT64:
                fold(plan, <int64_t*>extremes, <int64_t*>x, <int64_t*>NULL, block.count, 0, plan.reduced.size)
            else:
                fold(plan, <uint64_t*>extremes, <uint64_t*>x, <uint64_t*>NULL, block.count, 0, plan.reduced.size)
            find_places(call, &block, <int64_t*>extremes)
        next_block(plan, &block)
    return NULL


cdef str NUMBERS = "float32|float64|int32|int64|uint64:strided"
cdef CentredInputs CENTRED_INPUTS
cdef FoldParameters FOLD_PARAMETERS
cdef SearchParameters SEARCH_PARAMETERS
declare("reduce.fold", prepare_fold, run_fold, sizeof(Plan),
        Contract(inputs=NUMBERS, outputs="same:strided", parameters=FOLD_PARAMETERS))
declare("reduce.centred", prepare_centred, run_fold, sizeof(Plan), Contract(
    inputs=[rule(CENTRED_INPUTS.x, "float32|float64:strided"), rule(CENTRED_INPUTS.centres, "same:strided")],
    outputs="same:strided", parameters=FOLD_PARAMETERS))
declare("reduce.search", prepare_search, run_search, sizeof(Plan),
        Contract(inputs=NUMBERS, outputs="int64:strided", parameters=SEARCH_PARAMETERS))
