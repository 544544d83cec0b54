// The kernels for AVX2.
#include "target.h"
#if defined(__x86_64__)
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c")
#define LANES 8
#define ROW_VECTORS 2 // With 16 registers, a product keeps 6 times 2 sums in them.
#include "types.h"

// AVX2 shuffles each half of a vector apart, which leaves the middle two quarters swapped.
INLINE Vector in_order(Vector shuffled) { return (Vector)_mm256_permute4x64_pd((__m256d)shuffled, 0xD8); }

INLINE __m128i narrowed(Words shorts) {
    return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)shorts), _mm256_extracti128_si256((__m256i)shorts, 1));
}

INLINE Vector splat(float number) { return _mm256_set1_ps(number); }
INLINE Vector larger(Vector a, Vector b) { return _mm256_max_ps(a, b); }
INLINE Vector even_lanes(Vector a, Vector b) { return in_order(_mm256_shuffle_ps(a, b, 0x88)); }
INLINE Vector odd_lanes(Vector a, Vector b) { return in_order(_mm256_shuffle_ps(a, b, 0xDD)); }

INLINE Words load_bytes(const void *from) { return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE Words load_shorts(const void *from) { return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE void store_shorts(void *to, Words shorts) { _mm_storeu_si128(to, narrowed(shorts)); }
INLINE Vector from_halves(Words halves) { return _mm256_cvtph_ps(narrowed(halves)); }

INLINE Words to_halves(Vector numbers) {
    return (Words)_mm256_cvtepu16_epi32(_mm256_cvtps_ph(numbers, _MM_FROUND_TO_NEAREST_INT));
}

#define KERNELS avx2_kernels
#include "kernels.h"
END_TARGET
#endif
