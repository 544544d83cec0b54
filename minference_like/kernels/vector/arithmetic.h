// Arithmetic on vectors that is the same for every instruction set.
#pragma once

#include "types.h"

#define LOG2_E 1.44269504f
#define LN_2 0.693147181f

// The running maximum of a softmax starts here. It is finite, so that a hidden key gets 2^-inf and not 2^NaN.
#define NO_SCORE (-3e38f)

// The floats that a row of this many numbers takes in whole vectors.
INLINE int64_t padded(int64_t count) { return ceiling_division(count, LANES) * LANES; }

INLINE Vector load(const float *from) {
    Vector numbers;
    memcpy(&numbers, from, sizeof numbers);
    return numbers;
}

INLINE void store(float *to, Vector numbers) { memcpy(to, &numbers, sizeof numbers); }

// A hint to fetch what lies that many bytes on. It is harmless if nothing does.
INLINE void prefetch(const void *place, int64_t bytes) {
    __builtin_prefetch((const void *)((uintptr_t)place + (uintptr_t)bytes), 0, 2);
}

INLINE Integers lane_numbers(void) {
    Integers numbers = {0};
    UNROLLED
    for (int lane = 0; lane < LANES; lane++)
        numbers[lane] = lane;
    return numbers;
}

INLINE Vector where(Integers condition, Vector if_true, Vector if_false) {
    return (Vector)((condition & (Integers)if_true) | (~condition & (Integers)if_false));
}

INLINE Vector to_floats(Words small_numbers) { return __builtin_convertvector((Integers)small_numbers, Vector); }

INLINE float sum_of_lanes(Vector numbers) {
    for (int lanes = LANES; lanes > 1; lanes /= 2)
        numbers = even_lanes(numbers, numbers) + odd_lanes(numbers, numbers);
    return numbers[0];
}

INLINE float largest_lane(Vector numbers) {
    for (int lanes = LANES; lanes > 1; lanes /= 2)
        numbers = larger(even_lanes(numbers, numbers), odd_lanes(numbers, numbers));
    return numbers[0];
}

// Join `count` vectors into one, in order, by adding each `count` neighbouring lanes. The vectors are overwritten.
INLINE Vector add_neighbours(Vector *vectors, int count) {
    UNROLLED
    for (int left = count / 2; left >= 1; left /= 2) {
        UNROLLED
        for (int i = 0; i < left; i++)
            vectors[i] = even_lanes(vectors[2 * i], vectors[2 * i + 1]) + odd_lanes(vectors[2 * i], vectors[2 * i + 1]);
    }
    return vectors[0];
}

// Transpose a square of LANES by LANES floats. The strides are in floats.
static void transpose(float *to, int64_t to_stride, const float *from, int64_t from_stride) {
    Vector rows[LANES];
    UNROLLED
    for (int i = 0; i < LANES; i++)
        rows[i] = load(from + i * from_stride);
    UNROLLED
    for (int round = 1; round < LANES; round *= 2) {
        Vector dealt[LANES];
        UNROLLED
        for (int i = 0; i < LANES / 2; i++) {
            dealt[i] = even_lanes(rows[2 * i], rows[2 * i + 1]);
            dealt[LANES / 2 + i] = odd_lanes(rows[2 * i], rows[2 * i + 1]);
        }
        memcpy(rows, dealt, sizeof rows);
    }
    UNROLLED
    for (int i = 0; i < LANES; i++)
        store(to + i * to_stride, rows[i]);
}

// 2^x is `whole * (1 + rest)`.
typedef struct {
    Vector whole;
    Vector rest;
} Power;

// For x of at most 0. Below -100 the power is 0, which keeps slow denormal numbers out of the products.
INLINE Power split_power_of_two(Vector x) {
    const float rounder =
        0x1.8p23f + 127; // Adding it leaves the nearest whole number, as an exponent, in the low bits.
    Integers vanishes = x < -100.0f;
    Vector rounded = x + rounder;
    Vector f = where(vanishes, splat(0), x - (rounded - rounder));
    // A least-squares fit of (2^f - 1) / f at Chebyshev's nodes, for f within a half of 0. It is good to 1e-8.
    Vector fit = f * 1.54614478e-4f + 1.33908668e-3f;
    fit = fit * f + 9.61805694e-3f;
    fit = fit * f + 5.55035695e-2f;
    fit = fit * f + 2.40226507e-1f;
    fit = fit * f + 6.93147182e-1f;
    return (Power){.whole = where(vanishes, splat(0), (Vector)((Words)rounded << 23)), .rest = fit * f};
}

INLINE Vector power_of_two(Vector x) {
    Power power = split_power_of_two(x);
    return power.whole * power.rest + power.whole;
}

// `cap * tanh(scores / cap)`. It goes by way of e^(-2|x|) - 1, which stays accurate for small scores.
INLINE Vector soft_capped(Vector scores, float cap) {
    Words sign = (Words)scores & 0x80000000u;
    Vector size = (Vector)((Words)scores ^ sign);
    Power power = split_power_of_two(size * (-2 * LOG2_E / fabsf(cap)));
    Vector less_one = power.whole * power.rest + (power.whole - 1);
    return (Vector)((Words)(less_one / (less_one + 2) * -fabsf(cap)) ^ sign);
}

// From products of queries and keys to the exponents of the softmax.
INLINE Vector to_scores(Vector products, float scale, float softcap) {
    return softcap == 0 ? products * scale : soft_capped(products * scale, softcap);
}
