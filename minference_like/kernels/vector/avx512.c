// The kernels for AVX-512.
#include "target.h"
#if defined(__x86_64__)
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
#include "avx512.h"

#define KERNELS avx512_kernels
#include "kernels.h"
END_TARGET
#endif
