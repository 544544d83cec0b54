// The vectors that the kernels are written in. The file of an instruction set defines LANES before including this,
// and then the functions that are declared here.
#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "problems.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES))); // A comparison gives -1 or 0 in each lane.
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

INLINE Vector splat(float number);
INLINE Vector larger(Vector a, Vector b);
INLINE Vector even_lanes(Vector a, Vector b); // Those of `a`, and then those of `b`.
INLINE Vector odd_lanes(Vector a, Vector b);

// These read or write LANES numbers at any alignment. A short has 16 bits, and a half is a short that holds an fp16.
INLINE Words load_bytes(const void *from);
INLINE Words load_shorts(const void *from);
INLINE void store_shorts(void *to, Words shorts);
INLINE Vector from_halves(Words halves);
INLINE Words to_halves(Vector numbers);

#ifdef HAS_BF16_PRODUCTS
// Each lane of the result holds two bf16 numbers: the same lane of `a` and of `b`.
INLINE Vector pair(Vector a, Vector b);
// In each lane, `sum` plus the products of both numbers.
INLINE Vector multiply_pairs(Vector a, Vector b, Vector sum);
#endif
