"""Chains of element-wise functions, run over blocks that stay in the first-level cache.

A chain is a list of steps over registers. The first registers are its inputs, the next is its output, and the rest are
temporaries. Another kernel can run a chain as its epilogue: the chain then finds that kernel's result in the output
register, and overwrites it.
"""
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from bbrt._kernels cimport Contract, declare, itemsize_of, plan_nest
from bbrt.chain_functions cimport Function
from bbrt.kernels.tensors.blocks cimport find_block_function
from bbrt.kernels.tensors.conversions cimport can_convert, convert
from bbrt.kernels.base.kernel cimport (
    BOOL, FLOAT32, MAX_NESTED, MAX_RANK, TYPE_COUNT, Call, ChainStep, Failure, Operand, advance, ceiling_divide,
    last_size, locate, mismatch,
)
from bbrt.kernels.tensors.movement cimport copy_matrix
from bbrt.kernels.base.thread_memory cimport start_thread_memory, thread_memory
from bbrt.kernels.base.simd cimport LANES, from_bits, load, load_part, splat, splat_integer, store, store_part


cdef enum:
    TASK = 8 * BLOCK   # elements: enough blocks to repay finding where a task starts
    FEW_REGISTERS = 6  # of up to four bytes an element: their blocks can be twice as long


cdef inline bint is_written(int64_t register, const int* types) noexcept nogil:
    return 0 <= register < MAX_REGISTERS and types[register] >= 0


cdef bint read_step(Step* step, const ChainStep* given, int* types) noexcept nogil:
    """Decodes a step and records its result's type. False if the types of its registers do not suit it."""
    if not (0 <= given.result < MAX_REGISTERS and 0 <= given.element < TYPE_COUNT and is_written(given.a, types)
            and is_written(given.b, types) and is_written(given.c, types)):
        return False
    step.function, step.result_type, step.result = given.function, given.element, given.result
    step.a, step.b, step.c = given.a, given.b, given.c
    step.source_type = types[step.b]
    if types[step.a] != (BOOL if step.function == Function.WHERE else step.source_type):
        return False
    if types[step.c] != step.source_type:
        return False
    step.widens_in_place = step.result == step.a and itemsize_of(step.result_type) > itemsize_of(types[step.a])
    types[step.result] = step.result_type
    step.apply = find_block_function(step.function, step.source_type)
    if step.function == Function.CAST:
        return can_convert(step.source_type, step.result_type)
    if Function.EQUAL <= step.function <= Function.LESS_EQUAL:
        return step.apply != NULL and step.result_type == BOOL
    return step.apply != NULL and step.result_type == step.source_type


cdef double nanoseconds_per_element(const Step* step) noexcept nogil:
    if Function.POWER <= step.function < Function.SQRT or step.function >= Function.EXP and step.source_type != FLOAT32:
        return 10
    return 0.4 if step.function >= Function.EXP else 0.05


cdef Failure plan_chain(Chain* chain, const Call* call) noexcept nogil:
    """Checks and decodes the call's chain. It writes the first output, and may be empty."""
    cdef const Operand* operands = call.chain_inputs
    cdef int index, output = call.outputs - operands
    cdef int types[MAX_REGISTERS]
    cdef Step* step
    chain.first_operand = operands - call.operands
    chain.step_count = call.chain_step_count
    chain.reads_output = False
    chain.nanoseconds, chain.block = 0, 2 * BLOCK
    if chain.step_count == 0:
        return NULL
    if not 0 < chain.step_count <= MAX_STEPS or output < 0 or not plan_nest(&chain.nest, operands, output + 1, 0):
        return mismatch()
    for index in range(MAX_REGISTERS):
        types[index] = operands[index].type if index <= output else -1
    for index in range(output + 1):
        if operands[index].itemsize > 8:
            return mismatch()
        if operands[index].itemsize > 4:
            chain.block = BLOCK
    for index in range(chain.step_count):
        step = &chain.steps[index]
        if not read_step(step, &call.chain_steps[index], types):
            return mismatch()
        if step.result < output or (step.result == output) != (index == chain.step_count - 1):
            return mismatch()
        if step.result >= FEW_REGISTERS or itemsize_of(step.result_type) > 4:
            chain.block = BLOCK
        chain.reads_output |= output in (step.a, step.b, step.c)
        chain.nanoseconds += nanoseconds_per_element(step) * chain.nest.size
    return NULL if types[output] == operands[output].type else mismatch()


cdef inline Failure take_blocks(Workspace* workspace) noexcept nogil:
    """A thread has one set of blocks. The pointer after them says which workspace knows what they hold."""
    cdef Py_ssize_t size = (MAX_REGISTERS + 1) * REGISTER_BYTES
    cdef char* memory = workspace.memory
    if memory != NULL and (<Workspace**>(memory + size))[0] == workspace:
        return NULL
    memory = thread_memory(size + sizeof(Workspace*))
    if memory == NULL:
        return "there is not enough memory"
    clear(workspace)
    workspace.memory = memory
    (<Workspace**>(memory + size))[0] = workspace
    return NULL


cdef inline char* block_of(Workspace* workspace, int index) noexcept nogil:
    return workspace.memory + index * REGISTER_BYTES


cdef inline bint fits_vector(int itemsize, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t stride) noexcept nogil:
    return itemsize == 4 and rows == 1 and columns <= LANES and stride <= 1


