from bbrt.runtime.leases cimport Mapping


cdef class Pages:
    cdef Mapping mapping
    cdef str name

    cdef int check(self) except -1


cdef Pages pages_of(object array)
