"""Rows times constant weights, packed as [panel, depth, PANEL]."""
from bbrt._kernels cimport declare, plan_nest
from bbrt.kernels.products.epilogue cimport (
    MAX_BLOCK_ROWS, ProductInputs, float_rules, multiply_floats, prepare_epilogue, product_contract, run_blocks,
)
from bbrt.kernels.base.kernel cimport (
    MAX_NESTED, MAX_RANK, Failure, Operand, advance, ceiling_divide, last_size, locate, mismatch,
)
from bbrt.kernels.products.tile cimport PANEL, Product, start_product


cdef Failure prepare_rows(Call* call, const ActivationParameters* activation, Multiply multiply) noexcept nogil:
    """Checks all but the weights."""
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef Dense* plan = <Dense*>call.plan
    cdef Py_ssize_t depth = last_size(&inputs.x), panels = ceiling_divide(last_size(call.outputs), PANEL)
    cdef Failure failure = prepare_epilogue(&plan.epilogue, call, activation, multiply, depth)
    if failure != NULL:
        return failure
    if (not plan_nest(&plan.rows, &inputs.x, 1, 1) or call.tasks and plan.rows.size != plan.epilogue.rows
            or inputs.bias.size != panels * PANEL):
        return mismatch()
    call.flops = 2.0 * call.outputs.size * depth
    return NULL


cdef Failure prepare_panels(Call* call, const ActivationParameters* activation, Multiply multiply) noexcept nogil:
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef const Operand* weights = &inputs.weights
    if (weights.shape[0] != ceiling_divide(last_size(call.outputs), PANEL)
            or weights.shape[1] != last_size(&inputs.x) or weights.shape[2] != PANEL):
        return mismatch()
    return prepare_rows(call, activation, multiply)


cdef Failure prepare(Call* call) noexcept nogil:
    return prepare_panels(call, &(<DenseParameters*>call.parameters).activation, multiply_floats)


cdef void find_rows(Product* product, const Call* call, Py_ssize_t first_row) noexcept nogil:
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef const Nest* nest = &(<Dense*>call.plan).rows
    cdef const float* x = <const float*>inputs.x.data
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
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef const float* rows[2 * MAX_BLOCK_ROWS]
    cdef Product product
    start_product(&product)
    product.rows, product.depth = rows, last_size(&inputs.x)
    product.panels, product.panel_stride = <const float*>inputs.weights.data, product.depth * PANEL
    return run_blocks(&(<Dense*>call.plan).epilogue, call, &product, find_rows, begin, end)


cdef DenseParameters PARAMETERS
declare("dense.product", prepare, run, sizeof(Dense), product_contract(float_rules(), PARAMETERS, takes_addend=True))
