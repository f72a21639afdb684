"""What the kernels on the tile share: how they divide their work, and how they finish a block of the output.

Their operands are (x, weights, bias, addend, chain inputs...) -> y, and their parameters are (low, high, their own...,
chain steps...). An addend of rank 0 stands for none. A variant for other weights than float32 may add its own inputs
and parameters, just before the chain's.
"""
from bbrt.kernels.elementwise cimport Chain, Workspace, clear, prepare_chain, run_chain_on_block
from bbrt.kernels.kernel cimport (
    Call, Failure, Operand, ceiling_divide, floats, last_size, mismatch, real_parameter, row_stride_of, same_shape,
)
from bbrt.kernels.tile cimport PANEL, TILE_ROWS, Product, multiply


cdef enum:
    BLOCK_FLOATS = 40960  # of a block's rows, which are read again for each panel: a third of a small L2 cache
    MAX_BLOCK_ROWS = 96
    TASK_COLUMNS = 4 * PANEL

# Computes a product that is aimed at the output from `column` on.
ctypedef void (*Multiply)(Product* product, const Call* call, Py_ssize_t column) noexcept nogil
ctypedef void (*FindRows)(Product* product, const Call* call, Py_ssize_t first_row) noexcept nogil

cdef struct Variant:
    Multiply multiply
    int inputs
    int parameters

cdef struct Finish:
    Multiply multiply
    Py_ssize_t rows
    Py_ssize_t columns
    Py_ssize_t output_stride
    Py_ssize_t addend_stride  # -1 without an addend
    Py_ssize_t block_rows
    Py_ssize_t column_tasks   # a task is one block of rows by TASK_COLUMNS columns
    Chain chain


cdef inline void multiply_floats(Product* product, const Call* call, Py_ssize_t column) noexcept nogil:
    multiply(product)


cdef inline Variant floats_variant() noexcept nogil:
    return Variant(multiply_floats, 0, 0)


cdef inline Failure prepare_finish(Finish* finish, Call* call, Variant variant, int own_parameters,
                                   Py_ssize_t row_floats) noexcept nogil:
    """`row_floats` is how much new input each row of the output reads."""
    cdef const Operand* addend = &call.operands[3]
    cdef Py_ssize_t blocks
    finish.multiply = variant.multiply
    finish.columns = last_size(call.outputs)
    finish.rows = call.outputs.size // max(finish.columns, 1)
    finish.output_stride = row_stride_of(call.outputs)
    finish.addend_stride = row_stride_of(addend) if addend.rank else -1
    if addend.rank and not same_shape(addend, call.outputs):
        return mismatch()
    finish.block_rows = min(max(BLOCK_FLOATS // max(row_floats, 1), 8 * 6), <Py_ssize_t>MAX_BLOCK_ROWS)
    blocks = max(1, (finish.rows + finish.block_rows * 2 // 3) // finish.block_rows)
    finish.block_rows = max(1, ceiling_divide(finish.rows, blocks * TILE_ROWS)) * TILE_ROWS
    finish.column_tasks = ceiling_divide(finish.columns, TASK_COLUMNS)
    call.tasks = ceiling_divide(finish.rows, finish.block_rows) * finish.column_tasks
    return prepare_chain(&finish.chain, call, 4 + variant.inputs, 2 + own_parameters + variant.parameters)


cdef inline Failure run_blocks(const Finish* finish, const Call* call, Product* product, FindRows find_rows,
                               Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    """Runs tasks. `product` comes with its depth, its first panel, and room for `find_rows` to write its rows."""
    cdef const float* panels = product.panels
    cdef Py_ssize_t row, task, tasks, column
    cdef Workspace workspace
    cdef Failure failure = NULL
    clear(&workspace)
    product.output_stride, product.addend_stride = finish.output_stride, finish.addend_stride
    product.low, product.high = <float>real_parameter(call, 0), <float>real_parameter(call, 1)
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
        find_rows(product, call, row)
        finish.multiply(product, call, column)
        failure = run_chain_on_block(&finish.chain, call, &workspace, row, product.row_count, column, product.columns)
        begin += tasks
    return failure
