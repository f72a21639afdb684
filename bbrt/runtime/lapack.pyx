"""Calls NumPy's LAPACK safely, whatever the calling thread's stack and whenever another thread forks."""
from cpython.object cimport PyObject

import numpy as np

from bbrt._forks import no_fork


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_attr_t:
        pass
    int pthread_attr_init(pthread_attr_t* attributes)
    int pthread_attr_setstacksize(pthread_attr_t* attributes, size_t size)
    int pthread_attr_destroy(pthread_attr_t* attributes)
    int pthread_create(pthread_t* thread, pthread_attr_t* attributes, void* (*start)(void*) noexcept nogil, void* given)
    int pthread_join(pthread_t thread, void** result)


cdef enum:
    SMALL_SIDE = 64  # OpenBLAS factors a larger matrix on many threads, and keeps their table on the stack
    STACK_BYTES = 16 << 20  # it recurses, with half a megabyte in each frame


cdef class Job:
    cdef object function, matrices, result, error

    cdef void run(self) noexcept:
        try:
            with np.errstate(all="ignore"):
                self.result = self.function(self.matrices)
        except BaseException as error:
            self.error = error


cdef void* start(void* job) noexcept nogil:
    with gil:
        (<Job>job).run()
    return NULL


cdef void run_on_large_stack(Job job) noexcept:
    cdef pthread_t thread
    cdef pthread_attr_t attributes
    pthread_attr_init(&attributes)
    pthread_attr_setstacksize(&attributes, STACK_BYTES)
    if pthread_create(&thread, &attributes, start, <PyObject*>job) == 0:
        with nogil:
            pthread_join(thread, NULL)
    else:
        job.error = MemoryError("no thread could be started")
    pthread_attr_destroy(&attributes)


def call_lapack(function, matrices):
    """`function(matrices)`, without NumPy's warnings about floating point."""
    cdef Job job = Job()
    job.function, job.matrices = function, matrices
    with no_fork:
        if matrices.shape[matrices.ndim - 1] > SMALL_SIDE:
            run_on_large_stack(job)
        else:
            job.run()
    if job.error is not None:
        raise job.error
    return job.result
