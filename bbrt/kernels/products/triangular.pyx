"""Cholesky factors and triangular solves, of each matrix in a batch.

Both make a row from an input's row less a combination of the rows made before, so the inner loops run along rows.
"""
from cython cimport floating
from libc.math cimport INFINITY, sqrt
from libc.stdint cimport int64_t

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport (
    FLOAT32, Call, Failure, Operand, borrow, ceiling_divide, fail, mismatch, same_shape,
)


cdef enum:
    BAND = 64   # columns that one task solves for: a few vectors, so that the rows already solved stay in cache
    PARTS = 16  # partial sums of a dot product, which fill a vector

cdef struct SolveInputs:
    Operand a, b  # of a x = b

cdef struct Parameters:
    int64_t lower  # which triangle of `a` counts


cdef inline void eliminate(floating* row, const floating* rows, Py_ssize_t row_stride, const floating* factors,
                           Py_ssize_t factor_stride, Py_ssize_t count, Py_ssize_t width) noexcept nogil:
    """Subtracts from `row` each of `count` other rows times its factor, four in a pass."""
    cdef floating[::1] target = borrow(row, width)
    cdef floating a, b, c, d
    cdef Py_ssize_t column
    for _ in range(count // 4):
        a, b, c, d = factors[0], factors[factor_stride], factors[2 * factor_stride], factors[3 * factor_stride]
        for column in range(width):
            target[column] -= ((a * rows[column] + b * rows[row_stride + column])
                               + (c * rows[2 * row_stride + column] + d * rows[3 * row_stride + column]))
        rows, factors = rows + 4 * row_stride, factors + 4 * factor_stride
    for _ in range(count % 4):
        a = factors[0]
        for column in range(width):
            target[column] -= a * rows[column]
        rows, factors = rows + row_stride, factors + factor_stride


cdef inline floating dot(floating* a, const floating* b, Py_ssize_t count) noexcept nogil:
    cdef floating parts[PARTS]
    cdef floating total = 0
    cdef Py_ssize_t block, index
    for index in range(PARTS):
        parts[index] = 0
    for block in range(count // PARTS):
        for index in range(PARTS):
            parts[index] += a[block * PARTS + index] * b[block * PARTS + index]
    for index in range(count - count % PARTS, count):
        total += a[index] * b[index]
    for index in range(PARTS):
        total += parts[index]
    return total


cdef Failure factor(Call* call, floating* results, Py_ssize_t matrix) noexcept nogil:
    """Reads the lower triangle, and writes the upper factor."""
    cdef Py_ssize_t size = call.outputs.shape[1], row, column
    cdef floating[::1] source = borrow(<floating*>call.operands.data + matrix * size * size, size * size)
    cdef floating[::1] upper = borrow(results + matrix * size * size, size * size)
    cdef floating pivot
    for row in range(size):
        for column in range(row):
            upper[row * size + column] = 0
        for column in range(row, size):
            upper[row * size + column] = source[column * size + row]
        eliminate(&upper[row * size + row], &upper[row], size, &upper[row], size, row, size - row)
        pivot = upper[row * size + row]
        if not 0 < pivot < INFINITY:
            return fail(call, "the matrix is not positive definite (number {0} of its batch)", matrix, 0)
        pivot = <floating>sqrt(pivot)
        for column in range(row, size):
            upper[row * size + column] /= pivot
    return NULL


cdef Failure solve(Call* call, floating* results, Py_ssize_t task) noexcept nogil:
    cdef const SolveInputs* inputs = <SolveInputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef Py_ssize_t size = call.outputs.shape[1], columns = call.outputs.shape[2], bands = ceiling_divide(columns, BAND)
    cdef Py_ssize_t matrix = task // bands, start = task % bands * BAND, width = min(<Py_ssize_t>BAND, columns - start)
    cdef floating[::1] a = borrow(<floating*>inputs.a.data + matrix * size * size, size * size)
    cdef floating[::1] b = borrow(<floating*>inputs.b.data + matrix * size * columns, size * columns)
    cdef floating[::1] x = borrow(results + matrix * size * columns, size * columns)
    cdef Py_ssize_t done, row, first, column
    cdef floating pivot
    for done in range(size):
        row = done if parameters.lower else size - 1 - done
        first = 0 if parameters.lower else row + 1
        pivot = a[row * size + row]
        if pivot == 0:
            return fail(call, "the triangular matrix is singular (number {0} of its batch)", matrix, 0)
        for column in range(row * columns + start, row * columns + start + width):
            x[column] = b[column]
        if done and columns == 1:
            x[row] -= dot(&a[row * size + first], &x[first], done)
        elif done:
            eliminate(&x[row * columns + start], &x[first * columns + start], columns, &a[row * size + first], 1, done,
                      width)
        for column in range(row * columns + start, row * columns + start + width):
            x[column] /= pivot
    return NULL


cdef Failure prepare_cholesky(Call* call) noexcept nogil:
    if not same_shape(call.operands, call.outputs) or call.outputs.shape[1] != call.outputs.shape[2]:
        return mismatch()
    call.tasks = call.outputs.shape[0] if call.outputs.size else 0
    call.flops = <double>call.outputs.size * call.outputs.shape[1] / 3
    call.nanoseconds = 20 + call.outputs.size + call.flops / 16
    return NULL


cdef Failure run_cholesky(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef Failure failure = NULL
    while begin < end and failure == NULL:
        if call.outputs.type == FLOAT32:
            failure = factor(call, <float*>call.outputs.data, begin)
        else:
            failure = factor(call, <double*>call.outputs.data, begin)
        begin += 1
    return failure


cdef Failure prepare_solve(Call* call) noexcept nogil:
    cdef const SolveInputs* inputs = <SolveInputs*>call.operands
    cdef const Py_ssize_t* shape = inputs.a.shape
    if (not same_shape(&inputs.b, call.outputs) or shape[0] != call.outputs.shape[0]
            or not shape[1] == shape[2] == call.outputs.shape[1]):
        return mismatch()
    call.tasks = shape[0] * ceiling_divide(call.outputs.shape[2], BAND) if call.outputs.size else 0
    call.flops = <double>call.outputs.size * shape[1]
    call.nanoseconds = 20 + call.outputs.size + call.flops / 16
    return NULL


cdef Failure run_solve(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef Failure failure = NULL
    while begin < end and failure == NULL:
        if call.outputs.type == FLOAT32:
            failure = solve(call, <float*>call.outputs.data, begin)
        else:
            failure = solve(call, <double*>call.outputs.data, begin)
        begin += 1
    return failure


cdef SolveInputs SOLVE_INPUTS
cdef Parameters PARAMETERS
declare("triangular.cholesky", prepare_cholesky, run_cholesky, 0,
        Contract(inputs="float32|float64:dense:3", outputs="same:dense:3"))
declare("triangular.solve", prepare_solve, run_solve, 0, Contract(
    inputs=[rule(SOLVE_INPUTS.a, "float32|float64:dense:3"), rule(SOLVE_INPUTS.b, "same:dense:3")],
    outputs="same:dense:3", parameters=PARAMETERS))
