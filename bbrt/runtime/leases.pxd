cdef struct Mapping:
    void* data
    size_t size
    int descriptor  # that holds the lease, or -1
    unsigned long long device
    unsigned long long inode
    bint is_copy    # in this process's own memory, and no longer the file's
    bint is_lost    # the file was written before it could be copied, and the data is now zeros
    Mapping* next

cdef enum Outcome:
    LEASED
    BUSY         # someone has the file open for writing
    UNAVAILABLE


cdef Outcome lease(Mapping* mapping, int descriptor) noexcept nogil
cdef void end_lease(Mapping* mapping) noexcept nogil
cdef void drop_pages(Mapping* mapping, size_t begin, size_t end) noexcept nogil
