from libc.stdint cimport int64_t

from bbrt.kernels.base.kernel cimport MAX_NESTED, MAX_RANK, Call, Failure, Nest, Operand


cpdef enum:
    INDEXED = -1  # in `follows`, an axis along which the indices choose

cdef enum:
    PLACES = 256  # that are looked up at a time: enough to vectorise, in 2 KB of the stack

cdef enum:  # the operands of a lookup's nest
    TABLE, INDICES, ITEMS

cdef struct Lookup:
    # Pairs each element of `items` with one of `table`. A place is a run of items that share their indices.
    Nest places
    Py_ssize_t run
    Py_ssize_t table_step  # along a run
    Py_ssize_t item_step
    Py_ssize_t item_stride  # between the places of one batch
    int coordinates
    Py_ssize_t limits[MAX_RANK]
    Py_ssize_t strides[MAX_RANK]

cdef struct Batch:
    Py_ssize_t count
    Py_ssize_t first_item
    Py_ssize_t found[PLACES]  # offsets into the table
    Py_ssize_t index[MAX_RANK]  # where the next batch starts
    Py_ssize_t offsets[MAX_NESTED]


cdef bint plan_lookup(Lookup* lookup, const Operand* table, const Operand* indices, const Operand* items,
                      const int64_t* follows, int64_t axis_count) noexcept nogil
cdef Failure next_batch(const Lookup* lookup, Call* call, const Operand* indices, Batch* batch,
                        Py_ssize_t most) noexcept nogil
