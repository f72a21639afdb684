"""The first few positions of each row in stable sorted order.

Values become unsigned keys that rise in the order wanted, with NaN as the largest value and both zeros equal. A row
passes through a short list of candidates: once that has been sorted and cut, most of the rest is dismissed a vector at
a time by the last key on it.
"""
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from bbrt._kernels cimport Contract, declare
from bbrt.kernels.base.kernel cimport (
    FLOAT32, FLOAT64, UINT64, Call, Failure, borrow, ceiling_divide, int64s, last_size, mismatch, row_stride_of,
)


cdef enum:
    CHUNK = 64         # keys that are dismissed together: a few vectors, for one branch
    GROUPS = 16        # that a row is dealt into, for a first bound on the keys that are wanted: one wide vector
    SPARE = 24         # places for new candidates between two sorts, at least; fewer would mean many more sorts
    FEW_32_BIT = 160   # up to these lengths, comparing all pairs on vectors beats counting digits
    FEW_64_BIT = 128

ctypedef fused key:
    uint32_t
    uint64_t

cdef struct Parameters:
    int64_t descending

cdef struct Sort:
    Py_ssize_t length
    Py_ssize_t wanted
    Py_ssize_t capacity
    Py_ssize_t row_stride


cdef inline bint descends(const Call* call) noexcept nogil:
    return (<Parameters*>call.parameters).descending != 0


cdef inline void make_keys(key* keys, key* bits_data, Py_ssize_t count, int type, bint descending) noexcept nogil:
    cdef key[::1] values = borrow(bits_data, count)
    cdef key ones = ~(<key>0), sign = ones ^ (ones >> 1), flip = ones if descending else 0, infinity, magnitude
    cdef Py_ssize_t position
    if key is uint32_t:
        infinity = <key>0xff << 23
    else:
        infinity = <key>0x7ff << 52
    if type == FLOAT32 or type == FLOAT64:
        for position in range(count):
            magnitude = values[position] & ~sign
            keys[position] = flip ^ (ones if magnitude > infinity else
                                     sign - magnitude if values[position] & sign else sign + magnitude)
    else:
        flip ^= 0 if type == UINT64 else sign
        for position in range(count):
            keys[position] = values[position] ^ flip


cdef inline void sort_by_ranks(key* keys, int32_t* positions, key* sorted_keys, int32_t* sorted_positions,
                               int count) noexcept nogil:
    """Counts the keys that go before each. The lanes' counts never depend on each other, and nothing branches."""
    cdef key ranks[FEW_32_BIT]
    cdef key padded[FEW_32_BIT]
    cdef key pivot
    cdef int item, other, whole = (count + 15) // 16 * 16
    for item in range(whole):
        ranks[item], padded[item] = 0, keys[min(item, count - 1)]
    for other in range(count):
        pivot = keys[other]
        for item in range(whole):
            ranks[item] += (pivot < padded[item]) | ((pivot == padded[item]) & (other < item))
    for item in range(count):
        sorted_keys[ranks[item]], sorted_positions[ranks[item]] = keys[item], positions[item]


cdef void sort(key* keys, int32_t* positions, Py_ssize_t count, Py_ssize_t capacity) noexcept nogil:
    """A stable sort. Both arrays have a second half to work in, `capacity` elements on."""
    cdef key[::1] all_keys = borrow(keys, 2 * capacity)
    cdef int32_t[::1] all_positions = borrow(positions, 2 * capacity)
    cdef uint32_t starts[8][256]
    cdef uint32_t* start
    cdef uint32_t total, slot
    cdef Py_ssize_t item, source = 0, target = capacity
    cdef int digit, value, digits = sizeof(key)
    cdef key current
    if count <= (FEW_32_BIT if digits == 4 else FEW_64_BIT):
        sort_by_ranks(keys, positions, keys + capacity, positions + capacity, count)
        source = capacity
    else:
        memset(starts, 0, digits * sizeof(starts[0]))
        for item in range(count):
            for digit in range(digits):
                starts[digit][all_keys[item] >> 8 * digit & 255] += 1
        for digit in range(digits):
            start, total = starts[digit], 0
            if start[all_keys[0] >> 8 * digit & 255] == count:  # every key has this digit
                continue
            for value in range(256):
                start[value], total = total, total + start[value]
            for item in range(source, source + count):
                current = all_keys[item]
                slot = start[current >> 8 * digit & 255]
                start[current >> 8 * digit & 255] = slot + 1
                all_keys[target + slot], all_positions[target + slot] = current, all_positions[item]
            source, target = target, source
    if source:
        memcpy(keys, keys + source, count * sizeof(key))
        memcpy(positions, positions + source, count * sizeof(int32_t))


