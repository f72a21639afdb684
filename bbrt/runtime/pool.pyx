"""The process's one thread pool. Workers start on first need, spin briefly after a job, then sleep.

A job concerns only the workers that it wants. Each has a seat, on cache lines of its own, where the caller invites it
and where it says that it has joined and left. A job never waits for a worker that has not joined it.
"""
from libc.stdint cimport int64_t, intptr_t
from libc.string cimport memset
from posix.signal cimport SIG_SETMASK, sigfillset, sigset_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from bbrt._kernels cimport Definition
from bbrt.kernels.base.kernel cimport Call, Failure
from bbrt.runtime.shares cimport Share, claim, next_distance, read, share_of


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
    int pthread_cond_signal(pthread_cond_t* condition)
    int pthread_atfork(void* before, void* in_parent, void (*in_child)() noexcept nogil)

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from * nogil:
    """
    #define PUBLISH(p, value) __atomic_store_n(p, value, __ATOMIC_RELEASE)
    #define SWAP(p, value) __atomic_exchange_n(p, value, __ATOMIC_SEQ_CST)
    #define REPLACE(p, old, value) __sync_bool_compare_and_swap(p, old, value)
    #define FENCE() __atomic_thread_fence(__ATOMIC_SEQ_CST)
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
    void publish "PUBLISH"(int64_t* address, int64_t value)
    int64_t swap "SWAP"(int64_t* address, int64_t value)
    bint replace "REPLACE"(int64_t* address, int64_t old, int64_t value)
    void fence "FENCE"()
    void relax "RELAX"()
    unsigned int get_mode "GET_MODE"()
    void set_mode "SET_MODE"(unsigned int mode)


cpdef enum:
    SPIN_NANOSECONDS = 100000  # bridges the small instructions between two large ones
    MAX_SPINS = 10             # of that length, while others finish the job; after so long, waking costs little

cdef enum:
    SHARE_NANOSECONDS = 4000  # less work than this does not repay handing it to another core
    STACK_BYTES = 4 << 20
    APART = 128  # bytes between what different cores write: processors fetch cache lines in pairs

cdef enum:  # the states of a seat
    IDLE, INVITED, WORKING

cdef struct Seat:
    int64_t state
    int64_t threads  # of the last job that it was invited to
    Share share
    char gap[APART]
    int64_t is_asleep  # apart from the rest, so that looking at it costs nothing while the worker stays awake
    pthread_mutex_t mutex
    pthread_cond_t wake
    char last_gap[APART]

cdef struct Pool:
    int64_t busy
    int workers
    char gap[APART]
    int threads  # from here on is the job, which workers only read unless it fails
    const Definition* definition
    Call* call
    char* scratch
    unsigned int mode
    Failure failure
    char last_gap[APART]
    Seat seats[MAX_THREADS]  # the first is the caller's

cdef Pool pool


cdef int64_t now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return <int64_t>time.tv_sec * 1000000000 + time.tv_nsec


cdef void reset() noexcept nogil:
    """Also runs in a forked child, which has none of the parent's workers."""
    memset(&pool, 0, sizeof(Pool))


cdef void work(int thread) noexcept nogil:
    cdef Share piece
    cdef Failure failure
    cdef char* scratch = pool.scratch + thread * scratch_stride(pool.call)
    cdef int distance = 0
    while distance < pool.threads:
        while claim(&pool.seats[(thread + distance) % pool.threads].share, &piece):
            failure = pool.definition.run(pool.call, piece.next, piece.end, scratch)
            if failure != NULL:
                pool.failure = failure
        distance = next_distance(thread, distance)


cdef void wake_children(int thread) noexcept nogil:
    """Each thread wakes two more, since a system call for every worker would hold the caller up."""
    cdef Seat* seat
    cdef int child
    for child in range(2 * thread + 1, min(2 * thread + 3, read(&pool.seats[thread].threads))):
        seat = &pool.seats[child]
        if read(&seat.is_asleep):
            pthread_mutex_lock(&seat.mutex)
            swap(&seat.is_asleep, 0)
            pthread_mutex_unlock(&seat.mutex)
            pthread_cond_signal(&seat.wake)


cdef bint spin_until_invited(Seat* seat) noexcept nogil:
    cdef int64_t deadline = now() + SPIN_NANOSECONDS
    while now() < deadline:
        for _ in range(16):
            if read(&seat.state) == INVITED:
                return True
            relax()
    return False


cdef bint stay_awake(int thread) noexcept nogil:
    """Spins until a little after the job ends, since the first to finish is wanted again soon. True if invited."""
    cdef bint is_open = True
    for _ in range(MAX_SPINS):
        if spin_until_invited(&pool.seats[thread]):
            return True
        if not is_open:
            break
        is_open = read(&pool.busy) and thread < pool.threads
        if is_open:
            sched_yield()  # whoever is still working may be waiting for this core
    return False


cdef void sleep_until_woken(Seat* seat) noexcept nogil:
    """The job may be over by then, but another is likely to follow."""
    pthread_mutex_lock(&seat.mutex)
    swap(&seat.is_asleep, 1)
    while read(&seat.is_asleep) and read(&seat.state) != INVITED:
        pthread_cond_wait(&seat.wake, &seat.mutex)
    swap(&seat.is_asleep, 0)
    pthread_mutex_unlock(&seat.mutex)


cdef void* serve(void* given) noexcept nogil:
    cdef int thread = <int><intptr_t>given
    cdef Seat* seat = &pool.seats[thread]
    while True:
        if not stay_awake(thread):
            sleep_until_woken(seat)
        wake_children(thread)
        if replace(&seat.state, INVITED, WORKING):
            set_mode(pool.mode)
            work(thread)
            publish(&seat.state, IDLE)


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
        pthread_mutex_init(&pool.seats[pool.workers + 1].mutex, NULL)
        pthread_cond_init(&pool.seats[pool.workers + 1].wake, NULL)
        if pthread_create(&thread, &attributes, serve, <void*><intptr_t>(pool.workers + 1)) != 0:
            break
        pthread_detach(thread)
        pool.workers += 1
    pthread_attr_destroy(&attributes)
    pthread_sigmask(SIG_SETMASK, &previous, NULL)


cdef void dismiss(Seat* seat) noexcept nogil:
    """Takes an invitation back, or else waits until the worker has left."""
    cdef int spins = 0
    if read(&seat.state) == INVITED and replace(&seat.state, INVITED, IDLE):
        return
    while read(&seat.state) != IDLE:
        spins += 1
        if spins < 4096:
            relax()
        else:
            sched_yield()  # the worker may be waiting for this core


cdef Failure share_out(const Definition* definition, Call* call, Py_ssize_t begin, Py_ssize_t end, int threads,
                       char* scratch) noexcept nogil:
    cdef int thread
    if pool.workers < threads - 1:
        start_workers(threads - 1)
    pool.definition, pool.call, pool.scratch, pool.threads = definition, call, scratch, threads
    pool.mode, pool.failure = get_mode(), NULL
    for thread in range(threads):
        pool.seats[thread].share = share_of(thread, threads, begin, end)
        publish(&pool.seats[thread].threads, threads)
    for thread in range(threads - 1, 0, -1):  # children first: whoever is invited may wake them
        publish(&pool.seats[thread].state, INVITED)
    fence()  # a worker that goes to sleep now either sees its invitation or is seen to be asleep
    wake_children(0)
    work(0)
    for thread in range(1, threads):
        dismiss(&pool.seats[thread])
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
