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

#if defined(__clang__)
HELPER vf shuffle(vf a, vf b, vi from) {
    vf x;
    EACH_LANE x[lane] = from[lane] < LANES ? a[from[lane]] : b[from[lane] - LANES];
    return x;
}
#else
HELPER vf shuffle(vf a, vf b, vi from) { return __builtin_shuffle(a, b, from); }
#endif
HELPER float first_lane(vf x) { return x[0]; }
