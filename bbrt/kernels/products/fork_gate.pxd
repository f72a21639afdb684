"""Makes `fork` wait for the calls into BLAS that are under way, whose lock a child would find held for ever.

The state is static, so one module makes every such call. It calls `open_gate` once, and each call goes between
`enter_gate` and `leave_gate`, without taking or releasing the GIL.
"""

cdef extern from * nogil:
    """
    #include <pthread.h>
    #include <sched.h>
    static int gate_callers, gate_forks;
    #define GATE_READ(count) __atomic_load_n(&count, __ATOMIC_SEQ_CST)
    #define GATE_ADD(count, value) __atomic_fetch_add(&count, value, __ATOMIC_SEQ_CST)
    """
    int gate_callers, gate_forks
    int read "GATE_READ"(int count)
    void add "GATE_ADD"(int count, int value)
    int sched_yield()
    int pthread_atfork(void (*before)() noexcept nogil, void (*in_parent)() noexcept nogil,
                       void (*in_child)() noexcept nogil)


cdef inline void enter_gate() noexcept nogil:
    add(gate_callers, 1)
    while read(gate_forks):
        add(gate_callers, -1)
        while read(gate_forks):
            sched_yield()
        add(gate_callers, 1)


cdef inline void leave_gate() noexcept nogil:
    add(gate_callers, -1)


cdef inline void before_fork() noexcept nogil:
    add(gate_forks, 1)
    while read(gate_callers):
        sched_yield()


cdef inline void after_fork_in_parent() noexcept nogil:
    add(gate_forks, -1)


cdef inline void after_fork_in_child() noexcept nogil:
    add(gate_callers, -read(gate_callers))  # of threads that were about to step back, and that the child lacks
    add(gate_forks, -read(gate_forks))


cdef inline void open_gate() noexcept nogil:
    """NumPy has loaded its BLAS by now, so this handler runs before the one that stops the BLAS's threads."""
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child)
