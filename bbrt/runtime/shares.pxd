"""How a job's tasks are dealt out to threads.

Each thread takes tasks from its own share first, so it meets the same data from one instruction to the next. Then it
helps the threads 1, 2, 4... places after it, which evens out the work without every thread visiting every share.
"""
from libc.stdint cimport int64_t


cdef extern from * nogil:
    """
    #define READ(p) __atomic_load_n(p, __ATOMIC_SEQ_CST)
    #define FETCH_ADD(p, value) __atomic_fetch_add(p, value, __ATOMIC_SEQ_CST)
    """
    int64_t read "READ"(int64_t* address)
    int64_t fetch_add "FETCH_ADD"(int64_t* address, int64_t value)


cdef struct Share:
    int64_t next
    int64_t end


cdef inline Share share_of(int thread, int threads, Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    """Rounded up, so that the caller, which starts first, has one of the larger."""
    return Share(end - (end - begin) * (threads - thread) // threads,
                 end - (end - begin) * (threads - thread - 1) // threads)


cdef inline bint claim(Share* share, Share* piece) noexcept nogil:
    """Takes half of what is left: large pieces first, and small ones to even out. An empty share is only read."""
    cdef int64_t count = (share.end - read(&share.next) + 1) // 2
    if count <= 0:
        return False
    piece.next = fetch_add(&share.next, count)
    piece.end = min(piece.next + count, share.end)
    return piece.next < piece.end


cdef inline int next_distance(int thread, int distance) noexcept nogil:
    """From a thread to the next share that it helps with. The caller visits them all, so that none is left undone."""
    return distance + 1 if thread == 0 or distance == 0 else 2 * distance
