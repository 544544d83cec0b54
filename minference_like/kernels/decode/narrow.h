// A few queries against a tile of keys, as in decoding. Here the lanes are channels, since there are too few queries
// to fill them.
#pragma once

#include "../attention/key_tiles.h"

// The queries that share each load of a key or a value. Each of them keeps four sums in registers.
enum { ROWS_AT_ONCE = ROW_VECTORS };

// The online softmax of one query. Weights are 2^(score - best).
typedef struct {
    float best;
    float total; // Of the weights.
    float *sums; // Of the weighted values, as a padded row.
} Softmax;

// Padded rows of floats.
typedef struct {
    const float *first;
    int64_t stride;
} Rows;

// A hint to fetch the same place in the next tile, which is mostly the next to be read. It follows no pointer.
INLINE void prefetch_next_tile(const float *place, int64_t stride) { prefetch(place, BLOCK * stride * 4); }

// The products of `count` queries, which is a constant wherever this is inlined, with LANES keys.
INLINE void multiply_keys_as(float (*products)[BLOCK], int64_t at_key, Rows queries, Rows keys, int count) {
    Vector partly_summed[ROWS_AT_ONCE][LANES / 4];
    UNROLLED
    for (int quarter = 0; quarter < LANES / 4; quarter++) {
        Vector sums[ROWS_AT_ONCE][4];
        UNROLLED
        for (int i = 0; i < 4 * count; i++)
            sums[i / 4][i % 4] = splat(0);
        const float *four_keys = keys.first + (at_key + 4 * quarter) * keys.stride;
        for (int64_t at = 0; at < queries.stride; at += LANES) {
            UNROLLED
            for (int i = 0; i < 4; i++) {
                Vector key = load(four_keys + i * keys.stride + at);
                prefetch_next_tile(four_keys + i * keys.stride + at, keys.stride);
                UNROLLED
                for (int row = 0; row < count; row++)
                    sums[row][i] += load(queries.first + row * queries.stride + at) * key;
            }
        }
        UNROLLED
        for (int row = 0; row < count; row++)
            partly_summed[row][quarter] = add_neighbours(sums[row], 4);
    }
    UNROLLED
    for (int row = 0; row < count; row++)
        store(&products[row][at_key], add_neighbours(partly_summed[row], LANES / 4));
}

// The products of up to ROWS_AT_ONCE queries with that many keys, rounded up to whole vectors.
static void multiply_keys(float (*products)[BLOCK], Rows queries, int count, Rows keys, int key_count) {
    for (int key = 0; key < key_count; key += LANES) {
        if (count == ROWS_AT_ONCE)
            multiply_keys_as(products, key, queries, keys, ROWS_AT_ONCE);
        else if (count == 1)
            multiply_keys_as(products, key, queries, keys, 1);
        else if (count == 2)
            multiply_keys_as(products, key, queries, keys, 2);
        else
            multiply_keys_as(products, key, queries, keys, ROWS_AT_ONCE - 1);
    }
}

// Add the weighted values to that many vectors of the sums, from channel `at` on.
INLINE void add_values_at(Softmax *softmaxes, float (*weights)[BLOCK], const KeyTile *tile, int64_t at, int count,
                          int vectors) {
    Vector added[ROWS_AT_ONCE][4];
    UNROLLED
    for (int i = 0; i < count * vectors; i++)
        added[i / vectors][i % vectors] = splat(0);
    const float *values = tile->values + at;
    for (int key = 0; key < tile->count; key++, values += tile->value_stride) {
        UNROLLED
        for (int v = 0; v < vectors; v++) {
            Vector value = load(values + v * LANES);
            prefetch_next_tile(values + v * LANES, tile->value_stride);
            UNROLLED
            for (int row = 0; row < count; row++)
                added[row][v] += weights[row][key] * value;
        }
    }
    UNROLLED
    for (int i = 0; i < count * vectors; i++) {
        float *sums = softmaxes[i / vectors].sums + at + i % vectors * LANES;
        store(sums, load(sums) + added[i / vectors][i % vectors]);
    }
}

INLINE void add_values_as(Softmax *softmaxes, float (*weights)[BLOCK], const KeyTile *tile, int64_t floats, int count) {
    int64_t at = 0;
    for (; floats - at >= 4 * LANES; at += 4 * LANES)
        add_values_at(softmaxes, weights, tile, at, count, 4);
    for (; at < floats; at += LANES)
        add_values_at(softmaxes, weights, tile, at, count, 1);
}

static void add_values(Softmax *softmaxes, float (*weights)[BLOCK], int count, const KeyTile *tile, int64_t floats) {
    if (count == ROWS_AT_ONCE)
        add_values_as(softmaxes, weights, tile, floats, ROWS_AT_ONCE);
    else if (count == 1)
        add_values_as(softmaxes, weights, tile, floats, 1);
    else if (count == 2)
        add_values_as(softmaxes, weights, tile, floats, 2);
    else
        add_values_as(softmaxes, weights, tile, floats, ROWS_AT_ONCE - 1);
}

// Fill a short tile up to whole vectors with keys that no query sees. Such a tile is always in scratch memory.
static void fill_last_vector(KeyTile *tile) {
    for (int key = tile->count; key % LANES != 0; key++) {
        tile->positions[key] = END;
        memset(tile->key_scratch + key * tile->key_stride, 0, (size_t)tile->key_stride * sizeof(float));
    }
}

// Turn one query's products into weights, and bring its softmax to the same scale.
static void weigh(const Scoring *scoring, int32_t position, const KeyTile *tile, float *products, Softmax *softmax) {
    bool needs_mask = tile->count % LANES != 0 || !sees_all(scoring, position, position, tile, tile->count);
    Vector highest = splat(softmax->best);
    for (int key = 0; key < tile->count; key += LANES) {
        Vector scores = to_scores(load(products + key), scoring->scale, scoring->softcap);
        if (needs_mask) {
            Integers key_positions;
            memcpy(&key_positions, tile->positions + key, sizeof key_positions);
            scores = where(sees(scoring, (Integers){0} + position, key_positions), scores, splat(-INFINITY));
        }
        store(products + key, scores);
        highest = larger(highest, scores);
    }
    float best = largest_lane(highest);
    if (best != softmax->best) {
        Vector fade = power_of_two(splat(softmax->best - best));
        for (int64_t at = 0; at < scoring->value_dim; at += LANES)
            store(softmax->sums + at, load(softmax->sums + at) * fade);
        softmax->total *= fade[0];
        softmax->best = best;
    }
    Vector total = splat(0);
    for (int key = 0; key < tile->count; key += LANES) {
        Vector weights = power_of_two(load(products + key) - best);
        store(products + key, weights);
        total += weights;
    }
    softmax->total += sum_of_lanes(total);
}

// For up to ROWS_AT_ONCE queries.
static void attend_narrow(const Scoring *scoring, Rows queries, const int32_t *positions, int count,
                          const KeyTile *tile, Softmax *softmaxes) {
    float weights[ROWS_AT_ONCE][BLOCK] __attribute__((aligned(sizeof(Vector))));
    multiply_keys(weights, queries, count, (Rows){tile->keys, tile->key_stride}, tile->count);
    for (int row = 0; row < count; row++)
        weigh(scoring, positions[row], tile, weights[row], &softmaxes[row]);
    add_values(softmaxes, weights, count, tile, padded(scoring->value_dim));
}
