"""Rows times constant weights, packed as [panel, depth, PANEL]."""
from bbrt._kernels cimport plan_nest, register
from bbrt.kernels.elementwise cimport Workspace, clear, run_chain_on_block
from bbrt.kernels.finish cimport MAX_BLOCK_ROWS, TASK_COLUMNS, aim, floats_variant, prepare_finish
from bbrt.kernels.kernel cimport (
    MAX_NESTED, MAX_RANK, Operand, advance, ceiling_divide, floats, last_size, locate, mismatch,
)
from bbrt.kernels.tile cimport PANEL, Product, start_product


cdef Failure prepare_rows(Call* call, Variant variant) noexcept nogil:
    """Checks all but the weights."""
    cdef Dense* plan = <Dense*>call.plan
    cdef Py_ssize_t depth = last_size(call.operands), panels = ceiling_divide(last_size(call.outputs), PANEL)
    cdef Failure failure = prepare_finish(&plan.finish, call, variant, 0, depth)
    if failure != NULL:
        return failure
    if (not plan_nest(&plan.rows, call.operands, 1, 1) or call.tasks and plan.rows.size != plan.finish.rows
            or call.operands[2].size != panels * PANEL):
        return mismatch()
    call.flops = 2.0 * call.outputs.size * depth
    return NULL


cdef Failure prepare_panels(Call* call, Variant variant) noexcept nogil:
    cdef const Operand* weights = &call.operands[1]
    if (weights.shape[0] != ceiling_divide(last_size(call.outputs), PANEL)
            or weights.shape[1] != last_size(call.operands) or weights.shape[2] != PANEL):
        return mismatch()
    return prepare_rows(call, variant)


cdef Failure prepare(Call* call) noexcept nogil:
    return prepare_panels(call, floats_variant())


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Dense* plan = <Dense*>call.plan
    cdef const Finish* finish = &plan.finish
    cdef float[::1] bias = floats(&call.operands[2])
    cdef const float* rows[2 * MAX_BLOCK_ROWS]
    cdef Py_ssize_t index[MAX_RANK]
    cdef Py_ssize_t offsets[MAX_NESTED]
    cdef Py_ssize_t first_row, row, task, tasks, column
    cdef Product product
    cdef Workspace workspace
    cdef Failure failure = NULL
    clear(&workspace)
    start_product(&product)
    product.rows = rows
    product.depth = last_size(call.operands)
    product.panel_stride = product.depth * PANEL
    while begin < end and failure == NULL:
        first_row, task = begin // finish.column_tasks * finish.block_rows, begin % finish.column_tasks
        tasks = min(end - begin, finish.column_tasks - task)
        column = task * TASK_COLUMNS
        product.row_count = min(finish.block_rows, finish.rows - first_row)
        product.columns = min(tasks * TASK_COLUMNS, finish.columns - column)
        locate(&plan.rows, first_row, index, offsets)
        for row in range(product.row_count):
            rows[row] = <const float*>call.operands.data + offsets[0]
            advance(&plan.rows, plan.rows.rank - 1, 1, index, offsets)
        product.panels = <const float*>call.operands[1].data + column * product.depth
        product.bias = &bias[column]
        aim(&product, finish, call, first_row, column)
        finish.multiply(&product, call, column)
        failure = run_chain_on_block(&finish.chain, call, &workspace, first_row, product.row_count, column,
                                     product.columns)
        begin += tasks
    return failure


register("dense.product", prepare, run, sizeof(Dense),
         "float32:rows float32:dense:3 float32:dense float32:matrix ... -> float32:matrix", 2, True)
