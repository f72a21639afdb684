"""What a kernel sees. Kernels know nothing of graphs or threads.

A kernel reads its operands and parameters through structs of its own, which it lays over the call's arrays. Its
`Contract`, in bbrt/_kernels.pyx, is made from the same structs.

`prepare` runs once per input shape. By then the call is known to keep the contract, and the operands to lie inside
their regions; it checks that they agree with each other and with the parameters, fills its plan and counts its tasks.
It must not keep or read `data`, which moves between calls. `run` does a range of tasks, on any thread; its results must
not depend on how the tasks are grouped. Both return NULL, or a message in which {0} and {1} stand for `call.details`.
"""
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from bbrt.tensor_types cimport *  # no-cython-lint


cdef enum:
    MAX_NESTED = 12  # operands that one loop nest can walk: enough for a chain's inputs, in a plan of modest size
    REPEATED = 1     # the declared length of a last parameter that repeats; the one before it says how often

cdef struct Operand:
    char* data
    int type
    int itemsize
    int rank
    Py_ssize_t* shape
    Py_ssize_t* strides  # in elements, never negative
    Py_ssize_t size      # how many elements it has
    Py_ssize_t span      # how many elements lie from its first to its last

cdef struct ChainStep:  # result = function(a, b, c), over the registers that tensors/elementwise.pyx describes
    int64_t function
    int64_t element  # the result's type
    int64_t result, a, b, c

cdef struct Call:
    Operand* operands  # the kernel's own inputs, those of its chain, and then the outputs
    Operand* outputs
    int input_count
    int output_count
    int64_t* parameters
    int parameter_count
    int threads  # that may share the tasks. It can change how the work is divided, but never a result.
    void* plan
    char* shared  # which moves between calls, as `data` does
    # What `prepare` may set:
    Py_ssize_t tasks          # independent pieces of work; 1 unless set, and `run` is skipped at 0
    Py_ssize_t early_tasks    # how many of them must be done before any of the others starts
    Py_ssize_t scratch_bytes  # per thread, 64-byte aligned
    Py_ssize_t shared_bytes   # at `shared`, likewise aligned, where early tasks leave their results for the others
    double flops
    double traffic            # bytes moved; the operands' sizes unless set
    double nanoseconds        # a rough guess that decides on threads and the GIL; from the two above unless set
    int64_t details[2]
    # The chain of a kernel that takes an epilogue:
    const Operand* chain_inputs
    const ChainStep* chain_steps
    int chain_step_count

