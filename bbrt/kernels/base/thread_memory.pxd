"""A block of memory for each thread, freed when the thread ends. Each module that uses this has blocks of its own."""
from libc.stdlib cimport free
from posix.stdlib cimport posix_memalign


cdef extern from * nogil:
    """
    #include <pthread.h>
    static pthread_key_t thread_memory_key;
    """
    ctypedef struct pthread_key_t:
        pass
    pthread_key_t thread_memory_key
    int pthread_key_create(pthread_key_t* key, void (*destroy)(void*) noexcept nogil)
    void* pthread_getspecific(pthread_key_t key)
    int pthread_setspecific(pthread_key_t key, const void* value)


cdef inline int start_thread_memory() except -1:
    if pthread_key_create(&thread_memory_key, free) != 0:
        raise MemoryError("the process has no thread-local key left")
    return 0


cdef inline char* thread_memory(size_t size) noexcept nogil:
    """Aligned to a cache line, or NULL. `size` must be the same every time."""
    cdef void* memory = pthread_getspecific(thread_memory_key)
    if memory == NULL:
        if posix_memalign(&memory, 64, size) != 0:
            return NULL
        if pthread_setspecific(thread_memory_key, memory) != 0:
            free(memory)
            return NULL
    return <char*>memory
