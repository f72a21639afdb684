"""What the kernels on the tile share: how they divide their work, and how they finish a block of the output.

Their operands are (x, weights, bias, addend, chain inputs...) -> y, and their parameters are (the activation's...,
their own..., chain steps...). An addend of rank 0 stands for none. A variant for other weights than float32 may add its
own inputs and parameters, just before the chain's.
"""
from bbrt.kernels.products.activation cimport ACTIVATION_PARAMETERS, Activation, read_activation
from bbrt.kernels.tensors.elementwise cimport Chain, Workspace, clear, prepare_chain, run_chain_on_block
from bbrt.kernels.base.kernel cimport (
    Call, Failure, Operand, ceiling_divide, floats, last_size, mismatch, row_stride_of, same_shape,
)
from bbrt.kernels.products.tile cimport PANEL, TILE_ROWS, Product, multiply
from bbrt.kernels.base.prefetch cimport MAX_REGIONS, STREAMED_BYTES, Upcoming, expect, forget, spread


cdef enum:
    BLOCK_FLOATS = 65536  # of a block's rows, which are read again for each panel: half of a small L2 cache
    MAX_BLOCK_ROWS = 192
    TASK_COLUMNS = 4 * PANEL
    MAX_STREAMED_COLUMNS = 512  # a wider block of the output would push the current one out of the cache

# Computes a product that is aimed at the output from `column` on.
ctypedef void (*Multiply)(Product* product, const Call* call, Py_ssize_t column) noexcept nogil
ctypedef void (*FindRows)(Product* product, const Call* call, Py_ssize_t first_row) noexcept nogil

cdef struct Variant:
    Multiply multiply
    int inputs
    int parameters

cdef struct Stream:  # an operand that is shaped like the output, and too large to stay in the cache
    int operand
    Py_ssize_t stride

cdef struct Finish:
    Multiply multiply
    Py_ssize_t rows
    Py_ssize_t columns
    Py_ssize_t output_stride
    Py_ssize_t addend_stride  # -1 without an addend
    Py_ssize_t block_rows
    Py_ssize_t column_tasks   # a task is one block of rows by TASK_COLUMNS columns
    Stream streams[MAX_REGIONS - 1]
    int stream_count
    Py_ssize_t input_pace  # floats of a large input that each row of the output moves on by, or else 0
    Py_ssize_t input_lead  # how far ahead of that its window reaches
    Activation activation
    Chain chain


cdef inline void multiply_floats(Product* product, const Call* call, Py_ssize_t column) noexcept nogil:
    multiply(product)


cdef inline Variant floats_variant() noexcept nogil:
    return Variant(multiply_floats, 0, 0)


cdef inline bint has_few_columns(const Finish* finish, const Call* call) noexcept nogil:
    """Whether threads must divide the rows among them to have equal work."""
    return finish.columns < call.threads * TASK_COLUMNS


cdef inline void find_streams(Finish* finish, const Call* call) noexcept nogil:
    cdef const Operand* operand = call.operands
    cdef int index
    finish.stream_count = finish.input_pace = finish.input_lead = 0
    if operand.size * 4 >= STREAMED_BYTES and operand.span < 2 * operand.size:
        finish.input_pace = operand.span // max(finish.rows, 1)
    for index in range(3, call.input_count + 1 if call.outputs.size * 4 >= STREAMED_BYTES else 0):
        operand = &call.operands[index]
        if (finish.stream_count < MAX_REGIONS - 1 and operand.itemsize == 4 and same_shape(operand, call.outputs)
                and row_stride_of(operand) >= finish.columns):
            finish.streams[finish.stream_count] = Stream(index, row_stride_of(operand))
            finish.stream_count += 1


