from libc.stdint cimport int64_t

from bbrt.kernels.base.kernel cimport Failure
from bbrt.runtime.arena cimport Arena


cdef struct Tally:
    double nanoseconds
    double flops
    double traffic


cdef int interpret(Arena arena, object host, const int64_t* deadline, Tally* tallies) except -1
cdef int raise_failure(Arena arena, Failure failure, object error_type) except -1
