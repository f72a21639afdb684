"""Rows times constant weights, packed as [panel, depth, PANEL]."""
from bbrt._kernels cimport plan_nest, register
from bbrt.kernels.products.activation cimport ACTIVATION_PARAMETERS
from bbrt.kernels.products.epilogue cimport MAX_BLOCK_ROWS, floats_variant, prepare_finish, run_blocks
from bbrt.kernels.base.kernel cimport (
    MAX_NESTED, MAX_RANK, Operand, advance, ceiling_divide, last_size, locate, mismatch,
)
from bbrt.kernels.products.tile cimport PANEL, Product, start_product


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


cdef void find_rows(Product* product, const Call* call, Py_ssize_t first_row) noexcept nogil:
    cdef const Nest* nest = &(<Dense*>call.plan).rows
    cdef const float* x = <const float*>call.operands.data
    cdef Py_ssize_t index[MAX_RANK]
    cdef Py_ssize_t offsets[MAX_NESTED]
    cdef Py_ssize_t row = 0, step, count, last = nest.rank - 1, stride = nest.strides[last][0]
    locate(nest, first_row, index, offsets)
    while row < product.row_count:
        count = min(product.row_count - row, nest.shape[last] - index[last])
        for step in range(count):
            product.rows[row + step] = x + offsets[0] + step * stride
        advance(nest, last, count, index, offsets)
        row += count


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const float* rows[2 * MAX_BLOCK_ROWS]
    cdef Product product
    start_product(&product)
    product.rows, product.depth = rows, last_size(call.operands)
    product.panels, product.panel_stride = <const float*>call.operands[1].data, product.depth * PANEL
    return run_blocks(&(<Dense*>call.plan).finish, call, &product, find_rows, begin, end)


register("dense.product", prepare, run, sizeof(Dense),
         "float32:rows float32:dense:3 float32:dense float32:matrix ... -> float32:matrix", ACTIVATION_PARAMETERS, True)
