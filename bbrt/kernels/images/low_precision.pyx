"""Dense and convolution kernels in bfloat16 and int8, on the rows that low_precision_rows.pyx makes.

Those for bytes ignore the addend, and take two more inputs and one more parameter: each column's int32 start and its
scale, padded as the bias is, and whether every weight lies from -64 to 64. An int32 output gets the exact sums.
"""
from bbrt._kernels cimport register
from bbrt.kernels.images cimport convolution
from bbrt.kernels.products cimport dense
from bbrt.kernels.products.activation cimport ACTIVATION_PARAMETERS
from bbrt.kernels.products.bfloat_tile cimport run_bfloats
from bbrt.kernels.products.byte_tile cimport byte_tile
from bbrt.kernels.products.epilogue cimport Variant
from bbrt.kernels.base.kernel cimport FLOAT32, Call, Failure, floats, mismatch
from bbrt.kernels.products.tile cimport Product, multiply
from bbrt.kernels.images.windows cimport AXIS_PARAMETERS


cdef void multiply_bfloats(Product* product, const Call* call, Py_ssize_t column) noexcept nogil:
    product.run_tiles = run_bfloats
    multiply(product)


cdef inline void multiply_bytes(Product* product, const Call* call, Py_ssize_t column, bint small) noexcept nogil:
    product.run_tiles = byte_tile(small)
    product.starts = <const int*>call.operands[4].data + column
    if call.outputs.type == FLOAT32:
        product.scales = &floats(&call.operands[5])[column]
    multiply(product)


cdef void multiply_any_bytes(Product* product, const Call* call, Py_ssize_t column) noexcept nogil:
    multiply_bytes(product, call, column, False)


cdef void multiply_small_bytes(Product* product, const Call* call, Py_ssize_t column) noexcept nogil:
    multiply_bytes(product, call, column, True)


cdef Variant bytes_variant(bint small) noexcept nogil:
    if small:
        return Variant(multiply_small_bytes, 2, 1)
    return Variant(multiply_any_bytes, 2, 1)


cdef bint has_columns(const Call* call) noexcept nogil:
    return call.operands[4].size == call.operands[5].size == call.operands[2].size


cdef Failure prepare_dense_bfloats(Call* call) noexcept nogil:
    return dense.prepare_panels(call, Variant(multiply_bfloats, 0, 0))


cdef Failure prepare_dense_bytes(Call* call) noexcept nogil:
    cdef Variant variant = bytes_variant(call.parameters[ACTIVATION_PARAMETERS])
    return dense.prepare_panels(call, variant) if has_columns(call) else mismatch()


cdef Failure prepare_convolve_bfloats(Call* call) noexcept nogil:
    return convolution.prepare_windows(call, Variant(multiply_bfloats, 0, 0), 0)


cdef Failure prepare_convolve_bytes(Call* call) noexcept nogil:
    """A further parameter, just after the windows', is the word to pad with."""
    cdef int first = ACTIVATION_PARAMETERS + AXIS_PARAMETERS * (call.operands.rank - 2)
    cdef Variant variant
    if call.operands.rank < 3 or call.parameter_count < first + 2 or not has_columns(call):
        return mismatch()
    variant = bytes_variant(call.parameters[first + 1])
    variant.parameters += 1
    return convolution.prepare_windows(call, variant, call.parameters[first])


OPERANDS = "uint32:rows uint32:dense:3 float32:dense float32:matrix"
BFLOATS = f"{OPERANDS} ... -> float32:matrix"
BYTES = f"{OPERANDS} int32:dense float32:dense ... -> float32|int32:matrix"
register("low_precision.dense_bfloats", prepare_dense_bfloats, dense.run, sizeof(dense.Dense), BFLOATS,
         ACTIVATION_PARAMETERS, True)
register("low_precision.dense_bytes", prepare_dense_bytes, dense.run, sizeof(dense.Dense), BYTES,
         ACTIVATION_PARAMETERS + 1, True)
register("low_precision.convolve_bfloats", prepare_convolve_bfloats, convolution.run, sizeof(convolution.Convolution),
         BFLOATS, ACTIVATION_PARAMETERS, True)
register("low_precision.convolve_bytes", prepare_convolve_bytes, convolution.run, sizeof(convolution.Convolution),
         BYTES, ACTIVATION_PARAMETERS, True)
