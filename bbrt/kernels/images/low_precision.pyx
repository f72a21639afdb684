"""Dense and convolution kernels in bfloat16 and int8, on the rows that low_precision_rows.pyx makes.

Those for bytes ignore the addend. With an int32 output, they give the exact sums.
"""
from libc.stdint cimport int64_t

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport FLOAT32, REPEATED, Call, Failure, Operand, floats, mismatch
from bbrt.kernels.images cimport convolution
from bbrt.kernels.images.windows cimport ConvolutionParameters, Window, read_windows
from bbrt.kernels.products cimport dense
from bbrt.kernels.products.activation cimport ActivationParameters
from bbrt.kernels.products.bfloat_tile cimport run_bfloats
from bbrt.kernels.products.byte_tile cimport byte_tile
from bbrt.kernels.products.epilogue cimport Multiply, ProductInputs, product_contract, product_rules
from bbrt.kernels.products.tile cimport Product, multiply


cdef struct ByteInputs:
    ProductInputs product
    Operand starts, scales  # of each column's sum, padded as the bias is

cdef struct DenseByteParameters:
    ActivationParameters activation
    int64_t small  # whether no weight is larger than the byte tile's SMALL_WEIGHT

cdef struct ConvolutionByteParameters:
    ActivationParameters activation
    int64_t small
    int64_t padding  # the word to pad with
    int64_t axis_count
    Window windows[REPEATED]


cdef void multiply_bfloats(Product* product, const Call* call, Py_ssize_t column) noexcept nogil:
    product.run_tiles = run_bfloats
    multiply(product)


cdef inline void multiply_bytes(Product* product, const Call* call, Py_ssize_t column, bint small) noexcept nogil:
    cdef const ByteInputs* inputs = <ByteInputs*>call.operands
    product.run_tiles = byte_tile(small)
    product.starts = <const int*>inputs.starts.data + column
    if call.outputs.type == FLOAT32:
        product.scales = &floats(&inputs.scales)[column]
    multiply(product)


cdef void multiply_any_bytes(Product* product, const Call* call, Py_ssize_t column) noexcept nogil:
    multiply_bytes(product, call, column, False)


cdef void multiply_small_bytes(Product* product, const Call* call, Py_ssize_t column) noexcept nogil:
    multiply_bytes(product, call, column, True)


cdef Multiply byte_multiply(bint small) noexcept nogil:
    if small:
        return multiply_small_bytes
    return multiply_any_bytes


cdef bint has_columns(const Call* call) noexcept nogil:
    cdef const ByteInputs* inputs = <ByteInputs*>call.operands
    return inputs.starts.size == inputs.scales.size == inputs.product.bias.size


cdef Failure prepare_dense_bfloats(Call* call) noexcept nogil:
    return dense.prepare_panels(call, &(<dense.DenseParameters*>call.parameters).activation, multiply_bfloats)


cdef Failure prepare_dense_bytes(Call* call) noexcept nogil:
    cdef const DenseByteParameters* parameters = <DenseByteParameters*>call.parameters
    if not has_columns(call):
        return mismatch()
    return dense.prepare_panels(call, &parameters.activation, byte_multiply(parameters.small))


cdef Failure prepare_convolve_bfloats(Call* call) noexcept nogil:
    return convolution.prepare_windows(call, multiply_bfloats)


cdef Failure prepare_convolve_bytes(Call* call) noexcept nogil:
    cdef const ConvolutionByteParameters* parameters = <ConvolutionByteParameters*>call.parameters
    cdef convolution.Convolution* plan = <convolution.Convolution*>call.plan
    if not has_columns(call) or not read_windows(&plan.windows, call, parameters.windows, parameters.axis_count):
        return mismatch()
    plan.group_columns = 0
    return convolution.prepare_segments(call, &parameters.activation, byte_multiply(parameters.small),
                                        parameters.padding)


cdef list word_rules():
    return product_rules("uint32:rows", "uint32:dense:3")


cdef Contract byte_contract(dict parameters):
    cdef ByteInputs inputs
    rules = [rule(inputs.product.x, "uint32:rows"), rule(inputs.product.weights, "uint32:dense:3"),
             rule(inputs.product.bias, "float32:dense"), rule(inputs.product.addend, "float32:matrix"),
             rule(inputs.starts, "int32:dense"), rule(inputs.scales, "float32:dense")]
    return Contract(inputs=rules, outputs="float32|int32:matrix", parameters=parameters, takes_epilogue=True)


cdef dense.DenseParameters DENSE
cdef DenseByteParameters DENSE_BYTES
cdef ConvolutionParameters CONVOLUTION
cdef ConvolutionByteParameters CONVOLUTION_BYTES
declare("low_precision.dense_bfloats", prepare_dense_bfloats, dense.run, sizeof(dense.Dense),
        product_contract(word_rules(), DENSE, takes_addend=True))
declare("low_precision.dense_bytes", prepare_dense_bytes, dense.run, sizeof(dense.Dense), byte_contract(DENSE_BYTES))
declare("low_precision.convolve_bfloats", prepare_convolve_bfloats, convolution.run, sizeof(convolution.Convolution),
        product_contract(word_rules(), CONVOLUTION, takes_addend=True))
declare("low_precision.convolve_bytes", prepare_convolve_bytes, convolution.run, sizeof(convolution.Convolution),
        byte_contract(CONVOLUTION_BYTES))