cdef key first_bound(const Call* call, key* row) noexcept nogil:
    """A key that enough others do not pass: of each group's least, the last that is wanted."""
    cdef const Sort* plan = <Sort*>call.plan
    cdef key chunk[CHUNK]
    cdef key least[CHUNK]
    cdef int32_t unused[2 * GROUPS]
    cdef Py_ssize_t part, size, item
    memset(least, 0xff, sizeof(least))
    memset(unused, 0, sizeof(unused))
    for part in range(ceiling_divide(plan.length, CHUNK)):
        size = min(<Py_ssize_t>CHUNK, plan.length - part * CHUNK)
        make_keys(chunk, row + part * CHUNK, size, call.operands.type, descends(call))
        for item in range(size):
            least[item] = min(least[item], chunk[item])
    for item in range(GROUPS, CHUNK):
        least[item] = min(least[item], least[item - GROUPS])
    sort_by_ranks(least + CHUNK - GROUPS, unused, chunk, unused + GROUPS, GROUPS)
    return chunk[plan.wanted - 1]


cdef void order_row(const Call* call, key* row, key* keys, int32_t* positions) noexcept nogil:
    """Leaves the row's first positions in `positions`."""
    cdef const Sort* plan = <Sort*>call.plan
    cdef Py_ssize_t count = 0, first = 0, size, item
    cdef key chunk[CHUNK]
    cdef key least, bar = 0  # only smaller keys become candidates
    if plan.wanted <= GROUPS and plan.length > plan.capacity:
        bar = first_bound(call, row) + 1
    if bar == 0:
        make_keys(keys, row, plan.capacity, call.operands.type, descends(call))
        for item in range(plan.capacity):
            positions[item] = item
        sort(keys, positions, plan.capacity, plan.capacity)
        first, count, bar = plan.capacity, plan.wanted, keys[plan.wanted - 1]
    while first < plan.length:
        size = min(<Py_ssize_t>CHUNK, plan.length - first)
        make_keys(chunk, row + first, size, call.operands.type, descends(call))
        least = bar
        for item in range(size):
            least = min(least, chunk[item])
        for item in range(size if least < bar else 0):
            keys[count], positions[count] = chunk[item], first + item
            count += chunk[item] < bar
            if count == plan.capacity:
                sort(keys, positions, count, plan.capacity)
                count, bar = plan.wanted, keys[plan.wanted - 1]
        first += size
    if plan.length > plan.capacity:
        sort(keys, positions, count, plan.capacity)


cdef Failure prepare(Call* call) noexcept nogil:
    cdef Sort* plan = <Sort*>call.plan
    plan.length, plan.wanted = last_size(call.operands), last_size(call.outputs)
    if plan.wanted > plan.length or plan.length >> 31:
        return mismatch()
    call.tasks = call.outputs.size // plan.wanted if plan.wanted else 0
    if call.tasks and call.operands.size // plan.length != call.tasks:
        return mismatch()
    plan.row_stride = row_stride_of(call.operands)
    plan.capacity = min(plan.length, plan.wanted + max(plan.wanted, <Py_ssize_t>SPARE))
    call.scratch_bytes = 2 * plan.capacity * (call.operands.itemsize + sizeof(int32_t))
    call.nanoseconds = 20 + call.tasks * (0.3 * plan.length + 15.0 * plan.capacity)
    return NULL


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    cdef const Sort* plan = <Sort*>call.plan
    cdef int64_t[::1] target = int64s(call.outputs)
    cdef int32_t* positions = <int32_t*>(scratch + 2 * plan.capacity * call.operands.itemsize)
    cdef Py_ssize_t row, item
    for row in range(begin, end):
        if call.operands.itemsize == 4:
            order_row(call, <uint32_t*>call.operands.data + row * plan.row_stride, <uint32_t*>scratch, positions)
        else:
            order_row(call, <uint64_t*>call.operands.data + row * plan.row_stride, <uint64_t*>scratch, positions)
        for item in range(plan.wanted):
            target[row * plan.wanted + item] = positions[item]
    return NULL


cdef Parameters PARAMETERS
declare("sorting.order", prepare, run, sizeof(Sort),
        Contract(inputs="float32|float64|int32|int64|uint64:matrix", outputs="int64:dense", parameters=PARAMETERS))
