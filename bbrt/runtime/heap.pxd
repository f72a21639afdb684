"""One range of pages, dealt out in chunks. The same requests get the same chunks, so a repeat meets no new page."""
from libc.string cimport memmove
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap


cdef extern from "<sys/mman.h>" nogil:
    """
    #ifdef MADV_HUGEPAGE
    #define PREFER_HUGE_PAGES(data, size) madvise(data, size, MADV_HUGEPAGE)
    #else
    #define PREFER_HUGE_PAGES(data, size)
    #endif
    #ifdef MREMAP_MAYMOVE
    #define REMAP(data, old_size, size) mremap(data, old_size, size, MREMAP_MAYMOVE)
    #else
    #define REMAP(data, old_size, size) MAP_FAILED
    #endif
    """
    void prefer_huge_pages "PREFER_HUGE_PAGES"(void* data, size_t size)
    void* remap "REMAP"(void* data, size_t old_size, size_t size)


cdef struct Hole:
    Py_ssize_t start
    Py_ssize_t end

cdef struct Heap:
    char* data
    Py_ssize_t mapped
    Py_ssize_t used  # the highest that `top` has been: pages beyond it are untouched, and cost nothing
    Py_ssize_t top   # where the last chunk ends
    Hole* holes      # in order. A chunk follows each, so there are no more holes than chunks.
    Py_ssize_t hole_count


cdef inline char* map_pages(Py_ssize_t size) noexcept nogil:
    cdef void* data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if data == MAP_FAILED:
        return NULL
    prefer_huge_pages(data, size)
    return <char*>data


cdef inline bint enlarge(Heap* heap, Py_ssize_t size) noexcept nogil:
    """Keeps the contents, though perhaps at another address. False if the system refuses."""
    cdef void* data = remap(heap.data, heap.mapped, size) if heap.mapped else MAP_FAILED
    if data == MAP_FAILED:
        data = map_pages(size)
        if data == NULL:
            return False
        if heap.mapped:
            memmove(data, heap.data, heap.used)
            munmap(heap.data, heap.mapped)
    heap.data, heap.mapped = <char*>data, size
    return True


cdef inline void remove_hole(Heap* heap, Py_ssize_t index) noexcept nogil:
    heap.hole_count -= 1
    memmove(&heap.holes[index], &heap.holes[index + 1], (heap.hole_count - index) * sizeof(Hole))


cdef inline Py_ssize_t first_hole_from(const Heap* heap, Py_ssize_t start) noexcept nogil:
    cdef Py_ssize_t index = heap.hole_count
    while index and heap.holes[index - 1].start >= start:
        index -= 1
    return index


cdef inline bint take_at(Heap* heap, Py_ssize_t start, Py_ssize_t size) noexcept nogil:
    """Takes these bytes if they begin a hole or lie at the top, which may then pass what is mapped."""
    if start == heap.top:
        heap.top += size
        return True
    cdef Py_ssize_t index = first_hole_from(heap, start)
    if index == heap.hole_count or heap.holes[index].start != start or heap.holes[index].end < start + size:
        return False
    heap.holes[index].start += size
    if heap.holes[index].start == heap.holes[index].end:
        remove_hole(heap, index)
    return True


cdef inline Py_ssize_t take(Heap* heap, Py_ssize_t size) noexcept nogil:
    """The start of a new chunk: in the smallest hole that fits, so that large holes stay whole, or else at the top."""
    cdef Py_ssize_t index, room, start = heap.top, least = heap.top
    for index in range(heap.hole_count):
        room = heap.holes[index].end - heap.holes[index].start
        if size <= room < least:
            start, least = heap.holes[index].start, room
    take_at(heap, start, size)
    return start


cdef inline void give_back(Heap* heap, Py_ssize_t start, Py_ssize_t end) noexcept nogil:
    cdef Py_ssize_t index = first_hole_from(heap, start)
    if index < heap.hole_count and heap.holes[index].start == end:
        end = heap.holes[index].end
        remove_hole(heap, index)
    if index and heap.holes[index - 1].end == start:
        index -= 1
        start = heap.holes[index].start
        remove_hole(heap, index)
    if end == heap.top:
        heap.top = start
        return
    memmove(&heap.holes[index + 1], &heap.holes[index], (heap.hole_count - index) * sizeof(Hole))
    heap.holes[index].start, heap.holes[index].end = start, end
    heap.hole_count += 1
