"""Casts among the five types that chains compute in, and between those and the narrower types that they stand for.

Small floats round to the nearest even and do not saturate unless they have no other way to overflow. float8_e8m0fnu
rounds down. The compiler spells the other modes with a clip or a scaling before the cast.
"""
from libc.math cimport fabs
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from bbrt._kernels cimport Contract, declare
from bbrt.kernels.base.kernel cimport (
    BFLOAT16, BOOL, FLOAT6_E2M3FN, FLOAT6_E3M2FN, FLOAT8_E4M3FN, FLOAT8_E4M3FNUZ, FLOAT8_E5M2, FLOAT8_E5M2FNUZ,
    FLOAT8_E8M0FNU, FLOAT16, FLOAT32, FLOAT64, INT2, INT4, INT8, INT16, INT32, INT64, UINT2, UINT4, UINT8, UINT16,
    UINT32, UINT64, Call, Failure, borrow, element, mismatch,
)
from bbrt.kernels.base.small_types cimport (
    MAGNITUDE, QUIET_NAN, Format, choose_integer, decode, encode, is_above, load_bfloat16, load_bytes, load_float16,
    shift_down, store_bfloat16, store_bytes, store_float16,
)
from bbrt.kernels.base.simd cimport LANES, bits_of, from_bits, splat, splat_integer, vf, vi


cdef enum:
    SMALLEST_E8M0 = 0x00400000  # 2**-127, a denormal
    BATCH = 256  # float64s that pass through the stack at a time: whole vectors, in 1 KB

ctypedef fused computed:
    float
    double
    int32_t
    int64_t
    uint64_t


cdef bint is_computed(int type) noexcept nogil:
    return type in (FLOAT32, FLOAT64, INT32, INT64, UINT64)


cdef bint is_small_integer(int type) noexcept nogil:
    return type in (UINT4, INT4, UINT2, INT2)


cdef bint is_small_float(int type) noexcept nogil:
    return type == FLOAT16 or BFLOAT16 <= type <= FLOAT6_E3M2FN and not is_small_integer(type)


cdef bint widens(int narrow, int wide) noexcept nogil:
    if wide == INT32:
        return narrow in (INT8, UINT8, INT16, UINT16, BOOL) or is_small_integer(narrow)
    if wide == FLOAT32:
        return is_small_float(narrow)
    return wide == INT64 and narrow == UINT32


cdef bint can_convert(int source_type, int target_type) noexcept nogil:
    return (is_computed(source_type) and is_computed(target_type)
            or source_type == FLOAT64 and is_small_float(target_type)
            or widens(source_type, target_type) or target_type != BOOL and widens(target_type, source_type))


cdef inline void widen(const element* source_data, computed* target_data, Py_ssize_t count) noexcept nogil:
    cdef element[::1] source = borrow(<element*>source_data, count)
    cdef computed[::1] target = borrow(target_data, count)
    cdef Py_ssize_t index
    for index in range(count):
        target[index] = <computed>source[index]


cdef inline void narrow(const computed* source_data, element* target_data, Py_ssize_t count) noexcept nogil:
    cdef computed[::1] source = borrow(<computed*>source_data, count)
    cdef element[::1] target = borrow(target_data, count)
    cdef Py_ssize_t index
    for index in range(count):
        target[index] = <element>source[index]


cdef void from_computed(const computed* source, void* target, int type, Py_ssize_t count) noexcept nogil:
    if type == FLOAT32:
        narrow(source, <float*>target, count)
    elif type == FLOAT64:
        narrow(source, <double*>target, count)
    elif type == INT32 or type == UINT32:
        narrow(source, <int32_t*>target, count)
    elif type == INT64:
        narrow(source, <int64_t*>target, count)
    elif type == UINT64:
        narrow(source, <uint64_t*>target, count)
    elif computed is int32_t:
        if type == INT16 or type == UINT16:
            narrow(source, <int16_t*>target, count)
        else:
            narrow(source, <int8_t*>target, count)


