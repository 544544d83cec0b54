// One query against a tile of keys, as in decoding. Here the lanes are channels, since there are too few queries to
// fill them.
#pragma once

#include "../attention/key_tiles.h"

// The online softmax of one query. Weights are 2^(score - best).
typedef struct {
    float best;
    float total; // Of the weights.
    float *sums; // Of the weighted values, as a padded row.
} Softmax;

// The products of a padded query with LANES keys.
INLINE Vector multiply_keys(const float *query, int64_t floats, const float *keys, int64_t stride) {
    Vector sums[LANES] = {0};
    for (int64_t at = 0; at < floats; at += LANES) {
        Vector numbers = load(query + at);
        const float *key = keys + at;
        UNROLLED
        for (int i = 0; i < LANES; i++, key += stride)
            sums[i] += numbers * load(key);
    }
    return sum_of_each(sums);
}

// Add the weighted values to that many vectors of the sums, from channel `at` on.
INLINE void add_values(float *sums, float fade, const float *weights, const KeyTile *tile, int64_t at, int vectors) {
    Vector added[4] = {0};
    const float *values = tile->values + at;
    for (int key = 0; key < tile->count; key++, values += tile->value_stride) {
        UNROLLED
        for (int v = 0; v < vectors; v++)
            added[v] += weights[key] * load(values + v * LANES);
    }
    UNROLLED
    for (int v = 0; v < vectors; v++)
        store(sums + at + v * LANES, load(sums + at + v * LANES) * fade + added[v]);
}

// Fill a short tile up to whole vectors with keys that no query sees. Such a tile is always in scratch memory.
static void fill_last_vector(KeyTile *tile) {
    for (int key = tile->count; key % LANES != 0; key++) {
        tile->positions[key] = END;
        memset(tile->key_scratch + key * tile->key_stride, 0, (size_t)tile->key_stride * sizeof(float));
    }
}

static void attend_narrow(const Scoring *scoring, const float *query, int32_t position, const KeyTile *tile,
                          Softmax *softmax) {
    float weights[BLOCK];
    Vector highest = splat(softmax->best);
    for (int key = 0; key < tile->count; key += LANES) {
        const float *keys = tile->keys + key * tile->key_stride;
        Vector products = multiply_keys(query, padded(scoring->q.shape[3]), keys, tile->key_stride);
        Integers key_positions;
        memcpy(&key_positions, tile->positions + key, sizeof key_positions);
        Integers is_seen = sees(scoring, (Integers){0} + position, key_positions);
        Vector scores = where(is_seen, to_scores(products, scoring->scale, scoring->softcap), splat(-INFINITY));
        store(weights + key, scores);
        highest = larger(highest, scores);
    }
    float best = largest_lane(highest);
    float fade = power_of_two(splat(softmax->best - best))[0];
    Vector total = splat(0);
    for (int key = 0; key < tile->count; key += LANES) {
        Vector found = power_of_two(load(weights + key) - best);
        store(weights + key, found);
        total += found;
    }
    softmax->best = best;
    softmax->total = softmax->total * fade + sum_of_lanes(total);

    const int64_t floats = padded(scoring->value_dim);
    int64_t at = 0;
    for (; floats - at >= 4 * LANES; at += 4 * LANES)
        add_values(softmax->sums, fade, weights, tile, at, 4);
    for (; at < floats; at += LANES)
        add_values(softmax->sums, fade, weights, tile, at, 1);
}
