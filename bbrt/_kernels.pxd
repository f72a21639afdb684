from libc.stdint cimport uint32_t

from bbrt.kernels.base.kernel cimport Call, Failure, Nest, Operand, Prepare, Run


cdef enum:
    MAX_RULES = 24  # operands of a contract, with plenty to spare

cdef struct Rule:  # what a contract asks of one operand
    uint32_t types  # one bit per element type, or none for the type of the first operand
    int layout
    int rank        # -1 for any

cdef struct Definition:
    Prepare prepare
    Run run
    size_t plan_bytes
    int inputs
    int outputs
    bint takes_epilogue
    int parameters  # before any that repeat
    int repeat_size
    Rule rules[MAX_RULES]


cdef extern from *:
    """
    #define RULE(field, text) Py_BuildValue("nss", (Py_ssize_t)&(field), #field, text)
    """
    # Pairs a rule with a field of a struct of operands. The field gives the operand its name and its place.
    tuple rule "RULE"(Operand field, const char* text)


cdef class Contract:
    cdef Definition definition  # all but the kernel's functions and the size of its plan
    cdef readonly tuple inputs, outputs, input_layouts, output_layouts, overwrites
    cdef readonly dict parameters
    cdef readonly str repeated, counter
    cdef readonly bint takes_epilogue, takes_addend, pure


cdef class Kernel:
    cdef Definition definition
    cdef readonly Contract contract


cdef int declare(str name, Prepare prepare, Run run, size_t plan_bytes, Contract contract) except -1
cpdef Kernel find(str name)
cdef int itemsize_of(int type) noexcept nogil
cdef bint is_dense(const Operand* operand) noexcept nogil
cdef bint measure(Operand* operand) noexcept nogil
cdef Failure prepare_call(const Definition* definition, Call* call) noexcept nogil
cdef bint plan_nest(Nest* nest, const Operand* operands, int count, int inner_axes) noexcept nogil
