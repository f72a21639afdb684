"""Memory that a kernel will need next. Tiles fetch a little of it each, so that waiting for it overlaps arithmetic."""
from bbrt.kernels.base.simd cimport prefetch


cdef enum:
    CACHE_LINE = 64
    MAX_REGIONS = 8  # the input, the output, the addend and a few of a chain's inputs; any more are not fetched
    STREAMED_BYTES = 1 << 20  # a smaller tensor is likely to be in the second-level cache already

cdef struct Region:  # `count` runs of `length` bytes, `stride` apart
    const char* start
    Py_ssize_t length
    Py_ssize_t stride
    Py_ssize_t count

cdef struct Prefetcher:
    Region regions[MAX_REGIONS]  # the last comes first
    int count
    Py_ssize_t offset  # in the current run
    double lines       # that the regions cover
    float pace         # lines to fetch for each multiply-add


cdef inline void forget(Prefetcher* prefetcher) noexcept nogil:
    prefetcher.count, prefetcher.offset, prefetcher.lines = 0, 0, 0


cdef inline void expect(Prefetcher* prefetcher, const float* start, Py_ssize_t length, Py_ssize_t stride,
                        Py_ssize_t count) noexcept nogil:
    """Adds a region, measured in floats. It need not exist: a prefetch cannot fault."""
    if stride <= length:
        length, count = length + (count - 1) * stride, min(count, 1)
    if prefetcher.count < MAX_REGIONS and length > 0 and count > 0:
        prefetcher.regions[prefetcher.count] = Region(<const char*>start, length * 4, stride * 4, count)
        prefetcher.count += 1
        prefetcher.lines += (length * 4 // CACHE_LINE + 1.0) * count


cdef inline void spread(Prefetcher* prefetcher, double multiply_adds) noexcept nogil:
    prefetcher.pace = <float>(prefetcher.lines / max(multiply_adds, 1))


cdef inline void fetch_lines(Prefetcher* prefetcher, Py_ssize_t lines) noexcept nogil:
    cdef Region* region
    cdef Py_ssize_t offset = prefetcher.offset, end, budget = lines * CACHE_LINE
    while prefetcher.count and budget > 0:
        region = &prefetcher.regions[prefetcher.count - 1]
        end = min(offset + budget, region.length)
        budget -= end - offset
        while offset < end:
            prefetch(region.start + offset)
            offset += CACHE_LINE
        if offset >= region.length:
            offset, region.start, region.count = 0, region.start + region.stride, region.count - 1
            prefetcher.count -= region.count == 0
    prefetcher.offset = offset
