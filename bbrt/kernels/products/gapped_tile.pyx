"""The float32 tile for weights with gaps: places that the compiler added, where no input may have any effect.

A gap is +0, and the model's own zeros are -0. Only a NaN or an infinity tells a gap from a zero, and it leaves a NaN.
So the plain tile runs first, and a slower one only after that has happened.
"""
from libc.math cimport isnan

from bbrt.kernels.base.simd cimport LANES, load, load_part, splat, sum_lanes, vf
from bbrt.kernels.products.tile cimport Chunk, multiply
from bbrt.kernels.products.tiling cimport GAPPED_FLOATS, tiles_of_any_size


cdef void run_gapped(const Product* product, Chunk* chunk, Py_ssize_t count, Py_ssize_t rows) noexcept nogil:
    tiles_of_any_size(product, chunk, count, rows, GAPPED_FLOATS)


cdef bint may_hold_nan(const Product* product) noexcept nogil:
    cdef Py_ssize_t vector, whole = product.columns // LANES, rest = product.columns % LANES
    cdef const float* output = product.output
    cdef vf partial, total = splat(0)
    for _ in range(product.row_count):
        partial = load_part(output + whole * LANES, rest) if rest else splat(0)
        for vector in range(whole):
            partial += load(output + vector * LANES)
        total += partial
        output += product.output_stride
    return isnan(sum_lanes(total))


cdef void multiply_around_gaps(const Product* product) noexcept nogil:
    """The addend must not be the output."""
    cdef Product careful
    multiply(product)
    if may_hold_nan(product):
        careful = product[0]
        careful.run_tiles = run_gapped
        multiply(&careful)
