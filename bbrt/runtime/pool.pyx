"""The process's one thread pool. Workers start on first need, spin briefly after a job, then sleep.

Each thread takes tasks from its own share first, so it meets the same data from one instruction to the next, and then
helps with the others'. A job never waits for a worker that has not joined it.
"""
from libc.stdint cimport int64_t, intptr_t
from libc.string cimport memset
from posix.signal cimport SIG_SETMASK, sigfillset, sigset_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from bbrt._kernels cimport Definition
from bbrt.kernels.base.kernel cimport Call, Failure


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_attr_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass
    int pthread_attr_init(pthread_attr_t* attributes)
    int pthread_attr_setstacksize(pthread_attr_t* attributes, size_t size)
    int pthread_attr_destroy(pthread_attr_t* attributes)
    int pthread_create(pthread_t* thread, pthread_attr_t* attributes, void* (*start)(void*) noexcept nogil, void* given)
    int pthread_detach(pthread_t thread)
    int pthread_sigmask(int how, const sigset_t* signals, sigset_t* previous)
    int pthread_mutex_init(pthread_mutex_t* mutex, void* attributes)
    int pthread_mutex_lock(pthread_mutex_t* mutex)
    int pthread_mutex_unlock(pthread_mutex_t* mutex)
    int pthread_cond_init(pthread_cond_t* condition, void* attributes)
    int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex)
    int pthread_cond_broadcast(pthread_cond_t* condition)
    int pthread_atfork(void* before, void* in_parent, void (*in_child)() noexcept nogil)

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from * nogil:
    """
    #define READ(p) __atomic_load_n(p, __ATOMIC_SEQ_CST)
    #define SWAP(p, value) __atomic_exchange_n(p, value, __ATOMIC_SEQ_CST)
    #define FETCH_ADD(p, value) __atomic_fetch_add(p, value, __ATOMIC_SEQ_CST)
    #if defined(__x86_64__)
    #include <xmmintrin.h>
    #define RELAX() _mm_pause()
    #define GET_MODE() _mm_getcsr()
    #define SET_MODE(mode) _mm_setcsr(mode)
    #elif defined(__aarch64__)
    #define RELAX() __asm__ volatile("yield")
    #define GET_MODE() ({ uint64_t mode; __asm__ volatile("mrs %0, fpcr" : "=r"(mode)); mode; })
    #define SET_MODE(mode) __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)(mode)))
    #else
    #define RELAX()
    #define GET_MODE() 0
    #define SET_MODE(mode)
    #endif
    """
    int64_t read "READ"(int64_t* address)
    int64_t swap "SWAP"(int64_t* address, int64_t value)
    int64_t fetch_add "FETCH_ADD"(int64_t* address, int64_t value)
    void relax "RELAX"()
    unsigned int get_mode "GET_MODE"()
    void set_mode "SET_MODE"(unsigned int mode)


cdef enum:
    SPIN_NANOSECONDS = 100000  # bridges the small instructions between two large ones
    SHARE_NANOSECONDS = 4000   # less work than this does not repay handing it to another core
    STACK_BYTES = 4 << 20

cdef struct Share:
    int64_t next
    int64_t end
    char padding[112]  # keeps each counter on cache lines of its own

cdef struct Pool:
    int64_t busy
    int64_t job       # odd while a job is open
    int64_t joined
    int64_t sleepers
    int workers
    int threads
    const Definition* definition
    Call* call
    char* scratch
    unsigned int mode
    Failure failure
    pthread_mutex_t mutex
    pthread_cond_t wake
    Share shares[MAX_THREADS]

cdef Pool pool


cdef int64_t now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return <int64_t>time.tv_sec * 1000000000 + time.tv_nsec


cdef void reset() noexcept nogil:
    """Also runs in a forked child, which has none of the parent's workers."""
    memset(&pool, 0, sizeof(Pool))
    pthread_mutex_init(&pool.mutex, NULL)
    pthread_cond_init(&pool.wake, NULL)


