"""Keeps a mapped file's bytes as they were, whatever is done to the file.

While a process holds Linux's read lease on a file, whoever opens it for writing or truncates it has to wait, and the
holder gets a signal. Its handler swaps the mapping for a copy at the same address, which running calls never notice.
A lease is never unlocked, only closed: so it lasts until a forked child, which shares it, has taken one of its own.
"""
from libc cimport errno
from libc.signal cimport SIG_DFL
from libc.stdio cimport snprintf
from libc.string cimport memcpy, memset
from posix.fcntl cimport F_DUPFD_CLOEXEC, F_RDLCK, F_SETOWN, O_CLOEXEC, O_NONBLOCK, O_RDONLY, fcntl, open
from posix.mman cimport (
    MADV_DONTNEED, MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, PROT_READ, PROT_WRITE, madvise, mmap, mprotect,
    munmap,
)
from posix.resource cimport RLIMIT_NOFILE, getrlimit, rlimit
from posix.signal cimport (
    SA_RESTART, SIG_BLOCK, SIG_SETMASK, sigaction, sigaction_t, sigfillset, sigismember, sigset_t,
)
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close, getpid


cdef extern from * nogil:
    """
    #include <pthread.h>
    #include <sched.h>
    #include <signal.h>
    #if defined(__linux__)
    #include <linux/magic.h>
    #include <sys/vfs.h>
    #define FILE_SYSTEM(descriptor) ({ struct statfs s; fstatfs(descriptor, &s) ? 0 : (unsigned)s.f_type; })
    #define MOVE_PAGES(from, size, to) mremap(from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, to)
    /* Those whose every writer goes through this kernel. The last is ZFS. */
    #define IS_LOCAL(type) (type == EXT4_SUPER_MAGIC || type == XFS_SUPER_MAGIC || type == BTRFS_SUPER_MAGIC || \\
        type == F2FS_SUPER_MAGIC || type == TMPFS_MAGIC || type == OVERLAYFS_SUPER_MAGIC || type == 0x2fc12fc1)
    #else
    #define FILE_SYSTEM(descriptor) 0
    #define MOVE_PAGES(from, size, to) MAP_FAILED
    #define IS_LOCAL(type) 0
    enum { F_SETLEASE = -1, F_GETLEASE = -1, F_SETSIG = -1, F_GETSIG = -1 };
    #ifndef SIGRTMAX
    enum { SIGRTMIN, SIGRTMAX = -1 };
    #endif
    #endif
    #define SWAP(p, value) __atomic_exchange_n(p, value, __ATOMIC_SEQ_CST)
    """
    int F_SETLEASE, F_GETLEASE, F_SETSIG, F_GETSIG, SIGRTMIN, SIGRTMAX
    unsigned int file_system "FILE_SYSTEM"(int descriptor)
    bint is_local "IS_LOCAL"(unsigned int file_system)
    void* move_pages "MOVE_PAGES"(void* source, size_t size, void* target)
    int swap "SWAP"(int* address, int value)
    int sched_yield()
    int pthread_sigmask(int how, const sigset_t* signals, sigset_t* previous)
    int pthread_atfork(void (*before)() noexcept nogil, void (*in_parent)() noexcept nogil,
                       void (*in_child)() noexcept nogil)


cdef Mapping* leased = NULL  # a linked list
cdef size_t lease_count = 0
cdef int signal_number = 0
cdef int is_locked = 0
cdef sigset_t holders_signals


cdef void lock() noexcept nogil:
    """The handler takes this lock too, so its holder takes no signals."""
    global holders_signals
    cdef sigset_t everything, previous
    sigfillset(&everything)
    pthread_sigmask(SIG_BLOCK, &everything, &previous)
    while swap(&is_locked, 1):
        sched_yield()
    holders_signals = previous


cdef void unlock() noexcept nogil:
    cdef sigset_t previous = holders_signals
    swap(&is_locked, 0)
    pthread_sigmask(SIG_SETMASK, &previous, NULL)


cdef bint owns_descriptor(const Mapping* mapping) noexcept nogil:
    """A daemon closes every descriptor, and then reuses the numbers. The mapping alone still holds the lease."""
    cdef struct_stat status
    return (fstat(mapping.descriptor, &status) == 0 and status.st_dev == mapping.device
            and status.st_ino == mapping.inode)


cdef bint has_expired(const Mapping* mapping) noexcept nogil:
    """A writer waits only so long for a process that is stopped. Linux then forgets the lease and its signal."""
    return owns_descriptor(mapping) and fcntl(mapping.descriptor, F_GETSIG) != signal_number


cdef void close_descriptor(Mapping* mapping) noexcept nogil:
    if owns_descriptor(mapping):
        close(mapping.descriptor)
    mapping.descriptor = -1


