"""Vectors of the types that are narrower than float32, and dot steps on words that hold several of them."""
from libc.stdint cimport int32_t

from bbrt.kernels.base.simd cimport bits_of, from_bits, splat, splat_integer, to_floats, vf, vi


cdef extern from "simd.h" nogil:
    enum:
        HAS_HALVES       # whether load_halves and store_halves exist
        HAS_SMALL_BYTES  # whether dot_small_bytes exists; it does where it beats dot_bytes
        BYTE_PARTS       # a dot step is one call for each part
        BFLOAT_PARTS

    vi is_above(vi a, vi b)
    vi choose_integer(vi mask, vi a, vi b)
    vi shift_down(vi x, int count)  # brings in zeros
    # Loads extend with zeros, and stores keep the low bits.
    vi load_bytes(const void* source)
    vi load_shorts(const void* source)
    void store_bytes(void* target, vi x)
    void store_shorts(void* target, vi x)
    vf load_halves(const void* source)
    void store_halves(void* target, vf x)
    vf centred_field(vi x, int position, int bits)  # the unsigned field at that position, less 2**(bits - 1)
    # Adds each lane's four products of unsigned `x` and signed `weights`. Nothing saturates.
    vi dot_bytes(vi sums, vi x, vi weights, int part)
    vi dot_small_bytes(vi sums, vi x, vi weights)  # for weights from -64 to 64
    vf dot_bfloats(vf sums, vi x, vi weights, int part)


cdef enum:
    MAGNITUDE = 0x7fffffff
    INFINITE = 0x7f800000
    QUIET_NAN = 0x7fc00000

cdef struct Format:  # of a small float. The last three are codes without their sign.
    int bits
    int mantissa_bits
    int bias
    int largest
    int overflow  # what larger values become: infinity, NaN or the largest
    int nan       # the sign bit, where NaN has taken the place of negative zero or the type has no NaN


cdef inline Format half_format() noexcept nogil:
    return Format(16, 10, 15, 0x7bff, 0x7c00, 0x7e00)


cdef inline vi drop_bits(vi x, int count) noexcept nogil:
    """Divides by 2**count, to the nearest even."""
    return shift_down(x + splat_integer((1 << (count - 1)) - 1) + (shift_down(x, count) & splat_integer(1)), count)


cdef inline vf denormal_shift(Format format) noexcept nogil:
    """The power of two whose last place is worth the format's smallest value."""
    return from_bits(splat_integer((151 - format.bias - format.mantissa_bits) << 23))


cdef inline vi encode(vf x, Format format) noexcept nogil:
    cdef int32_t sign_bit = 1 << (format.bits - 1)
    cdef vi magnitude = bits_of(x) & splat_integer(MAGNITUDE)
    cdef vi sign = shift_down(bits_of(x), 32 - format.bits) & splat_integer(sign_bit)
    cdef vi code = choose_integer(
        is_above(splat_integer((128 - format.bias) << 23), magnitude),
        bits_of(from_bits(magnitude) + denormal_shift(format)) - bits_of(denormal_shift(format)),
        drop_bits(magnitude - splat_integer((127 - format.bias) << 23), 23 - format.mantissa_bits))
    code = choose_integer(is_above(code, splat_integer(format.largest)), splat_integer(format.overflow), code)
    code = choose_integer(is_above(magnitude, splat_integer(INFINITE)), splat_integer(format.nan), code)
    if format.overflow == sign_bit:
        return code | (sign & is_above(code, splat_integer(0)))
    return code ^ sign


cdef inline vf decode(vi code, Format format) noexcept nogil:
    cdef int32_t sign_bit = 1 << (format.bits - 1)
    cdef vi magnitude = code & splat_integer(sign_bit - 1)
    cdef vi sign = (code & splat_integer(sign_bit)) << splat_integer(32 - format.bits)
    cdef vi bits = choose_integer(
        is_above(splat_integer(1 << format.mantissa_bits), magnitude),
        bits_of(to_floats(magnitude) * (denormal_shift(format) * splat(1.0 / (1 << 23)))),
        (magnitude << splat_integer(23 - format.mantissa_bits)) + splat_integer((127 - format.bias) << 23))
    if format.overflow == sign_bit:
        return from_bits(choose_integer(is_above(magnitude, splat_integer(0)), bits | sign,
                                        (sign >> splat_integer(31)) & splat_integer(QUIET_NAN)))
    bits = choose_integer(is_above(magnitude, splat_integer(format.largest)), splat_integer(INFINITE), bits)
    bits |= is_above(magnitude, splat_integer(min(format.overflow, format.nan - 1))) & splat_integer(QUIET_NAN)
    return from_bits(bits | sign)


cdef inline vf load_float16(const void* source) noexcept nogil:
    return load_halves(source) if HAS_HALVES else decode(load_shorts(source), half_format())


cdef inline void store_float16(void* target, vf x) noexcept nogil:
    if HAS_HALVES:
        store_halves(target, x)
    else:
        store_shorts(target, encode(x, half_format()))


cdef inline vf load_bfloat16(const void* source) noexcept nogil:
    return from_bits(load_shorts(source) << splat_integer(16))


cdef inline void store_bfloat16(void* target, vf x) noexcept nogil:
    cdef vi is_nan = is_above(bits_of(x) & splat_integer(MAGNITUDE), splat_integer(INFINITE))
    cdef vi quiet = shift_down(bits_of(x) | splat_integer(QUIET_NAN), 16)
    store_shorts(target, choose_integer(is_nan, quiet, drop_bits(bits_of(x), 16)))