cdef void work(int thread) noexcept nogil:
    cdef Share* share
    cdef int64_t begin, count
    cdef Failure failure
    cdef int turn
    for turn in range(pool.threads):
        share = &pool.shares[(thread + turn) % pool.threads]
        while True:
            count = max(1, (share.end - read(&share.next) + 1) // 2)  # large pieces first, small ones to even out
            begin = fetch_add(&share.next, count)
            if begin >= share.end:
                break
            failure = pool.definition.run(pool.call, begin, min(begin + count, share.end),
                                          pool.scratch + thread * scratch_stride(pool.call))
            if failure != NULL:
                pool.failure = failure


cdef void wait_for_job_after(int64_t seen) noexcept nogil:
    cdef int64_t deadline = now() + SPIN_NANOSECONDS
    while now() < deadline:
        for _ in range(16):
            if read(&pool.job) > seen:
                return
            relax()
    pthread_mutex_lock(&pool.mutex)
    fetch_add(&pool.sleepers, 1)
    while read(&pool.job) <= seen:
        pthread_cond_wait(&pool.wake, &pool.mutex)
    fetch_add(&pool.sleepers, -1)
    pthread_mutex_unlock(&pool.mutex)


cdef void* serve(void* given) noexcept nogil:
    cdef int thread = <int><intptr_t>given
    cdef int64_t seen = 0, job
    while True:
        wait_for_job_after(seen)
        fetch_add(&pool.joined, 1)
        job = read(&pool.job)
        if job & 1 and thread < pool.threads:
            set_mode(pool.mode)
            work(thread)
        fetch_add(&pool.joined, -1)
        seen = job + (job & 1)


cdef void start_workers(int wanted) noexcept nogil:
    """Starts as many as the system allows. They block signals, which Python handles on its own threads."""
    cdef pthread_t thread
    cdef pthread_attr_t attributes
    cdef sigset_t everything, previous
    sigfillset(&everything)
    pthread_sigmask(SIG_SETMASK, &everything, &previous)
    pthread_attr_init(&attributes)
    pthread_attr_setstacksize(&attributes, STACK_BYTES)
    while pool.workers < wanted:
        if pthread_create(&thread, &attributes, serve, <void*><intptr_t>(pool.workers + 1)) != 0:
            break
        pthread_detach(thread)
        pool.workers += 1
    pthread_attr_destroy(&attributes)
    pthread_sigmask(SIG_SETMASK, &previous, NULL)


cdef Failure share_out(const Definition* definition, Call* call, Py_ssize_t begin, Py_ssize_t end, int threads,
                       char* scratch) noexcept nogil:
    cdef int thread, spins = 0
    if pool.workers < threads - 1:
        start_workers(threads - 1)
    pool.definition, pool.call, pool.scratch, pool.threads = definition, call, scratch, threads
    pool.mode, pool.failure = get_mode(), NULL
    for thread in range(threads):
        pool.shares[thread].next = begin + (end - begin) * thread // threads
        pool.shares[thread].end = begin + (end - begin) * (thread + 1) // threads
    fetch_add(&pool.job, 1)
    if read(&pool.sleepers):
        pthread_mutex_lock(&pool.mutex)
        pthread_cond_broadcast(&pool.wake)
        pthread_mutex_unlock(&pool.mutex)
    work(0)
    fetch_add(&pool.job, 1)
    while read(&pool.joined):
        spins += 1
        if spins < 4096:
            relax()
        else:
            sched_yield()  # the worker may be waiting for this core
    return pool.failure


cdef int threads_for(const Call* call) noexcept nogil:
    """How many of its threads a prepared call can use."""
    return max(1, <int>min(<double>call.threads, <double>call.tasks, call.nanoseconds / SHARE_NANOSECONDS))


cdef Py_ssize_t scratch_stride(const Call* call) noexcept nogil:
    return (call.scratch_bytes + 127) & ~127


cdef Failure dispatch(const Definition* definition, Call* call, Py_ssize_t begin, Py_ssize_t end, int threads,
                      char* scratch) noexcept nogil:
    """Runs a range of a prepared call's tasks on `threads` threads, or alone if the pool is busy."""
    cdef Failure failure
    if end <= begin:
        return NULL
    if threads > 1 and swap(&pool.busy, 1) == 0:
        failure = share_out(definition, call, begin, end, threads, scratch)
        swap(&pool.busy, 0)
    else:
        failure = definition.run(call, begin, end, scratch)
    return failure


reset()
pthread_atfork(NULL, NULL, reset)
