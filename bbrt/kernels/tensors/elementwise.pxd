from libc.stdint cimport int64_t

from bbrt.kernels.tensors.blocks cimport BlockFunction
from bbrt.kernels.base.kernel cimport MAX_NESTED, Call, Failure, Nest


cpdef enum:  # The compiler splits a chain that is over these. Each sizes a fixed array, in the plan or in a workspace.
    MAX_INPUTS = MAX_NESTED - 1
    MAX_STEPS = 32
    MAX_REGISTERS = 24

cdef enum:
    BLOCK = 512  # elements: ten float32 blocks leave a third of a 32 KB cache free
    REGISTER_BYTES = BLOCK * 8 + 2048 + 192  # the odd size spreads the blocks over the cache's sets

cdef struct Step:
    BlockFunction apply  # NULL for a cast
    int function
    int source_type
    int result_type
    int result
    int a
    int b
    int c
    bint widens_in_place  # it would overwrite elements of `a` before reading them, so `a` moves to a spare block

cdef struct Chain:
    int step_count
    int first_operand
    int block  # elements
    bint reads_output
    double nanoseconds
    Step steps[MAX_STEPS]
    Nest nest

cdef struct Workspace:  # one thread's blocks, and what each holds, so that constants are spread out only once
    const char* source[MAX_NESTED]
    Py_ssize_t columns[MAX_NESTED]
    Py_ssize_t count[MAX_NESTED]
    char* memory  # the thread's, found on first need: the blocks would not fit a small stack


cdef Failure plan_chain(Chain* chain, const Call* call) noexcept nogil
cdef Failure run_chain(const Chain* chain, const Call* call, Workspace* workspace, Py_ssize_t begin,
                       Py_ssize_t end) noexcept nogil
cdef Failure run_chain_on_block(const Chain* chain, const Call* call, Workspace* workspace, Py_ssize_t first_row,
                                Py_ssize_t rows, Py_ssize_t first_column, Py_ssize_t columns) noexcept nogil


cdef inline void clear(Workspace* workspace) noexcept nogil:
    cdef int index
    workspace.memory = NULL
    for index in range(MAX_NESTED):
        workspace.source[index] = NULL
