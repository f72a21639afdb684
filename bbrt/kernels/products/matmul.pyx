"""Batched products of two run-time operands. Each task is one block of one product's output.

The route depends on the type, the sizes and the strides, never on the thread count.
"""
cimport numpy as cnp
from libc.stdint cimport uint32_t, uint64_t

from bbrt._kernels cimport Contract, declare, plan_nest, rule
from bbrt.kernels.tensors.elementwise cimport Chain, Workspace, clear, plan_chain, run_chain_on_block
from bbrt.kernels.base.kernel cimport (
    FLOAT32, FLOAT64, INT32, MAX_NESTED, MAX_RANK, Call, Failure, Nest, Operand, advance, borrow, ceiling_divide, fail,
    locate, mismatch,
)
from bbrt.kernels.tensors.movement cimport copy_matrix
from bbrt.kernels.products.few_rows cimport FEW_ROWS, Matrix, multiply_in_place
from bbrt.kernels.products.fork_gate cimport enter_gate, leave_gate, open_gate
from bbrt.kernels.products.tile cimport PANEL, Product, multiply, pack_panels, start_product

import numpy as np

cnp.import_array()
open_gate()


cdef enum Route:
    LOOPS  # integers, and products too small to repay any call
    FEW    # a few rows, with the other operand read in place
    BLAS
    TILE

cdef enum:
    TINY = 32         # multiply-adds: fewer than setting up another route would cost
    BLAS_SIDE = 64    # beyond a cube of this side, OpenBLAS starts threads of its own
    BLOCK_SIDE = 240  # for the tile: a block of each operand and of the output fit the second-level cache together
    # With few rows, the other operand streams past once:
    STREAMED_COLUMNS = 512  # the sums of so many stay in the first-level cache
    STREAMED_DEPTH = 32     # its rows that are read side by side: few enough for the hardware to prefetch them all
    DOT_DEPTH = 4096        # a row of this length stays in the first-level cache for all its dot products
    ENOUGH_TASKS = 4  # with fewer, columns are cut finer, so that threads have something to share

cdef struct Inputs:
    Operand a, b

cdef struct View:
    char* data
    Py_ssize_t row_stride
    Py_ssize_t column_stride

cdef struct Block:  # y = a x b
    View a
    View b
    View y
    Py_ssize_t rows
    Py_ssize_t depth
    Py_ssize_t columns

cdef struct Plan:
    Route route
    bint transposed  # computes y' = b' x a'
    Block whole
    Py_ssize_t block_rows
    Py_ssize_t block_depth
    Py_ssize_t block_columns
    Py_ssize_t row_blocks
    Py_ssize_t column_blocks
    Nest batches
    Chain chain

ctypedef void (*InnerLoop)(char** operands, cnp.npy_intp* sizes, cnp.npy_intp* strides, void* data) noexcept nogil

cdef struct Loop:
    InnerLoop function
    void* data

ctypedef fused number:  # signed products wrap to the same bits as unsigned ones
    float
    double
    uint32_t
    uint64_t


cdef Loop numpy_loop(str signature):
    """The inner loop of `np.matmul`, which calls the BLAS that NumPy was built with."""
    cdef cnp.ufunc matmul = np.matmul
    cdef int index = np.matmul.types.index(signature)
    return Loop(<InnerLoop>matmul.functions[index], matmul.data[index])


cdef Loop float_loop = numpy_loop("ff->f"), double_loop = numpy_loop("dd->d")


