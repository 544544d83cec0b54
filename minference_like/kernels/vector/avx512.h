// The vector operations of AVX-512, which its two builds share.
#pragma once

#define LANES 16
#define ROW_VECTORS 4 // With 32 registers, a product keeps 6 times 4 sums in them.
#include "types.h"

#define EVERY_OTHER ((Integers){0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30})

INLINE Vector splat(float number) { return _mm512_set1_ps(number); }
INLINE Vector larger(Vector a, Vector b) { return _mm512_max_ps(a, b); }
INLINE Vector even_lanes(Vector a, Vector b) { return _mm512_permutex2var_ps(a, (__m512i)EVERY_OTHER, b); }
INLINE Vector odd_lanes(Vector a, Vector b) { return _mm512_permutex2var_ps(a, (__m512i)(EVERY_OTHER + 1), b); }

INLINE Words load_bytes(const void *from) { return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
INLINE Words load_shorts(const void *from) { return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE void store_shorts(void *to, Words shorts) { _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)shorts)); }
INLINE Vector from_halves(Words halves) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)halves)); }

INLINE Words to_halves(Vector numbers) {
    return (Words)_mm512_cvtepu16_epi32(_mm512_cvtps_ph(numbers, _MM_FROUND_TO_NEAREST_INT));
}