cdef Format format_of(int type) noexcept nogil:
    if type == FLOAT8_E4M3FN:
        return Format(8, 3, 7, 0x7e, 0x7f, 0x7f)
    if type == FLOAT8_E4M3FNUZ:
        return Format(8, 3, 8, 0x7f, 0x80, 0x80)
    if type == FLOAT8_E5M2:
        return Format(8, 2, 15, 0x7b, 0x7c, 0x7e)
    if type == FLOAT8_E5M2FNUZ:
        return Format(8, 2, 16, 0x7f, 0x80, 0x80)
    if type == FLOAT6_E2M3FN:
        return Format(6, 3, 1, 0x1f, 0x1f, 0x20)
    if type == FLOAT6_E3M2FN:
        return Format(6, 2, 3, 0x1f, 0x1f, 0x20)
    return Format(4, 1, 1, 0x7, 0x7, 0x8)


cdef inline vi encode_power(vf x) noexcept nogil:
    cdef vi magnitude = bits_of(x) & splat_integer(MAGNITUDE)
    return shift_down(magnitude, 23) | is_above(splat_integer(SMALLEST_E8M0), magnitude)


cdef inline vf decode_power(vi code) noexcept nogil:
    cdef vi bits = choose_integer(is_above(code, splat_integer(0)), code << splat_integer(23),
                                  splat_integer(SMALLEST_E8M0))
    return from_bits(bits | (is_above(code, splat_integer(254)) & splat_integer(QUIET_NAN)))


cdef void encode_vectors(const vf* source, char* target, int type, Py_ssize_t vectors) noexcept nogil:
    cdef Format format = format_of(type)
    cdef Py_ssize_t index
    if type == FLOAT16:
        for index in range(vectors):
            store_float16(target + index * 2 * LANES, source[index])
    elif type == BFLOAT16:
        for index in range(vectors):
            store_bfloat16(target + index * 2 * LANES, source[index])
    elif type == FLOAT8_E8M0FNU:
        for index in range(vectors):
            store_bytes(target + index * LANES, encode_power(source[index]))
    else:
        for index in range(vectors):
            store_bytes(target + index * LANES, encode(source[index], format))


cdef void decode_vectors(const char* source, int type, vf* target, Py_ssize_t vectors) noexcept nogil:
    cdef Format format = format_of(type)
    cdef Py_ssize_t index
    if type == FLOAT16:
        for index in range(vectors):
            target[index] = load_float16(source + index * 2 * LANES)
    elif type == BFLOAT16:
        for index in range(vectors):
            target[index] = load_bfloat16(source + index * 2 * LANES)
    elif type == FLOAT8_E8M0FNU:
        for index in range(vectors):
            target[index] = decode_power(load_bytes(source + index * LANES))
    else:
        for index in range(vectors):
            target[index] = decode(load_bytes(source + index * LANES), format)


cdef inline int width_of(int small_float) noexcept nogil:
    return 2 if small_float == FLOAT16 or small_float == BFLOAT16 else 1


