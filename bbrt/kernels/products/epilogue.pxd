"""What the kernels on the tile share: their inputs, how they divide their work, and what follows each block's sums.

That is the epilogue: an addend and an activation while the sums are in registers, and then a chain.
"""
from bbrt._kernels cimport Contract, rule
from bbrt.kernels.products.activation cimport Activation, ActivationParameters, read_activation
from bbrt.kernels.tensors.elementwise cimport Chain, Workspace, clear, plan_chain, run_chain_on_block
from bbrt.kernels.base.kernel cimport (
    Call, Failure, Operand, ceiling_divide, floats, last_size, mismatch, row_stride_of, same_shape,
)
from bbrt.kernels.products.tile cimport PANEL, TILE_ROWS, Product, multiply
from bbrt.kernels.base.prefetch cimport MAX_REGIONS, STREAMED_BYTES, Prefetcher, expect, forget, spread


cdef enum:
    BLOCK_FLOATS = 65536  # of a block's rows, which are read again for each panel: half of a small L2 cache
    MIN_BLOCK_ROWS = 48   # eight of the tallest tiles, which share the fetching of each chunk of weights
    MAX_BLOCK_ROWS = 192  # more would hardly save reading weights, and the table of rows is on the stack
    TASK_COLUMNS = 4 * PANEL  # whole tiles of four vectors on every instruction set
    MAX_STREAMED_COLUMNS = 512  # a wider block of the output would push the current one out of the cache
    THREAD_FLOPS = 400000  # the pool gives a thread no less than 4 microseconds of work
    WEIGHT_ROWS = 8        # fetching a task's weights costs about as much as multiplying this many rows by them
    ROW_COLUMNS = 12       # and finding and fetching its rows, in narrower tiles, as much as this many columns
    EXTRA_ROUNDS = 3       # more tasks for each thread than this hardly even out the work further

# Computes a product that is aimed at the output from `column` on.
ctypedef void (*Multiply)(Product* product, const Call* call, Py_ssize_t column) noexcept nogil
ctypedef void (*FindRows)(Product* product, const Call* call, Py_ssize_t first_row) noexcept nogil

cdef struct ProductInputs:  # a kernel with more inputs starts its own struct with this one
    Operand x, weights
    Operand bias    # padded to whole panels
    Operand addend  # of rank 0 for none

cdef struct Stream:  # an operand that is shaped like the output, and too large to stay in the cache
    const Operand* operand
    Py_ssize_t stride

cdef struct Epilogue:
    Multiply multiply
    Py_ssize_t rows
    Py_ssize_t columns
    Py_ssize_t output_stride
    Py_ssize_t addend_stride  # -1 without an addend
    Py_ssize_t block_rows
    Py_ssize_t task_columns   # whole panels, up to TASK_COLUMNS
    Py_ssize_t column_tasks   # a task is one block of rows by that many columns
    Stream streams[MAX_REGIONS - 1]
    int stream_count
    Py_ssize_t input_pace  # floats of a large input that each row of the output moves on by, or else 0
    Py_ssize_t input_lead  # how far ahead of that its window reaches
    Activation activation
    Chain chain


cdef inline list product_rules(const char* x, const char* weights):
    cdef ProductInputs inputs
    return [rule(inputs.x, x), rule(inputs.weights, weights), rule(inputs.bias, "float32:dense"),
            rule(inputs.addend, "float32:matrix")]


cdef inline list float_rules():
    return product_rules("float32:rows", "float32:dense:3")


cdef inline Contract product_contract(list rules, dict parameters, bint takes_addend):
    return Contract(inputs=rules, outputs="float32:matrix", parameters=parameters, takes_epilogue=True,
                    takes_addend=takes_addend, overwrites=["addend"])


cdef inline void multiply_floats(Product* product, const Call* call, Py_ssize_t column) noexcept nogil:
    multiply(product)


cdef inline Py_ssize_t useful_threads(const Call* call, double flops) noexcept nogil:
    return <Py_ssize_t>min(<double>call.threads, 1 + flops / THREAD_FLOPS)