ctypedef char* Failure
ctypedef Failure (*Prepare)(Call* call) noexcept nogil
ctypedef Failure (*Run)(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil

cdef struct Nest:  # loops over several operands at once, with as few axes as their strides allow
    int rank       # at least 1
    int operands
    Py_ssize_t size
    Py_ssize_t shape[MAX_RANK]
    Py_ssize_t strides[MAX_RANK][MAX_NESTED]

ctypedef fused element:
    float
    double
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t

ctypedef fused raw:  # for moving data, where only the element's size matters
    uint8_t
    uint16_t
    uint32_t
    uint64_t


cdef extern from *:
    """
    /* A memoryview over memory that the interpreter owns: no GIL, no reference count, and bounds checks still work. */
    #define BORROW(p, n) ((__Pyx_memviewslice){.memview = (void*)Py_None, .data = (char*)(p), \
                                               .shape = {n}, .strides = {sizeof(*(p))}, .suboffsets = {-1}})
    """
    float[::1] _floats "BORROW"(float* data, Py_ssize_t count) noexcept nogil
    double[::1] _doubles "BORROW"(double* data, Py_ssize_t count) noexcept nogil
    int8_t[::1] _int8s "BORROW"(int8_t* data, Py_ssize_t count) noexcept nogil
    int16_t[::1] _int16s "BORROW"(int16_t* data, Py_ssize_t count) noexcept nogil
    int32_t[::1] _int32s "BORROW"(int32_t* data, Py_ssize_t count) noexcept nogil
    int64_t[::1] _int64s "BORROW"(int64_t* data, Py_ssize_t count) noexcept nogil
    uint8_t[::1] _uint8s "BORROW"(uint8_t* data, Py_ssize_t count) noexcept nogil
    uint16_t[::1] _uint16s "BORROW"(uint16_t* data, Py_ssize_t count) noexcept nogil
    uint32_t[::1] _uint32s "BORROW"(uint32_t* data, Py_ssize_t count) noexcept nogil
    uint64_t[::1] _uint64s "BORROW"(uint64_t* data, Py_ssize_t count) noexcept nogil


cdef inline element[::1] borrow(element* data, Py_ssize_t count) noexcept nogil:
    if element is float:
        return _floats(data, count)
    elif element is double:
        return _doubles(data, count)
    elif element is int8_t:
        return _int8s(data, count)
    elif element is int16_t:
        return _int16s(data, count)
    elif element is int32_t:
        return _int32s(data, count)
    elif element is int64_t:
        return _int64s(data, count)
    elif element is uint8_t:
        return _uint8s(data, count)
    elif element is uint16_t:
        return _uint16s(data, count)
    elif element is uint32_t:
        return _uint32s(data, count)
    else:
        return _uint64s(data, count)


cdef inline float[::1] floats(const Operand* operand) noexcept nogil:
    return _floats(<float*>operand.data, operand.span)


cdef inline int64_t[::1] int64s(const Operand* operand) noexcept nogil:
    return _int64s(<int64_t*>operand.data, operand.span)


cdef inline Failure fail(Call* call, Failure message, int64_t first, int64_t second) noexcept nogil:
    call.details[0] = first
    call.details[1] = second
    return message


cdef inline Failure mismatch() noexcept nogil:
    """For what the compiler never emits."""
    return "its operands and parameters do not agree"


cdef inline Py_ssize_t ceiling_divide(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline Py_ssize_t last_size(const Operand* operand) noexcept nogil:
    return operand.shape[operand.rank - 1] if operand.rank else 1


cdef inline Py_ssize_t row_stride_of(const Operand* operand) noexcept nogil:
    """The distance between rows when all axes but the last count as one, or -1 if they do not lie evenly."""
    cdef Py_ssize_t stride = -1, rows = 1
    cdef int axis
    for axis in range(operand.rank - 2, -1, -1):
        if operand.shape[axis] > 1 and operand.size:
            if stride < 0:
                stride = operand.strides[axis]
            elif operand.strides[axis] != stride * rows:
                return -1
            rows *= operand.shape[axis]
    return max(stride, 0)


cdef inline bint same_shape(const Operand* a, const Operand* b) noexcept nogil:
    cdef int axis
    if a.rank != b.rank:
        return False
    for axis in range(a.rank):
        if a.shape[axis] != b.shape[axis]:
            return False
    return True


cdef inline void locate(const Nest* nest, Py_ssize_t position, Py_ssize_t* index, Py_ssize_t* offsets) noexcept nogil:
    """The index on each axis, and each operand's offset, at a flat position below `nest.size`."""
    cdef int axis, operand
    for operand in range(nest.operands):
        offsets[operand] = 0
    for axis in range(nest.rank - 1, -1, -1):
        if axis == 0 or position < nest.shape[axis]:
            index[axis] = position
            position = 0
        else:
            index[axis] = position % nest.shape[axis]
            position = position // nest.shape[axis]
        for operand in range(nest.operands):
            offsets[operand] += index[axis] * nest.strides[axis][operand]


cdef inline void advance(const Nest* nest, int axis, Py_ssize_t steps, Py_ssize_t* index,
                         Py_ssize_t* offsets) noexcept nogil:
    """Moves along `axis`, at most to its end, and carries into the axes before it."""
    cdef int operand
    while True:
        index[axis] += steps
        if index[axis] < nest.shape[axis] or axis == 0:
            for operand in range(nest.operands):
                offsets[operand] += steps * nest.strides[axis][operand]
            return
        for operand in range(nest.operands):
            offsets[operand] += (steps - index[axis]) * nest.strides[axis][operand]
        index[axis] = 0
        axis -= 1
        steps = 1
