"""Memory that a kernel will need next. Tiles fetch a little of it each, so that waiting for it overlaps arithmetic."""
from bbrt.kernels.base.simd cimport prefetch


cdef enum:
    CACHE_LINE = 64
    MAX_REGIONS = 8
    STREAMED_BYTES = 1 << 20  # a smaller tensor is likely to be in the second-level cache already

cdef struct Region:  # `count` stretches of `length` bytes, `stride` apart
    const char* start
    Py_ssize_t length
    Py_ssize_t stride
    Py_ssize_t count

cdef struct Upcoming:
    Region regions[MAX_REGIONS]  # the last comes first
    int count
    Py_ssize_t offset  # in the current stretch
    double lines       # that the regions cover
    float pace         # lines to fetch for each multiply-add


cdef inline void forget(Upcoming* upcoming) noexcept nogil:
    upcoming.count, upcoming.offset, upcoming.lines = 0, 0, 0


cdef inline void expect(Upcoming* upcoming, const float* start, Py_ssize_t length, Py_ssize_t stride,
                        Py_ssize_t count) noexcept nogil:
    """Adds a region, measured in floats. It need not exist: a prefetch cannot fault."""
    if stride <= length:
        length, count = length + (count - 1) * stride, min(count, 1)
    if upcoming.count < MAX_REGIONS and length > 0 and count > 0:
        upcoming.regions[upcoming.count] = Region(<const char*>start, length * 4, stride * 4, count)
        upcoming.count += 1
        upcoming.lines += (length * 4 // CACHE_LINE + 1.0) * count


cdef inline void spread(Upcoming* upcoming, double multiply_adds) noexcept nogil:
    upcoming.pace = <float>(upcoming.lines / max(multiply_adds, 1))


cdef inline void fetch_lines(Upcoming* upcoming, Py_ssize_t lines) noexcept nogil:
    cdef Region* region
    cdef Py_ssize_t offset = upcoming.offset, end, budget = lines * CACHE_LINE
    while upcoming.count and budget > 0:
        region = &upcoming.regions[upcoming.count - 1]
        end = min(offset + budget, region.length)
        budget -= end - offset
        while offset < end:
            prefetch(region.start + offset)
            offset += CACHE_LINE
        if offset >= region.length:
            offset, region.start, region.count = 0, region.start + region.stride, region.count - 1
            upcoming.count -= region.count == 0
    upcoming.offset = offset