cdef void replace_by_copy(Mapping* mapping) noexcept nogil:
    cdef void* copy = MAP_FAILED
    if not has_expired(mapping):
        copy = mmap(NULL, mapping.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if copy != MAP_FAILED:
        memcpy(copy, mapping.data, mapping.size)
        mprotect(copy, mapping.size, PROT_READ)
        if has_expired(mapping) or move_pages(copy, mapping.size, mapping.data) == MAP_FAILED:
            munmap(copy, mapping.size)
            copy = MAP_FAILED
    if copy == MAP_FAILED:
        mapping.is_lost = True
        mmap(mapping.data, mapping.size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0)
    mapping.is_copy = True
    close_descriptor(mapping)


cdef void on_signal(int number) noexcept nogil:
    cdef int interrupted_errno = errno.errno
    lock()
    cdef Mapping* mapping = leased
    while mapping != NULL:
        if not mapping.is_copy and fcntl(mapping.descriptor, F_GETLEASE) != F_RDLCK:
            replace_by_copy(mapping)
        mapping = mapping.next
    unlock()
    errno.errno = interrupted_errno


cdef bint take(int descriptor) noexcept nogil:
    # Left to itself, Linux would signal only while the thread that took the lease lives.
    return (fcntl(descriptor, F_SETOWN, getpid()) == 0 and fcntl(descriptor, F_SETSIG, signal_number) == 0
            and fcntl(descriptor, F_SETLEASE, F_RDLCK) == 0)


cdef bint renew(Mapping* mapping) noexcept nogil:
    """Opens, leases and maps the same file afresh."""
    cdef char[32] path
    if not owns_descriptor(mapping):
        return False
    snprintf(path, sizeof(path), "/proc/self/fd/%d", mapping.descriptor)
    cdef int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC)
    if descriptor < 0:
        return False
    if (not take(descriptor) or has_expired(mapping)
            or mmap(mapping.data, mapping.size, PROT_READ, MAP_PRIVATE | MAP_FIXED, descriptor, 0) == MAP_FAILED):
        close(descriptor)
        return False
    close(mapping.descriptor)
    mapping.descriptor = descriptor
    return True


cdef void after_fork_in_child() noexcept nogil:
    """The leases that a child inherits signal only its parent."""
    cdef Mapping* mapping = leased
    while mapping != NULL:
        if not mapping.is_copy and not renew(mapping):
            replace_by_copy(mapping)
        mapping = mapping.next
    unlock()


cdef void claim_signal() noexcept nogil:
    """Takes the last real-time signal that has no handler, as programs count up from the first."""
    global signal_number
    cdef sigaction_t action
    cdef int number
    for number in range(SIGRTMAX, SIGRTMIN - 1, -1):
        if sigaction(number, NULL, &action) == 0 and action.sa_handler == SIG_DFL:
            memset(&action, 0, sizeof(action))
            action.sa_handler, action.sa_flags = on_signal, SA_RESTART
            if sigaction(number, &action, NULL) == 0:
                signal_number = number
                return


cdef bint hears_signal() noexcept nogil:
    cdef sigaction_t action
    if not signal_number:
        claim_signal()
    return (signal_number and sigaction(signal_number, NULL, &action) == 0 and action.sa_handler == on_signal
            and not sigismember(&holders_signals, signal_number))


cdef Outcome lease(Mapping* mapping, int descriptor) noexcept nogil:
    """Guards a mapping of the whole file. It takes the file's owner, or root, and a descriptor opened read-only."""
    global leased, lease_count
    cdef struct_stat status
    cdef rlimit limit
    cdef Outcome outcome = UNAVAILABLE
    cdef unsigned int kind = file_system(descriptor)
    getrlimit(RLIMIT_NOFILE, &limit)
    if not is_local(kind) or lease_count >= limit.rlim_cur // 8:  # the application needs descriptors too
        return UNAVAILABLE
    lock()
    cdef int kept = fcntl(descriptor, F_DUPFD_CLOEXEC, 3)  # a daemon puts /dev/null over those below
    if kept >= 0 and hears_signal():
        if take(kept):
            fstat(kept, &status)
            outcome = LEASED if <size_t>status.st_size == mapping.size else BUSY
        elif errno.errno == errno.EAGAIN:
            outcome = BUSY
    if outcome == LEASED:
        mapping.descriptor, mapping.device, mapping.inode = kept, status.st_dev, status.st_ino
        mapping.next, leased = leased, mapping
        lease_count += 1
    elif kept >= 0:
        close(kept)
    unlock()
    return outcome


cdef void end_lease(Mapping* mapping) noexcept nogil:
    """Call it before unmapping."""
    global lease_count
    lock()
    cdef Mapping** link = &leased
    while link[0] != NULL and link[0] != mapping:
        link = &link[0].next
    if link[0] != NULL:
        link[0] = mapping.next
        lease_count -= 1
        close_descriptor(mapping)
    unlock()


cdef void drop_pages(Mapping* mapping, size_t begin, size_t end) noexcept nogil:
    """Takes pages out of this process until they are next read. A copy has nowhere to read them from."""
    lock()
    if not mapping.is_copy:
        madvise(<char*>mapping.data + begin, end - begin, MADV_DONTNEED)
    unlock()


pthread_atfork(lock, unlock, after_fork_in_child)
