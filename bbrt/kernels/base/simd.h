/* Vector types, and the few operations that C's operators do not give. simd.pxd documents them. */
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#define X86(name) _mm512_##name
#elif defined(BBRT_PORTABLE_WIDE)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#define X86(name) _mm256_##name
#elif defined(__SSE2__)
#define LANES 4
#define X86(name) _mm_##name
#else
#define LANES 4
#endif

#if LANES == 16 || defined(__aarch64__)
#define ACCUMULATORS 24
#else
#define ACCUMULATORS 12
#endif
#define TILE_ROWS (LANES == 4 && ACCUMULATORS == 12 ? 3 : 6)

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(X86)
#include <emmintrin.h>
#endif

/* Tiles keep their sums in registers only when inlined with constant sizes, so inlining is not left to chance. */
#if !defined(BBRT_PORTABLE_WIDE)
#undef CYTHON_INLINE
#define CYTHON_INLINE inline __attribute__((always_inline))
#endif
#define HELPER static inline __attribute__((always_inline))
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

typedef float vf __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t vi __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

HELPER vf splat(float x) { return x - (vf){0}; }
HELPER vi splat_integer(int32_t x) { return x - (vi){0}; }
HELPER vi lane_numbers(void) { vi result; EACH_LANE result[lane] = lane; return result; }
HELPER vf load(const float *source) { return *(const vf *)source; }
HELPER void store(float *target, vf x) { *(vf *)target = x; }
HELPER vi bits_of(vf x) { return (vi)x; }
HELPER vf from_bits(vi x) { return (vf)x; }
HELPER vf to_floats(vi x) { return __builtin_convertvector(x, vf); }
HELPER vi to_integers(vf x) { return __builtin_convertvector(x, vi); }
HELPER vi is_less(vf a, vf b) { return a < b; }
HELPER vi is_equal(vf a, vf b) { return a == b; }
HELPER vf choose(vi mask, vf a, vf b) { return (vf)((mask & (vi)a) | (~mask & (vi)b)); }

#if defined(X86)
HELPER vf larger(vf a, vf b) { return X86(max_ps)(a, b); }
HELPER vf smaller(vf a, vf b) { return X86(min_ps)(a, b); }
HELPER vf square_root(vf x) { return X86(sqrt_ps)(x); }
#else
HELPER vf larger(vf a, vf b) { return choose(a > b, a, b); }
HELPER vf smaller(vf a, vf b) { return choose(a < b, a, b); }
HELPER vf square_root(vf x) { EACH_LANE x[lane] = __builtin_sqrtf(x[lane]); return x; }
#endif

#if defined(__AVX512F__)
#define HAS_ROUNDING 1
#define nearest(x) _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC)
#elif defined(__AVX2__) && LANES == 8
#define HAS_ROUNDING 1
#define nearest(x) _mm256_round_ps(x, _MM_FROUND_NO_EXC)
#else
#define HAS_ROUNDING 0
#define nearest(x) (x)
#endif

#if defined(__AVX512F__)
#define HAS_SCALING 1
#define scaled(x, exponent) _mm512_scalef_ps(x, exponent)
#else
#define HAS_SCALING 0
#define scaled(x, exponent) (x)
#endif

#if defined(__AVX512F__)
HELPER vf load_part(const float *source, long count) { return _mm512_maskz_loadu_ps((1u << count) - 1, source); }
HELPER void store_part(float *target, vf x, long count) { _mm512_mask_storeu_ps(target, (1u << count) - 1, x); }
#else
#if defined(__AVX2__) && LANES == 8
HELPER vf load_part(const float *source, long count) {
    return _mm256_maskload_ps(source, (__m256i)(lane_numbers() < (int32_t)count));
}
#else
HELPER vf load_part(const float *source, long count) {
    vf x = {0};
    EACH_LANE if (lane < count) x[lane] = source[lane];
    return x;
}
#endif
/* In pieces of fixed size: AVX2's masked store takes about 18 cycles on AMD. */
HELPER void store_part(float *target, vf x, long count) {
    const float *source = (const float *)&x;
    for (int piece = LANES; piece; piece /= 2)
        if (count & piece) { memcpy(target, source, piece * 4); target += piece; source += piece; }
}
#endif

