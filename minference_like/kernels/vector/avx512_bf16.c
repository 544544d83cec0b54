// The kernels for AVX-512 with its bf16 products, which multiply two pairs of numbers in each lane.
#include "target.h"
#ifdef BUILDS_AVX512_BF16
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
#define HAS_BF16_PRODUCTS
#include "avx512.h"

INLINE Vector pair(Vector a, Vector b) {
    // The conversion gives all of `a` and then all of `b`. Lane i takes numbers i and 16 + i of those.
    Words lane = (Words)EVERY_OTHER / 2;
    Words sources = lane | (lane + 16) << 16;
    return (Vector)_mm512_permutexvar_epi16((__m512i)sources, (__m512i)_mm512_cvtne2ps_pbh(b, a));
}

INLINE Vector multiply_pairs(Vector a, Vector b, Vector sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

#define KERNELS avx512_bf16_kernels
#include "kernels.h"
END_TARGET
#endif