cdef inline void add_stream(Epilogue* epilogue, const Operand* operand, const Operand* output) noexcept nogil:
    if (epilogue.stream_count < MAX_REGIONS - 1 and operand.itemsize == 4 and same_shape(operand, output)
            and row_stride_of(operand) >= epilogue.columns):
        epilogue.streams[epilogue.stream_count] = Stream(operand, row_stride_of(operand))
        epilogue.stream_count += 1


cdef inline void find_streams(Epilogue* epilogue, const Call* call) noexcept nogil:
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef int index
    epilogue.stream_count = epilogue.input_pace = epilogue.input_lead = 0
    if inputs.x.size * 4 >= STREAMED_BYTES and inputs.x.span < 2 * inputs.x.size:
        epilogue.input_pace = inputs.x.span // max(epilogue.rows, 1)
    if call.outputs.size * 4 >= STREAMED_BYTES:
        add_stream(epilogue, &inputs.addend, call.outputs)
        for index in range(call.outputs - call.chain_inputs):
            add_stream(epilogue, &call.chain_inputs[index], call.outputs)
        add_stream(epilogue, call.outputs, call.outputs)


cdef inline Py_ssize_t count_blocks(const Epilogue* epilogue, Py_ssize_t row_floats) noexcept nogil:
    """Each block reads all the weights, so a rest of less than a third of a block is shared out among the others."""
    cdef Py_ssize_t fitting = BLOCK_FLOATS // max(row_floats, 1)
    cdef Py_ssize_t rows = min(max(fitting, <Py_ssize_t>MIN_BLOCK_ROWS), <Py_ssize_t>MAX_BLOCK_ROWS)
    return max(1, (epilogue.rows + rows * 2 // 3) // rows)


cdef inline Py_ssize_t rows_of_block(const Epilogue* epilogue, Py_ssize_t blocks) noexcept nogil:
    return max(1, ceiling_divide(epilogue.rows, blocks * TILE_ROWS)) * TILE_ROWS


cdef inline double columns_of_thread(const Epilogue* epilogue, Py_ssize_t columns, Py_ssize_t across,
                                     Py_ssize_t tasks) noexcept nogil:
    """The last of the tasks `across` may be narrow, which helps only a thread that has several."""
    return max(<double>min(columns, epilogue.columns), <double>tasks * epilogue.columns / across)


cdef inline double time_of(const Epilogue* epilogue, Py_ssize_t rows, Py_ssize_t columns,
                           Py_ssize_t threads) noexcept nogil:
    """The work of the busiest thread, with tasks of this size. Neighbouring tasks share their rows."""
    cdef Py_ssize_t across = ceiling_divide(epilogue.columns, columns)
    cdef Py_ssize_t rounds = ceiling_divide(ceiling_divide(epilogue.rows, rows) * across, threads)
    return ((min(rows, epilogue.rows) + WEIGHT_ROWS)
            * (columns_of_thread(epilogue, columns, across, rounds) + ceiling_divide(rounds, across) * ROW_COLUMNS))


cdef inline void divide_among(Epilogue* epilogue, Py_ssize_t blocks, Py_ssize_t threads) noexcept nogil:
    """Tries smaller tasks, in numbers that give each thread as many."""
    cdef Py_ssize_t across, rounds, fewest, rows, columns = TASK_COLUMNS
    cdef double time, best = time_of(epilogue, epilogue.block_rows, columns, threads)
    while columns >= PANEL:
        across = ceiling_divide(epilogue.columns, columns)
        fewest = ceiling_divide(blocks * across, threads)
        for rounds in range(fewest, fewest + EXTRA_ROUNDS):
            rows = rows_of_block(epilogue, rounds * threads // across)
            time = time_of(epilogue, rows, columns, threads)
            if time < best:
                best, epilogue.block_rows, epilogue.task_columns = time, rows, columns
        columns //= 2


cdef inline Failure prepare_epilogue(Epilogue* epilogue, Call* call, const ActivationParameters* activation,
                                     Multiply function, Py_ssize_t row_floats) noexcept nogil:
    """`row_floats` is how much new input each row of the output reads."""
    cdef const Operand* addend = &(<ProductInputs*>call.operands).addend
    cdef Py_ssize_t blocks, threads
    epilogue.multiply, epilogue.activation = function, read_activation(activation)
    epilogue.columns = last_size(call.outputs)
    epilogue.rows = call.outputs.size // max(epilogue.columns, 1)
    epilogue.output_stride = row_stride_of(call.outputs)
    epilogue.addend_stride = row_stride_of(addend) if addend.rank else -1
    if addend.rank and not same_shape(addend, call.outputs):
        return mismatch()
    blocks = count_blocks(epilogue, row_floats)
    epilogue.block_rows, epilogue.task_columns = rows_of_block(epilogue, blocks), TASK_COLUMNS
    threads = useful_threads(call, 2.0 * (epilogue.rows + WEIGHT_ROWS) * (<ProductInputs*>call.operands).weights.size)
    if threads > 1 and call.outputs.size:
        divide_among(epilogue, blocks, threads)
    epilogue.column_tasks = ceiling_divide(epilogue.columns, epilogue.task_columns)
    find_streams(epilogue, call)
    call.tasks = ceiling_divide(epilogue.rows, epilogue.block_rows) * epilogue.column_tasks
    return plan_chain(&epilogue.chain, call)


cdef inline void expect_rows(Prefetcher* prefetcher, const Epilogue* epilogue, const Call* call, Py_ssize_t row,
                             Py_ssize_t rows) noexcept nogil:
    """All that some whole rows of the output read and write, but for the weights."""
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef const Stream* stream
    cdef int index
    forget(prefetcher)
    for index in range(epilogue.stream_count):
        stream = &epilogue.streams[index]
        expect(prefetcher, <float*>stream.operand.data + row * stream.stride, epilogue.columns, stream.stride, rows)
    expect(prefetcher, <float*>inputs.x.data + row * epilogue.input_pace + epilogue.input_lead,
           rows * epilogue.input_pace, 0, 1)


cdef inline Failure run_blocks(const Epilogue* epilogue, const Call* call, Product* product, FindRows find_rows,
                               Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    """Runs tasks. `product` comes with its depth, its first panel, and a table for `find_rows` to fill."""
    cdef const ProductInputs* inputs = <ProductInputs*>call.operands
    cdef const float* panels = product.panels
    cdef Py_ssize_t row, task, tasks, column
    cdef Workspace workspace
    cdef Prefetcher prefetcher
    cdef bint is_streamed = (epilogue.stream_count or epilogue.input_pace) and epilogue.columns <= MAX_STREAMED_COLUMNS
    cdef Failure failure = NULL
    clear(&workspace)
    product.output_stride, product.addend_stride = epilogue.output_stride, epilogue.addend_stride
    product.activation = &epilogue.activation if epilogue.activation.curve or epilogue.activation.clamps else NULL
    while begin < end and failure == NULL:
        row, task = begin // epilogue.column_tasks * epilogue.block_rows, begin % epilogue.column_tasks
        tasks, column = min(end - begin, epilogue.column_tasks - task), task * epilogue.task_columns
        product.row_count = min(epilogue.block_rows, epilogue.rows - row)
        product.columns = min(tasks * epilogue.task_columns, epilogue.columns - column)
        product.panels = panels + column // PANEL * product.panel_stride
        product.ends_panels = column + product.columns == epilogue.columns
        product.bias = &floats(&inputs.bias)[column]
        product.output = &floats(call.outputs)[row * epilogue.output_stride + column]
        if epilogue.addend_stride >= 0:
            product.addend = &floats(&inputs.addend)[row * epilogue.addend_stride + column]
        product.prefetcher = NULL
        if is_streamed and begin + tasks < end:
            expect_rows(&prefetcher, epilogue, call, row + epilogue.block_rows, epilogue.block_rows)
            spread(&prefetcher, <double>product.row_count * product.columns * product.segments * product.depth)
            product.prefetcher = &prefetcher
        find_rows(product, call, row)
        epilogue.multiply(product, call, column)
        failure = run_chain_on_block(&epilogue.chain, call, &workspace, row, product.row_count, column, product.columns)
        begin += tasks
    return failure