cdef inline Failure prepare_finish(Finish* finish, Call* call, Variant variant, int own_parameters,
                                   Py_ssize_t row_floats) noexcept nogil:
    """`row_floats` is how much new input each row of the output reads."""
    cdef const Operand* addend = &call.operands[3]
    cdef Py_ssize_t blocks
    finish.multiply, finish.activation = variant.multiply, read_activation(call)
    finish.columns = last_size(call.outputs)
    finish.rows = call.outputs.size // max(finish.columns, 1)
    finish.output_stride = row_stride_of(call.outputs)
    finish.addend_stride = row_stride_of(addend) if addend.rank else -1
    if addend.rank and not same_shape(addend, call.outputs):
        return mismatch()
    finish.block_rows = min(max(BLOCK_FLOATS // max(row_floats, 1), 8 * 6), <Py_ssize_t>MAX_BLOCK_ROWS)
    blocks = max(1, (finish.rows + finish.block_rows * 2 // 3) // finish.block_rows)
    finish.column_tasks = ceiling_divide(finish.columns, TASK_COLUMNS)
    if has_few_columns(finish, call) and finish.rows >= 2 * TILE_ROWS * call.threads:
        blocks = ceiling_divide(blocks, call.threads) * call.threads
    finish.block_rows = max(1, ceiling_divide(finish.rows, blocks * TILE_ROWS)) * TILE_ROWS
    find_streams(finish, call)
    call.tasks = ceiling_divide(finish.rows, finish.block_rows) * finish.column_tasks
    return prepare_chain(&finish.chain, call, 4 + variant.inputs,
                         ACTIVATION_PARAMETERS + own_parameters + variant.parameters)


cdef inline void expect_rows(Upcoming* upcoming, const Finish* finish, const Call* call, Py_ssize_t row,
                             Py_ssize_t rows) noexcept nogil:
    """All that some whole rows of the output read and write, but for the weights."""
    cdef const Stream* stream
    cdef int index
    forget(upcoming)
    for index in range(finish.stream_count):
        stream = &finish.streams[index]
        expect(upcoming, <float*>call.operands[stream.operand].data + row * stream.stride, finish.columns,
               stream.stride, rows)
    expect(upcoming, <float*>call.operands.data + row * finish.input_pace + finish.input_lead, rows * finish.input_pace,
           0, 1)


cdef inline Failure run_blocks(const Finish* finish, const Call* call, Product* product, FindRows find_rows,
                               Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    """Runs tasks. `product` comes with its depth, its first panel, and room for `find_rows` to write its rows."""
    cdef const float* panels = product.panels
    cdef Py_ssize_t row, task, tasks, column
    cdef Workspace workspace
    cdef Upcoming upcoming
    cdef bint is_streamed = (finish.stream_count or finish.input_pace) and finish.columns <= MAX_STREAMED_COLUMNS
    cdef Failure failure = NULL
    clear(&workspace)
    product.output_stride, product.addend_stride = finish.output_stride, finish.addend_stride
    product.activation = &finish.activation if finish.activation.curve or finish.activation.clamps else NULL
    while begin < end and failure == NULL:
        row, task = begin // finish.column_tasks * finish.block_rows, begin % finish.column_tasks
        tasks, column = min(end - begin, finish.column_tasks - task), task * TASK_COLUMNS
        product.row_count = min(finish.block_rows, finish.rows - row)
        product.columns = min(tasks * TASK_COLUMNS, finish.columns - column)
        product.panels = panels + column // PANEL * product.panel_stride
        product.bias = &floats(&call.operands[2])[column]
        product.output = &floats(call.outputs)[row * finish.output_stride + column]
        if finish.addend_stride >= 0:
            product.addend = &floats(&call.operands[3])[row * finish.addend_stride + column]
        product.upcoming = NULL
        if is_streamed and begin + tasks < end:
            expect_rows(&upcoming, finish, call, row + finish.block_rows, finish.block_rows)
            spread(&upcoming, <double>product.row_count * product.columns * product.segments * product.depth)
            product.upcoming = &upcoming
        find_rows(product, call, row)
        finish.multiply(product, call, column)
        failure = run_chain_on_block(&finish.chain, call, &workspace, row, product.row_count, column, product.columns)
        begin += tasks
    return failure