#if defined(__clang__) && defined(__AVX512F__)
HELPER vf shuffle(vf a, vf b, vi from) { return _mm512_permutex2var_ps(a, (__m512i)from, b); }
#elif defined(__clang__) && defined(__AVX2__) && LANES == 8
HELPER vf shuffle(vf a, vf b, vi from) {
    return choose(from < LANES, _mm256_permutevar8x32_ps(a, (__m256i)from), _mm256_permutevar8x32_ps(b, (__m256i)from));
}
#elif defined(__clang__)
HELPER vf shuffle(vf a, vf b, vi from) {
    vf x;
    EACH_LANE x[lane] = from[lane] < LANES ? a[from[lane]] : b[from[lane] - LANES];
    return x;
}
#else
HELPER vf shuffle(vf a, vf b, vi from) { return __builtin_shuffle(a, b, from); }
#endif
HELPER float first_lane(vf x) { return x[0]; }

/* Lanes that are narrower in memory. GCC 12 converts vectors in several steps, where x86 has one instruction. */
typedef uint32_t vu __attribute__((vector_size(LANES * 4)));
typedef uint16_t stored_shorts __attribute__((vector_size(LANES * 2), aligned(1), may_alias));
typedef uint8_t stored_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

HELPER vi is_above(vi a, vi b) { return a > b; }
HELPER vi is_above_unsigned(vi a, vi b) { return (vu)a > (vu)b; }
HELPER vi is_same(vi a, vi b) { return a == b; }
HELPER vi choose_integer(vi mask, vi a, vi b) { return (mask & a) | (~mask & b); }
HELPER vi shift_down(vi x, int count) { return (vi)((vu)x >> count); }
HELPER void store_shorts(void *target, vi x) { *(stored_shorts *)target = __builtin_convertvector(x, stored_shorts); }

