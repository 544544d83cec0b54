// Reading rows of any dtype as floats, and writing them back. No byte outside a row is touched.
#pragma once

#include "arithmetic.h"

INLINE int64_t itemsize_of(Dtype dtype) { return dtype == FLOAT32 ? 4 : 2; }

// Take that many floats off the front of a task's scratch memory.
INLINE float *take_floats(float **scratch, int64_t count) {
    float *taken = *scratch;
    *scratch += padded(count);
    return taken;
}

INLINE float *take_zeros(float **scratch, int64_t count) {
    return memset(take_floats(scratch, count), 0, (size_t)padded(count) * sizeof(float));
}

// Hint at the row that lies one block after this one, since the next tile mostly goes on where this one ends.
INLINE void prefetch_row(const char *row, int64_t stride, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64)
        prefetch(row, BLOCK * stride + at);
}

// Where fewer bytes are left than a vector reads, they are copied into `spare`, with zeros after them.
INLINE const void *whole_vector_at(const char *from, int64_t bytes_left, int64_t bytes_read, Vector *spare) {
    if (__builtin_expect(bytes_left >= bytes_read, 1))
        return from;
    *spare = splat(0);
    return memcpy(spare, from, (size_t)bytes_left);
}

// The first LANES numbers of the `count` that are left in a row. Lanes past its end are 0.
INLINE Vector load_numbers(const char *from, Dtype dtype, int64_t count) {
    Vector spare;
    const void *numbers = whole_vector_at(from, count * itemsize_of(dtype), LANES * itemsize_of(dtype), &spare);
    if (dtype == FLOAT32)
        return load(numbers);
    return dtype == BFLOAT16 ? (Vector)(load_shorts(numbers) << 16) : from_halves(load_shorts(numbers));
}

// It fills `padded(count)` floats.
INLINE void load_row(float *to, const void *from, Dtype dtype, int64_t count) {
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES)
        store(to + at, load_numbers((const char *)from + at * itemsize_of(dtype), dtype, LANES));
    if (at < count)
        store(to + at, load_numbers((const char *)from + at * itemsize_of(dtype), dtype, count - at));
}

INLINE float load_number(const void *row, Dtype dtype, int64_t index) {
    if (dtype == FLOAT32)
        return ((const float *)row)[index];
    Words bits = (Words){0} + ((const uint16_t *)row)[index];
    return (dtype == BFLOAT16 ? (Vector)(bits << 16) : from_halves(bits))[0];
}

// It rounds to the nearest, and ties to even.
INLINE Words to_bfloat16(Vector numbers) {
    Words bits = (Words)numbers;
    Words rounded = bits + 0x7FFF + (bits >> 16 & 1);
    return (Words)where(numbers != numbers, splat(NAN), (Vector)rounded) >> 16;
}

static void store_row(void *to, Dtype dtype, const float *from, int64_t count, float factor) {
    for (int64_t at = 0; at < count; at += LANES) {
        Vector numbers = load(from + at) * factor;
        uint16_t shorts[LANES];
        const void *converted = &numbers;
        if (dtype != FLOAT32) {
            store_shorts(shorts, dtype == BFLOAT16 ? to_bfloat16(numbers) : to_halves(numbers));
            converted = shorts;
        }
        memcpy((char *)to + at * itemsize_of(dtype), converted,
               (size_t)(least(LANES, count - at) * itemsize_of(dtype)));
    }
}
