"""The instructions that give regions chunks of the heap, and take them away. program.py says what each does.

The heap never shrinks during a run, so even a region that has borrowed a chunk which was then freed points into it.
"""
from libc.stdint cimport int64_t
from libc.string cimport memcpy
from posix.mman cimport munmap

from bbrt.kernels.base.kernel cimport Call, Failure, ceiling_divide, mismatch
from bbrt.runtime.arena cimport Arena, Instruction, Region
from bbrt.runtime.heap cimport Heap, enlarge, give_back, take, take_at


cdef enum:
    CACHE_LINE = 64
    HUGE_PAGE = 2097152
    FRESH_BYTES = 33554432  # from here up, glibc maps new pages for every array


cdef inline Py_ssize_t round_up(Py_ssize_t size, Py_ssize_t unit) noexcept nogil:
    return ceiling_divide(size, unit) * unit


cdef inline void shorten(Arena arena, Region* region, Py_ssize_t size) noexcept nogil:
    if size < region.capacity:
        if not region.borrows:
            give_back(&arena.heap, region.start + size, region.start + region.capacity)
        region.capacity = size


cdef inline void free_chunk(Arena arena, Region* region) noexcept nogil:
    shorten(arena, region, 0)
    region.borrows = False


cdef inline void free_all(Arena arena) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(arena.heap_region_count):
        arena.heap_regions[index].capacity, arena.heap_regions[index].borrows = 0, False
    arena.heap.top = arena.heap.hole_count = 0


cdef inline Failure reach_top(Arena arena, Call* call) noexcept nogil:
    """Counts and maps what the heap's top has newly passed. After a failure, the run ends."""
    cdef Heap* heap = &arena.heap
    cdef Py_ssize_t index
    cdef Failure failure = arena.admit(heap.top - heap.used, call)
    if failure != NULL:
        return failure
    if heap.top > heap.mapped:
        # Twice the need, so that the heap seldom moves; in whole huge pages, so that it can be made of them.
        if not enlarge(heap, round_up(2 * heap.top, HUGE_PAGE) if heap.top > HUGE_PAGE // 2 else 2 * heap.top):
            if not enlarge(heap, heap.top):
                return arena.refuse(heap.top, call)
        for index in range(arena.heap_region_count):
            arena.heap_regions[index].data = heap.data + arena.heap_regions[index].start
    arena.allocated += heap.top - heap.used
    heap.used = heap.top
    return NULL


cdef inline Failure occupy(Arena arena, Region* region, Py_ssize_t start, Py_ssize_t size, Call* call) noexcept nogil:
    """Points a region at a chunk that has just been taken."""
    cdef Failure failure = reach_top(arena, call) if arena.heap.top > arena.heap.used else NULL
    if failure == NULL:
        region.data, region.start, region.capacity = arena.heap.data + start, start, size
    return failure


cdef inline Failure allocate(Arena arena, Instruction* instruction) noexcept nogil:
    cdef Call* call = &instruction.call
    cdef Region* region = instruction.places[call.input_count].region
    cdef Py_ssize_t size = round_up(call.parameters[0], CACHE_LINE)
    if call.input_count and call.parameters[1]:
        free_chunk(arena, region)
        region[0] = instruction.places[0].region[0]
        region.borrows = True
        return NULL
    if size <= region.capacity and not region.borrows:
        shorten(arena, region, size)
        return NULL
    free_chunk(arena, region)
    return occupy(arena, region, take(&arena.heap, size), size, call) if size else NULL


cdef inline void move(Arena arena, Instruction* instruction) noexcept nogil:
    cdef Region* source = instruction.places[0].region
    cdef Region* target = instruction.places[1].region
    if not source.borrows:  # or else the target has that chunk already
        free_chunk(arena, target)
        target[0] = source[0]
        shorten(arena, target, round_up(instruction.call.parameters[0], CACHE_LINE))
    source.capacity, source.borrows = 0, False


cdef inline Failure append(Arena arena, Instruction* instruction) noexcept nogil:
    cdef Call* call = &instruction.call
    cdef Region* region = instruction.places[2].region
    cdef Region old = region[0]
    cdef Py_ssize_t size = call.operands.size * call.operands.itemsize, filled, room
    cdef int64_t index = (<int64_t*>call.operands[1].data)[0]
    cdef Failure failure
    if size == 0:
        return NULL
    if not 0 <= index <= region.capacity // size or region.borrows:
        return mismatch()
    filled = index * size
    call.traffic = 2 * size
    if filled + size > old.capacity:
        if old.capacity and take_at(&arena.heap, old.start + old.capacity, round_up(size, CACHE_LINE)):
            failure = occupy(arena, region, old.start, old.capacity + round_up(size, CACHE_LINE), call)
        else:
            room = round_up(filled + filled // 2 + size, CACHE_LINE)  # so that moving costs a constant per item
            failure = occupy(arena, region, take(&arena.heap, room), room, call)
            if failure == NULL:
                memcpy(region.data, arena.heap.data + old.start, filled)
                shorten(arena, &old, 0)
                call.traffic += 2 * filled
        if failure != NULL:
            return failure
    memcpy(region.data + filled, instruction.places[0].region.data + instruction.places[0].offset, size)
    return NULL


cdef inline bint is_worth_detaching(Arena arena, const Region* region, double size) noexcept nogil:
    """Whether to give the caller an output's own pages, since a copy of it would meet about as many new ones."""
    return (region.is_on_heap and FRESH_BYTES <= size <= region.capacity
            and arena.heap.used - region.start <= 1.5 * size)


cdef inline Py_ssize_t detach(Arena arena, const Region* region, char** pages) noexcept nogil:
    """Ends the heap where a chunk starts, when nothing else is needed. The caller unmaps the chunk's pages."""
    cdef Heap* heap = &arena.heap
    cdef Py_ssize_t start = region.start // HUGE_PAGE * HUGE_PAGE
    cdef Py_ssize_t end = min(round_up(region.start + region.capacity, HUGE_PAGE), heap.mapped)
    if end < heap.mapped:
        munmap(heap.data + end, heap.mapped - end)
    pages[0] = heap.data + start
    arena.allocated -= heap.used - start
    heap.mapped = heap.used = start
    free_all(arena)
    return end - start


cdef inline bint holds_operands(const Instruction* instruction) noexcept nogil:
    """Chunks come and go after `bind`, so an operand in a region on the heap is checked when it is used."""
    cdef int index
    for index in range(instruction.call.input_count + instruction.call.output_count):
        if instruction.places[index].chunk_needed > instruction.places[index].region.capacity:
            return False
    return True