#if defined(__AVX512F__)
HELPER vi load_bytes(const void *source) { return (vi)_mm512_cvtepu8_epi32(_mm_loadu_si128(source)); }
HELPER vi load_shorts(const void *source) { return (vi)_mm512_cvtepu16_epi32(_mm256_loadu_si256(source)); }
HELPER void store_bytes(void *target, vi x) { _mm_storeu_si128(target, _mm512_cvtepi32_epi8((__m512i)x)); }
#elif defined(__AVX2__) && LANES == 8
HELPER vi load_bytes(const void *source) { return (vi)_mm256_cvtepu8_epi32(_mm_loadl_epi64(source)); }
HELPER vi load_shorts(const void *source) { return (vi)_mm256_cvtepu16_epi32(_mm_loadu_si128(source)); }
HELPER void store_bytes(void *target, vi x) {
    __m256i low = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64(target, _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
#else
HELPER vi load_shorts(const void *source) { return __builtin_convertvector(*(const stored_shorts *)source, vi); }
HELPER vi load_bytes(const void *source) {
    return __builtin_convertvector(__builtin_convertvector(*(const stored_bytes *)source, stored_shorts), vi);
}
HELPER void store_bytes(void *target, vi x) {
    *(stored_bytes *)target = __builtin_convertvector(__builtin_convertvector(x, stored_shorts), stored_bytes);
}
#endif

#if defined(__F16C__) && defined(X86) && LANES > 4
#define HAS_HALVES 1
#if LANES == 16
HELPER vf load_halves(const void *source) { return _mm512_cvtph_ps(_mm256_loadu_si256(source)); }
HELPER void store_halves(void *target, vf x) { _mm256_storeu_si256(target, _mm512_cvtps_ph(x, 0)); }
#else
HELPER vf load_halves(const void *source) { return _mm256_cvtph_ps(_mm_loadu_si128(source)); }
HELPER void store_halves(void *target, vf x) { _mm_storeu_si128(target, _mm256_cvtps_ph(x, 0)); }
#endif
#elif defined(__aarch64__) && LANES == 4
#define HAS_HALVES 1
typedef __fp16 stored_halves __attribute__((vector_size(8), aligned(1), may_alias));
HELPER vf load_halves(const void *source) { return __builtin_convertvector(*(const stored_halves *)source, vf); }
HELPER void store_halves(void *target, vf x) { *(stored_halves *)target = __builtin_convertvector(x, stored_halves); }
#else
#define HAS_HALVES 0
#define load_halves(source) splat(0)
#define store_halves(target, x)
#endif

HELPER vf centred_field(vi x, int position, int bits) {
#if defined(__AVX512F__)
    if (bits <= 4) {  /* a look-up by the lowest four bits masks, centres and converts */
        vf values = to_floats((lane_numbers() & ((1 << bits) - 1)) - (1 << (bits - 1)));
        return _mm512_permutexvar_ps((__m512i)(x >> position), values);
    }
#endif
    x ^= (int32_t)(UINT32_MAX / ((1u << bits) - 1) << (bits - 1));  /* each field's top bit, once for all fields */
    return to_floats(x << (32 - bits - position) >> (32 - bits));
}

/* Dot steps. Without an instruction of its own, a step goes in two parts, so that a tile's sums stay in registers. */
typedef int16_t vs __attribute__((vector_size(LANES * 4)));
typedef uint16_t vus __attribute__((vector_size(LANES * 4)));

#if defined(X86)
typedef long long vx __attribute__((vector_size(LANES * 4)));
HELPER vi dot_shorts(vs a, vs b) { return (vi)X86(madd_epi16)((vx)a, (vx)b); }
/* Hides where a vector came from. GCC would regroup the additions of several steps, and run out of registers. */
HELPER vi settled(vi x) { __asm__("" : "+v"(x)); return x; }
#else
HELPER vi settled(vi x) { return x; }
HELPER vi dot_shorts(vs a, vs b) {
    return ((vi)a << 16 >> 16) * ((vi)b << 16 >> 16) + ((vi)a >> 16) * ((vi)b >> 16);
}
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define BYTE_PARTS 1
HELPER vi dot_bytes(vi sums, vi x, vi weights, int part) { return (vi)X86(dpbusd_epi32)((vx)sums, (vx)x, (vx)weights); }
#else
#define BYTE_PARTS 2
HELPER vi dot_bytes(vi sums, vi x, vi weights, int part) {
    if (part) return settled(sums + dot_shorts((vs)((vus)x >> 8), (vs)weights >> 8));
    return settled(sums + dot_shorts((vs)x & 255, (vs)weights << 8 >> 8));
}
#endif

#if BYTE_PARTS == 2 && defined(__AVX2__) && defined(X86)
#define HAS_SMALL_BYTES 1
HELPER vi dot_small_bytes(vi sums, vi x, vi weights) {
    return settled(sums + dot_shorts((vs)X86(maddubs_epi16)((vx)x, (vx)weights), 1 - (vs){0}));
}
#else
#define HAS_SMALL_BYTES 0
#define dot_small_bytes(sums, x, weights) (sums)
#endif

#if defined(__AVX512BF16__)
#define BFLOAT_PARTS 1
HELPER vf dot_bfloats(vf sums, vi x, vi weights, int part) {
    return _mm512_dpbf16_ps(sums, (__m512bh)x, (__m512bh)weights);
}
#else
#define BFLOAT_PARTS 2
HELPER vf dot_bfloats(vf sums, vi x, vi weights, int part) {
    x = settled(x);  /* or it is split before its splat, in the slower scalar registers */
    return part ? sums + (vf)(x << 16) * (vf)(weights << 16) : sums + (vf)(x & -65536) * (vf)(weights & -65536);
}
#endif