cdef void encode_floats(const float* source, char* target, int type, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t whole = count - count % LANES
    cdef vf floats = splat(0)
    cdef char codes[2 * LANES]
    encode_vectors(<const vf*>source, target, type, whole // LANES)
    if whole < count:
        memcpy(&floats, source + whole, (count - whole) * sizeof(float))
        encode_vectors(&floats, codes, type, 1)
        memcpy(target + whole * width_of(type), codes, (count - whole) * width_of(type))


cdef void decode_floats(const char* source, int type, float* target, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t whole = count - count % LANES
    cdef vf codes = splat(0), floats = splat(0)
    decode_vectors(source, type, <vf*>target, whole // LANES)
    if whole < count:
        memcpy(&codes, source + whole * width_of(type), (count - whole) * width_of(type))
        decode_vectors(<const char*>&codes, type, &floats, 1)
        memcpy(target + whole, &floats, (count - whole) * sizeof(float))


cdef void encode_doubles(const double* source_data, char* target, int type, Py_ssize_t count) noexcept nogil:
    """Goes through float32 rounded to odd, which the second rounding cannot mistake for a tie."""
    cdef double[::1] source = borrow(<double*>source_data, count)
    cdef int32_t odd[BATCH]
    cdef Py_ssize_t index, first = 0, size
    cdef int32_t bits = 0
    cdef double exact
    cdef float nearest
    while first < count:
        size = min(count - first, <Py_ssize_t>BATCH)
        for index in range(size):
            exact = source[first + index]
            nearest = <float>exact
            memcpy(&bits, &nearest, sizeof(float))
            odd[index] = (bits - (fabs(nearest) > fabs(exact))) | (nearest != exact)
        encode_floats(<const float*>odd, target + first * width_of(type), type, size)
        first += size


cdef void convert_small_integers(const void* source, int source_type, void* target, int target_type,
                                 Py_ssize_t count) noexcept nogil:
    cdef bint narrows = source_type == INT32
    cdef int type = target_type if narrows else source_type
    cdef int32_t mask = 15 if type == UINT4 or type == INT4 else 3
    cdef int32_t sign = (mask + 1) // 2 if type == INT4 or type == INT2 else 0
    cdef int32_t[::1] wide = borrow(<int32_t*>source if narrows else <int32_t*>target, count)
    cdef uint8_t[::1] small = borrow(<uint8_t*>target if narrows else <uint8_t*>source, count)
    cdef Py_ssize_t index
    if narrows:
        for index in range(count):
            small[index] = wide[index] & mask
    else:
        for index in range(count):
            wide[index] = ((small[index] & mask) ^ sign) - sign


cdef void convert(const void* source, int source_type, void* target, int target_type, Py_ssize_t count) noexcept nogil:
    if is_small_float(source_type):
        decode_floats(<const char*>source, source_type, <float*>target, count)
    elif is_small_float(target_type) and source_type == FLOAT32:
        encode_floats(<const float*>source, <char*>target, target_type, count)
    elif is_small_float(target_type):
        encode_doubles(<const double*>source, <char*>target, target_type, count)
    elif is_small_integer(source_type) or is_small_integer(target_type):
        convert_small_integers(source, source_type, target, target_type, count)
    elif source_type == FLOAT32:
        from_computed(<const float*>source, target, target_type, count)
    elif source_type == FLOAT64:
        from_computed(<const double*>source, target, target_type, count)
    elif source_type == INT32:
        from_computed(<const int32_t*>source, target, target_type, count)
    elif source_type == INT64:
        from_computed(<const int64_t*>source, target, target_type, count)
    elif source_type == UINT64:
        from_computed(<const uint64_t*>source, target, target_type, count)
    elif source_type == INT8:
        widen(<const int8_t*>source, <int32_t*>target, count)
    elif source_type == UINT8 or source_type == BOOL:
        widen(<const uint8_t*>source, <int32_t*>target, count)
    elif source_type == INT16:
        widen(<const int16_t*>source, <int32_t*>target, count)
    elif source_type == UINT16:
        widen(<const uint16_t*>source, <int32_t*>target, count)
    elif source_type == UINT32:
        widen(<const uint32_t*>source, <int64_t*>target, count)


cdef Failure prepare_reinterpret(Call* call) noexcept nogil:
    if call.operands.size != call.outputs.size or call.operands.itemsize != call.outputs.itemsize:
        return mismatch()
    call.tasks = call.outputs.size > 0
    return NULL


cdef Failure run_reinterpret(Call* call, Py_ssize_t begin, Py_ssize_t end, char* scratch) noexcept nogil:
    memcpy(call.outputs.data, call.operands.data, call.outputs.size * call.outputs.itemsize)
    return NULL


declare("conversions.reinterpret", prepare_reinterpret, run_reinterpret, 0,
        Contract(inputs="any:dense", outputs="any:dense"))
