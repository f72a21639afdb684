from libc.stdint cimport uint32_t

from bbrt.kernels.base.kernel cimport Call, Failure, Nest, Operand, Prepare, Run


cdef enum:
    MAX_RULES = 24

cdef struct Rule:  # what a signature asks of one operand
    uint32_t types  # one bit per element type, or none for the type of the first operand
    int layout
    int rank        # -1 for any

cdef struct Definition:
    Prepare prepare
    Run run
    size_t plan_bytes
    bint flushes_denormals
    int inputs
    int outputs
    bint more_inputs
    int parameters
    Rule rules[MAX_RULES]


cdef class Kernel:
    cdef Definition definition
    cdef readonly tuple input_layouts, output_layouts


cdef int register(str name, Prepare prepare, Run run, size_t plan_bytes, str signature, int parameters=*,
                  bint flushes_denormals=*) except -1
cpdef Kernel find(str name)
cdef int itemsize_of(int type) noexcept nogil
cdef bint is_dense(const Operand* operand) noexcept nogil
cdef bint measure(Operand* operand) noexcept nogil
cdef Failure prepare_call(const Definition* definition, Call* call) noexcept nogil
cdef bint plan_nest(Nest* nest, const Operand* operands, int count, int inner_axes) noexcept nogil
