cimport cython
from libc.stdint cimport int64_t

from bbrt._kernels cimport Definition
from bbrt.kernels.base.kernel cimport Call, Failure
from bbrt.runtime.heap cimport Heap
from bbrt.runtime.sizes cimport SizeStep


cdef enum:  # the instructions that program.py describes, and any kernel
    BIND, REQUIRE, READ_SIZES, SET_SIZES, JUMP, LOOP, ALLOCATE, FREE, MOVE, APPEND, HOST, KERNEL

cdef struct Region:
    char* data
    Py_ssize_t size      # how many bytes operands may use
    Py_ssize_t capacity  # how many the arena has allocated, or has lent it for now
    bint is_scratch      # the others belong to the model or the caller
    bint is_writable
    bint is_on_heap       # it has a chunk of the heap for part of a run, and `bind` does not reserve it
    bint is_used         # by an instruction that is not skipped
    bint borrows         # that chunk is another region's
    Py_ssize_t start     # of that chunk

cdef struct Place:
    const int64_t* code  # the operand as it stands in the op list
    Region* region
    Py_ssize_t offset
    Py_ssize_t chunk_needed  # the bytes that a region on the heap must have when the operand is used

cdef struct Instruction:
    int kind
    int threads
    bint uses_heap
    bint is_skipped  # no output that the call wants needs it, so it is neither prepared nor run
    const Definition* definition
    Place* places
    const int64_t* parameter_registers
    int64_t version  # for BIND: the arena's version when it last bound
    Call call


@cython.final
cdef class Arena:
    cdef object program
    cdef list kernels, owned
    cdef bytes selection  # from selection.py
    cdef list rehearsed   # None, unless jobs are to be rehearsed, and their times put here
    cdef Instruction* instructions
    cdef Py_ssize_t instruction_count, register_count, region_count, step_count
    cdef int64_t* registers
    cdef Region* regions
    cdef const SizeStep* steps
    cdef Region workspace
    cdef Heap heap
    cdef Region** heap_regions
    cdef Py_ssize_t heap_region_count
    cdef int64_t version
    cdef int threads
    cdef readonly Py_ssize_t allocated
    cdef Py_ssize_t max_memory
    cdef bint exhausted     # memory was refused, which might not have been if earlier calls had left none behind
    cdef Py_ssize_t failed  # the instruction that a failure came from

    cdef void* allocate(self, Py_ssize_t size) except NULL
    cdef Py_ssize_t decode(self, Instruction* instruction, const int64_t* code, Py_ssize_t available,
                           list kinds) except -1
    cdef int find_heap_regions(self) except -1
    cdef int select(self, bytes selection) except -1
    cdef Failure admit(self, double extra, Call* call) noexcept nogil
    cdef Failure refuse(self, Py_ssize_t size, Call* call) noexcept nogil
    cdef Failure grow(self, Region* region, Py_ssize_t size, Call* call) noexcept nogil
    cdef Failure prepare(self, Instruction* instruction) noexcept nogil
    cdef Failure bind(self, Py_ssize_t position) noexcept nogil
    cdef Failure bind_stretch(self, Py_ssize_t position) noexcept nogil


cdef inline void set_register(Arena arena, int64_t index, int64_t value) noexcept nogil:
    if arena.registers[index] != value:
        arena.registers[index] = value
        arena.version += 1