cdef inline Py_ssize_t span(const View* view, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    return (rows - 1) * view.row_stride + (columns - 1) * view.column_stride + 1


cdef void multiply_by_loops(const Block* block, number* output) noexcept nogil:
    cdef number[::1] a = borrow(<number*>block.a.data, span(&block.a, block.rows, block.depth))
    cdef number[::1] b = borrow(<number*>block.b.data, span(&block.b, block.depth, block.columns))
    cdef number[::1] y = borrow(output, span(&block.y, block.rows, block.columns))
    cdef Block at = block[0]  # a copy, which the stores below cannot alias
    cdef Py_ssize_t row, step, column
    cdef number total, factor
    for row in range(at.rows):
        if at.b.column_stride == 1 and at.columns >= 8:
            for column in range(at.columns):
                y[row * at.y.row_stride + column * at.y.column_stride] = 0
            for step in range(at.depth):
                factor = a[row * at.a.row_stride + step * at.a.column_stride]
                for column in range(at.columns):
                    y[row * at.y.row_stride + column * at.y.column_stride] += (
                        factor * b[step * at.b.row_stride + column])
            continue
        for column in range(at.columns):
            total = 0
            for step in range(at.depth):
                total += (a[row * at.a.row_stride + step * at.a.column_stride]
                          * b[step * at.b.row_stride + column * at.b.column_stride])
            y[row * at.y.row_stride + column * at.y.column_stride] = total


cdef void call_blas(const Block* block, Py_ssize_t itemsize) noexcept nogil:
    cdef const Loop* loop = &float_loop if itemsize == 4 else &double_loop
    cdef char* operands[3]
    cdef cnp.npy_intp sizes[4]
    cdef cnp.npy_intp strides[9]
    cdef Block half
    cdef int index
    if block.a.data == block.b.data and block.rows == block.columns > 1:
        # NumPy would take x times its own transpose to `syrk`, which starts threads at smaller sizes.
        half = block[0]
        half.rows = block.rows // 2
        call_blas(&half, itemsize)
        half.a.data += half.rows * block.a.row_stride * itemsize
        half.y.data += half.rows * block.y.row_stride * itemsize
        half.rows = block.rows - half.rows
        call_blas(&half, itemsize)
        return
    operands[:] = [block.a.data, block.b.data, block.y.data]
    sizes[:] = [1, block.rows, block.depth, block.columns]
    strides[:] = [0, 0, 0, block.a.row_stride, block.a.column_stride, block.b.row_stride, block.b.column_stride,
                  block.y.row_stride, block.y.column_stride]
    for index in range(9):
        strides[index] *= itemsize
    enter_gate()
    loop.function(operands, sizes, strides, loop.data)
    leave_gate()


cdef void multiply_by_blas(const Block* block, Py_ssize_t block_depth, int itemsize, double* partial) noexcept nogil:
    """NumPy's loop cannot add to its output, so later parts of the depth (in float64 only) pass through `partial`."""
    cdef Block part = block[0]
    cdef double[::1] y = borrow(<double*>block.y.data, span(&block.y, block.rows, block.columns))
    cdef Py_ssize_t done, row, column
    part.depth = done = min(block_depth, block.depth)
    call_blas(&part, itemsize)
    part.y = View(<char*>partial, block.columns, 1)
    while done < block.depth:
        part.a.data = block.a.data + done * block.a.column_stride * itemsize
        part.b.data = block.b.data + done * block.b.row_stride * itemsize
        part.depth = min(block_depth, block.depth - done)
        call_blas(&part, itemsize)
        for row in range(block.rows):
            for column in range(block.columns):
                y[row * block.y.row_stride + column * block.y.column_stride] += partial[row * block.columns + column]
        done += part.depth


cdef void multiply_floats(const Plan* plan, const Block* block, float* scratch) noexcept nogil:
    """The FEW and TILE routes. They need contiguous rows in `a` and `y`, so others pass through the scratch."""
    cdef const float* rows[BLOCK_SIDE]
    cdef float* panels = scratch
    cdef float* copied_rows = panels + (plan.block_depth * plan.block_columns if plan.route == TILE else 0)
    cdef const float* a
    cdef Py_ssize_t row, a_stride, done = 0
    cdef Matrix b = Matrix(NULL, 0, block.columns, block.b.row_stride, block.b.column_stride)
    cdef Product product
    start_product(&product)
    product.rows, product.row_count, product.panels, product.columns = rows, block.rows, panels, block.columns
    product.output, product.output_stride = <float*>block.y.data, block.y.row_stride
    if block.y.column_stride != 1:
        product.output, product.output_stride = copied_rows + plan.block_rows * plan.block_depth, block.columns
    while done < block.depth:
        b.data, b.depth = <const float*>block.b.data + done * b.depth_stride, min(plan.block_depth, block.depth - done)
        a, a_stride = <const float*>block.a.data + done * block.a.column_stride, block.a.row_stride
        if block.a.column_stride != 1:
            copy_matrix(<char*>copied_rows, b.depth, 1, <const char*>a, a_stride, block.a.column_stride, block.rows,
                        b.depth, sizeof(float))
            a, a_stride = copied_rows, b.depth
        for row in range(block.rows):
            rows[row] = a + row * a_stride
        if plan.route == FEW:
            multiply_in_place(product.output, product.output_stride, rows, block.rows, &b, done > 0)
        else:
            pack_panels(panels, b.data, b.depth, b.columns, b.depth_stride, b.column_stride)
            product.depth, product.panel_stride, product.ends_panels = b.depth, b.depth * PANEL, True
            multiply(&product)
            product.addend, product.addend_stride = product.output, product.output_stride
        done += b.depth
    if block.y.column_stride != 1:
        copy_matrix(block.y.data, block.y.row_stride, block.y.column_stride, <const char*>product.output,
                    product.output_stride, 1, block.rows, block.columns, sizeof(float))


cdef View view_of(const Operand* operand, bint transposed) noexcept nogil:
    """An axis of size 1 gets the stride that it would have in C order, so that it never hides a fast route."""
    cdef int rows = operand.rank - 2 + transposed, columns = operand.rank - 1 - transposed
    cdef View view = View(NULL, operand.strides[rows], operand.strides[columns] if operand.shape[columns] > 1 else 1)
    if operand.shape[rows] == 1:
        view.row_stride = operand.shape[columns] * view.column_stride
    return view


cdef void orient(Plan* plan, const Call* call, bint transposed) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef int last = call.outputs.rank - 1
    plan.transposed = transposed
    plan.whole.a = view_of(&inputs.b if transposed else &inputs.a, transposed)
    plan.whole.b = view_of(&inputs.a if transposed else &inputs.b, transposed)
    plan.whole.y = view_of(call.outputs, transposed)
    plan.whole.rows = call.outputs.shape[last - 1 + transposed]
    plan.whole.columns = call.outputs.shape[last - transposed]
    plan.whole.depth = inputs.a.shape[last]


cdef Route choose_route(Plan* plan, const Call* call) noexcept nogil:
    cdef const Block* whole = &plan.whole
    cdef int type = call.outputs.type
    orient(plan, call, False)
    if type != FLOAT32 and type != FLOAT64 or <double>whole.rows * whole.depth * whole.columns <= TINY:
        return LOOPS
    if type == FLOAT64:
        return BLAS
    if whole.columns < whole.rows and (whole.columns == 1 or whole.columns <= FEW_ROWS and whole.depth >= 2 * PANEL):
        orient(plan, call, True)
    if whole.rows <= FEW_ROWS and (whole.b.row_stride == 1 or whole.b.column_stride == 1):
        return FEW
    orient(plan, call, False)
    return BLAS if max(whole.rows, whole.depth, whole.columns) <= BLAS_SIDE else TILE


cdef inline Py_ssize_t even_block(Py_ssize_t size, Py_ssize_t limit, Py_ssize_t unit) noexcept nogil:
    """The size of the fewest equal blocks of at most `limit`, in whole units."""
    return ceiling_divide(size, ceiling_divide(size, limit) * unit) * unit


cdef void choose_blocks(Plan* plan, Call* call) noexcept nogil:
    cdef const Block* whole = &plan.whole
    cdef bint takes_dots = whole.b.column_stride != 1 or whole.columns == 1
    if plan.route == TILE:
        plan.block_rows = even_block(whole.rows, BLOCK_SIDE, 6)
        plan.block_depth = even_block(whole.depth, BLOCK_SIDE, PANEL)
        plan.block_columns = even_block(whole.columns, 16 * PANEL, 4 * PANEL)
        if plan.batches.size * ceiling_divide(whole.rows, BLOCK_SIDE) < ENOUGH_TASKS and whole.columns <= 32 * PANEL:
            plan.block_columns = 4 * PANEL
    elif plan.route == FEW:
        plan.block_rows = whole.rows
        plan.block_columns = even_block(whole.columns, 4 * PANEL if takes_dots else STREAMED_COLUMNS, 4 * PANEL)
        plan.block_depth = min(whole.depth, DOT_DEPTH if takes_dots or whole.columns <= 4 * PANEL else STREAMED_DEPTH)
    else:
        plan.block_rows = even_block(whole.rows, BLAS_SIDE, 1)
        plan.block_columns = even_block(whole.columns, BLAS_SIDE, 8)
        plan.block_depth = BLAS_SIDE * BLAS_SIDE // max(plan.block_rows, plan.block_columns)
    if plan.route == BLAS and whole.depth > plan.block_depth:
        call.scratch_bytes = plan.block_rows * plan.block_columns * sizeof(double)
    elif plan.route == TILE or plan.route == FEW:
        call.scratch_bytes = sizeof(float) * (plan.block_rows * (plan.block_depth + plan.block_columns)
                                              + (plan.block_depth * plan.block_columns if plan.route == TILE else 0))


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef Plan* plan = <Plan*>call.plan
    cdef const Operand* y = call.outputs
    cdef Operand walked[3]
    cdef int last = call.outputs.rank - 1
    cdef Failure failure = plan_chain(&plan.chain, call)
    if failure != NULL:
        return failure
    walked[:] = [inputs.a, inputs.b, y[0]]
    if last < 1 or inputs.a.rank != y.rank or inputs.b.rank != y.rank:
        return mismatch()
    if inputs.a.shape[last] != inputs.b.shape[last - 1]:
        return fail(call, "it multiplies rows of {0} elements by columns of {1}", inputs.a.shape[last],
                    inputs.b.shape[last - 1])
    if (inputs.a.shape[last - 1] != y.shape[last - 1] or inputs.b.shape[last] != y.shape[last]
            or not plan_nest(&plan.batches, walked, 3, 2)):
        return mismatch()
    if call.outputs.size == 0:
        call.tasks = 0
        return NULL
    plan.route = choose_route(plan, call)
    choose_blocks(plan, call)
    plan.row_blocks = ceiling_divide(plan.whole.rows, plan.block_rows)
    plan.column_blocks = ceiling_divide(plan.whole.columns, plan.block_columns)
    call.tasks = plan.batches.size * plan.row_blocks * plan.column_blocks
    call.flops = 2.0 * call.outputs.size * plan.whole.depth
    call.nanoseconds = (20 * call.tasks + call.flops / (5 if plan.route == LOOPS else 100) + call.traffic / 50
                        + plan.chain.nanoseconds)
    return NULL


cdef inline void multiply_block(const Plan* plan, const Block* block, int type, char* scratch) noexcept nogil:
    if plan.route == BLAS:
        multiply_by_blas(block, plan.block_depth, 4 if type == FLOAT32 else 8, <double*>scratch)
    elif plan.route != LOOPS:
        multiply_floats(plan, block, <float*>scratch)
    elif type == FLOAT32:
        multiply_by_loops(block, <float*>block.y.data)
    elif type == FLOAT64:
        multiply_by_loops(block, <double*>block.y.data)
    elif type == INT32:
        multiply_by_loops(block, <uint32_t*>block.y.data)
    else:
        multiply_by_loops(block, <uint64_t*>block.y.data)


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Plan* plan = <Plan*>call.plan
    cdef const Block* whole = &plan.whole
    cdef Block block = plan.whole
    cdef Py_ssize_t index[MAX_RANK]
    cdef Py_ssize_t offsets[MAX_NESTED]
    cdef Py_ssize_t batch = begin // (plan.row_blocks * plan.column_blocks), itemsize = call.outputs.itemsize
    cdef Py_ssize_t row = begin // plan.column_blocks % plan.row_blocks * plan.block_rows
    cdef Py_ssize_t column = begin % plan.column_blocks * plan.block_columns
    cdef int a = plan.transposed, b = 1 - plan.transposed  # their places in the nest
    cdef char* left = inputs.b.data if plan.transposed else inputs.a.data
    cdef char* right = inputs.a.data if plan.transposed else inputs.b.data
    cdef Workspace workspace
    cdef Failure failure = NULL
    clear(&workspace)
    locate(&plan.batches, batch, index, offsets)
    while begin < end and failure == NULL:
        block.rows = min(plan.block_rows, whole.rows - row)
        block.columns = min(plan.block_columns, whole.columns - column)
        block.a.data = left + (offsets[a] + row * block.a.row_stride) * itemsize
        block.b.data = right + (offsets[b] + column * block.b.column_stride) * itemsize
        block.y.data = (call.outputs.data
                        + (offsets[2] + row * block.y.row_stride + column * block.y.column_stride) * itemsize)
        multiply_block(plan, &block, call.outputs.type, scratch)
        if plan.chain.step_count and plan.transposed:
            failure = run_chain_on_block(&plan.chain, call, &workspace, batch * whole.columns + column, block.columns,
                                         row, block.rows)
        elif plan.chain.step_count:
            failure = run_chain_on_block(&plan.chain, call, &workspace, batch * whole.rows + row, block.rows, column,
                                         block.columns)
        begin += 1
        column += block.columns
        if column == whole.columns:
            row, column = row + block.rows, 0
        if row == whole.rows:
            batch, row = batch + 1, 0
            advance(&plan.batches, plan.batches.rank - 1, 1, index, offsets)
    return failure


cdef Inputs INPUTS
declare("matmul.product", prepare, run, sizeof(Plan), Contract(
    inputs=[rule(INPUTS.a, "float32|float64|int32|int64|uint64:strided"), rule(INPUTS.b, "same:strided")],
    outputs="same:strided", takes_epilogue=True))
