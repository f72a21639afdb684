"""Plays every thread's part in a job on this one, to predict its time on more cores than there are."""
from libc.stdint cimport int64_t

from bbrt._kernels cimport Definition
from bbrt.kernels.base.kernel cimport Call, Failure
from bbrt.runtime.pool cimport MAX_THREADS, now
from bbrt.runtime.shares cimport Share, claim, next_distance, share_of


cdef inline Failure rehearse(const Definition* definition, Call* call, Py_ssize_t begin, Py_ssize_t end, int threads,
                             char* scratch, list jobs) noexcept:
    """Whichever thread has worked least takes the next piece. Adds each thread's nanoseconds to `jobs`."""
    cdef Share shares[MAX_THREADS]
    cdef int distances[MAX_THREADS]
    cdef int64_t clocks[MAX_THREADS]
    cdef Share piece
    cdef int thread, other
    cdef Failure failure = NULL
    for thread in range(threads):
        shares[thread], distances[thread], clocks[thread] = share_of(thread, threads, begin, end), 0, 0
    while failure == NULL:
        thread = -1
        for other in range(threads):
            if distances[other] < threads and (thread < 0 or clocks[other] < clocks[thread]):
                thread = other
        if thread < 0:
            break
        if claim(&shares[(thread + distances[thread]) % threads], &piece):
            clocks[thread] -= now()
            failure = definition.run(call, piece.next, piece.end, scratch)
            clocks[thread] += now()
        else:
            distances[thread] = next_distance(thread, distances[thread])
    jobs.append([clocks[thread] for thread in range(threads)])
    return failure