cdef inline void fetch(Workspace* workspace, int index, const char* source, int itemsize, Py_ssize_t rows,
                       Py_ssize_t columns, Py_ssize_t row_stride, Py_ssize_t column_stride) noexcept nogil:
    """Gathers an operand's elements into its block, unless they are still there from the last time."""
    cdef Py_ssize_t count = rows * columns
    cdef char* block = block_of(workspace, index)
    if row_stride == 0 and column_stride == 0:
        rows, columns = 1, count
    if (workspace.source[index] == source and workspace.count[index] >= count
            and (workspace.columns[index] == columns or row_stride == 0 and column_stride == 0)):
        return
    workspace.source[index], workspace.columns[index], workspace.count[index] = source, columns, count
    if fits_vector(itemsize, rows, columns, column_stride):
        store(<float*>block, load_part(<const float*>source, columns) if column_stride
              else from_bits(splat_integer((<const int*>source)[0])))
        return
    store(<float*>(block + count * itemsize), splat(0))  # stale bits in the last vector could be slow denormals
    copy_matrix(block, columns, 1, source, row_stride, column_stride, rows, columns, itemsize)


cdef Failure run_chain(const Chain* chain, const Call* call, Workspace* workspace, Py_ssize_t begin,
                       Py_ssize_t end) noexcept nogil:
    """Computes the output's elements from `begin` to `end`, counted in C order."""
    cdef const Nest* nest = &chain.nest
    cdef const Operand* operands = &call.operands[chain.first_operand]
    cdef int operand, number, last = nest.rank - 1, output = nest.operands - 1
    cdef Py_ssize_t index[MAX_RANK]
    cdef Py_ssize_t offsets[MAX_NESTED]
    cdef char* registers[MAX_REGISTERS]
    cdef Py_ssize_t rows, columns, count, row_stride = 0, column_stride = 0, width, block = chain.block
    cdef char* address = NULL
    cdef char* first
    cdef const Step* step
    cdef Failure failure
    if chain.step_count == 0 or begin >= end:
        return NULL
    failure = take_blocks(workspace)
    if failure != NULL:
        return failure
    width = nest.shape[last]
    for number in range(chain.step_count):
        registers[chain.steps[number].result] = block_of(workspace, chain.steps[number].result)
    locate(nest, begin, index, offsets)
    while begin < end:
        rows, columns = 1, min(block, width - index[last], end - begin)
        if last > 0 and columns == width and 2 * width <= block:
            rows = min(<int>min(block, end - begin) // <int>width, nest.shape[last - 1] - index[last - 1])
            if rows > LANES and width % LANES:
                rows -= rows % LANES
        elif columns > 8 * LANES:
            columns -= columns % LANES  # whole vectors need no copy; the tail makes a block of its own
        count = rows * columns
        for operand in range(nest.operands):
            address = operands[operand].data + offsets[operand] * operands[operand].itemsize
            column_stride = nest.strides[last][operand]
            row_stride = nest.strides[last - 1][operand] if last > 0 else 0
            if column_stride == 1 and (rows == 1 or row_stride == columns) and count % LANES == 0:
                registers[operand] = address
                continue
            registers[operand] = block_of(workspace, operand)
            if operand != output or chain.reads_output:
                fetch(workspace, operand, address, operands[operand].itemsize, rows, columns, row_stride, column_stride)
        for number in range(chain.step_count):
            step = &chain.steps[number]
            first = registers[step.a]
            if step.widens_in_place:
                first = <char*>memcpy(block_of(workspace, MAX_REGISTERS), first, count * 4)
            if step.apply == NULL:
                convert(first, step.source_type, registers[step.result], step.result_type, count)
                continue
            failure = step.apply(step.function, registers[step.result], first, registers[step.b], registers[step.c],
                                 count)
            if failure != NULL:
                return failure
        if registers[output] != address:
            if fits_vector(operands[output].itemsize, rows, columns, column_stride):
                store_part(<float*>address, load(<float*>registers[output]), columns)
            else:
                copy_matrix(address, row_stride, column_stride, registers[output], columns, 1, rows, columns,
                            operands[output].itemsize)
            workspace.source[output] = NULL
        begin += count
        if rows > 1:
            advance(nest, last - 1, rows, index, offsets)
        else:
            advance(nest, last, columns, index, offsets)
    return NULL


cdef Failure run_chain_on_block(const Chain* chain, const Call* call, Workspace* workspace, Py_ssize_t first_row,
                                Py_ssize_t rows, Py_ssize_t first_column, Py_ssize_t columns) noexcept nogil:
    """The same for a block of the output, seen as a matrix whose columns are its last axis."""
    cdef Py_ssize_t row, width = last_size(call.outputs)
    cdef Failure failure = NULL
    if columns == width or chain.step_count == 0:
        return run_chain(chain, call, workspace, first_row * width, (first_row + rows) * width)
    for row in range(first_row, first_row + rows):
        if failure == NULL:
            failure = run_chain(chain, call, workspace, row * width + first_column,
                                row * width + first_column + columns)
    return failure


cdef Failure prepare(Call* call) noexcept nogil:
    cdef Chain* chain = <Chain*>call.plan
    cdef Failure failure = plan_chain(chain, call) if call.chain_step_count else mismatch()
    call.tasks = ceiling_divide(call.outputs.size, TASK)
    call.nanoseconds = 20 + chain.nanoseconds + call.traffic / 100
    return failure


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef Workspace workspace
    clear(&workspace)
    return run_chain(<Chain*>call.plan, call, &workspace, begin * TASK, min(end * TASK, call.outputs.size))


start_thread_memory()


def supports(int function, int type):
    """Whether a step can apply `function` to operands of `type`."""
    return find_block_function(function, type) != NULL


declare("elementwise.chain", prepare, run, sizeof(Chain),
        Contract(outputs="any:strided", takes_epilogue=True, overwrites=["chain_inputs"]))
