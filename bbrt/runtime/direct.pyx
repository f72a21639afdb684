"""Runs one kernel on arrays, with no program: for folding constants, and for testing kernels."""
cimport numpy as cnp
from libc.stdint cimport int64_t, uintptr_t

from bbrt._kernels cimport Kernel, find, measure, prepare_call
from bbrt.kernels.base.kernel cimport MAX_RANK, Call, Failure, Operand
from bbrt.runtime.pool cimport dispatch

import numpy as np

from bbrt.errors import RunError

cnp.import_array()


cdef void* zeroed(Py_ssize_t size, list owned) except NULL:
    cdef cnp.ndarray block = np.zeros(size + 64, np.uint8)
    owned.append(block)
    return <void*>((<uintptr_t>block.data + 63) & ~<uintptr_t>63)


def run_kernel(str name, list inputs, list outputs, list parameters):
    """Operands are (element type, aligned array) pairs. kernels/arguments.py puts them and the parameters in order."""
    cdef Kernel kernel = find(name)
    cdef cnp.ndarray array, numbers = np.array(parameters, np.int64)
    cdef list owned = []
    cdef Operand* operand
    cdef Call call
    cdef Failure failure = NULL
    cdef char* scratch
    cdef Py_ssize_t* strides = <Py_ssize_t*>zeroed((len(inputs) + len(outputs)) * MAX_RANK * 8, owned)
    call.operands = <Operand*>zeroed((len(inputs) + len(outputs)) * sizeof(Operand), owned)
    call.input_count, call.output_count, call.outputs = len(inputs), len(outputs), call.operands + len(inputs)
    call.parameters, call.parameter_count = <int64_t*>numbers.data, len(parameters)
    call.plan, call.threads = zeroed(kernel.definition.plan_bytes, owned), 1
    call.details[0] = call.details[1] = 0
    for index, (element, array) in enumerate(inputs + outputs):
        operand = &call.operands[<int>index]
        operand.data, operand.type, operand.itemsize = array.data, element, array.itemsize
        operand.rank, operand.shape = array.ndim, <Py_ssize_t*>array.shape
        operand.strides = strides + <int>index * MAX_RANK
        for axis in range(min(operand.rank, MAX_RANK)):
            operand.strides[axis] = array.strides[axis] // operand.itemsize
        if operand.rank > MAX_RANK or not measure(operand):
            raise RunError("an operand has too many axes, or negative strides")
    failure = prepare_call(&kernel.definition, &call)
    if failure == NULL:
        scratch, call.shared = <char*>zeroed(call.scratch_bytes, owned), <char*>zeroed(call.shared_bytes, owned)
        with nogil:
            failure = dispatch(&kernel.definition, &call, 0, call.early_tasks, 1, scratch)
            if failure == NULL:
                failure = dispatch(&kernel.definition, &call, call.early_tasks, call.tasks, 1, scratch)
    if failure != NULL:
        raise RunError(failure.decode().format(call.details[0], call.details[1]))
