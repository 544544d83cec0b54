// Walking a list of key spans in tiles of at most BLOCK keys.
//
// A whole block of fp32 keys is read where it lies. Any other tile, such as one of single columns or of a quantised
// cache, is widened to floats in scratch memory that stays in the CPU's cache. All heads of a group use that one load.
#pragma once

#include "../decode/dequantise.h"

// The keys that are left to read: those from `next` to `stop`, and then those of the remaining entries.
typedef struct {
    int64_t next;
    int64_t stop;
    const int32_t *entries;
    int64_t entries_left;
    int64_t span;
    int64_t low; // Every span is clipped to the positions from `low` up to `high`.
    int64_t high;
    const bool *valid; // It is NULL if there is no padding. Padding is never read.
} Walk;

typedef struct {
    int count;
    int32_t positions[BLOCK]; // They ascend.
    const float *keys;
    const float *values;
    int64_t key_stride; // In floats.
    int64_t value_stride;
    float *key_scratch;
    float *value_scratch;
    float *scale_scratch;
} KeyTile;

// All keys that there are between the positions `low` and `high`.
static Walk walk_between(const Scoring *scoring, int64_t batch_row, int64_t low, int64_t high) {
    low = most(low, scoring->pieces[0].start);
    high = least(high, scoring->pieces[scoring->piece_count - 1].stop);
    const bool *valid = scoring->padded ? address(&scoring->valid, batch_row, 0, 0) : NULL;
    return (Walk){.next = low, .stop = high, .low = low, .high = high, .valid = valid};
}

// Those keys of `all` that a list names.
static Walk walk_list(Walk all, const int32_t *entries, int64_t count, int64_t span) {
    all.stop = all.next;
    all.entries = entries;
    all.entries_left = count;
    all.span = span;
    return all;
}

// Move on to the next span that has keys left, if there is one.
static bool find_span(Walk *walk) {
    while (walk->next >= walk->stop) {
        if (walk->entries_left == 0 || *walk->entries >= walk->high)
            return false;
        walk->next = most(*walk->entries, walk->low);
        walk->stop = least(*walk->entries + walk->span, walk->high);
        walk->entries++;
        walk->entries_left--;
    }
    return true;
}

// Fill in the positions of the next tile. It returns false if there is none.
static bool find_tile(Walk *walk, KeyTile *tile) {
    int count = 0;
    while (count < BLOCK && find_span(walk)) {
        if (count > 0 && walk->stop - walk->next >= BLOCK && walk->valid == NULL)
            break; // That span can fill a tile of its own, which needs no copy.
        int64_t stop = least(walk->stop, walk->next + BLOCK - count);
        for (int64_t position = walk->next; position < stop; position++) {
            tile->positions[count] = (int32_t)position;
            count += walk->valid == NULL || walk->valid[position];
        }
        walk->next = stop;
    }
    tile->count = count;
    return count > 0;
}

static int64_t key_tile_floats(const Scoring *scoring) {
    return (BLOCK + 2) * (padded(scoring->q.shape[3]) + padded(scoring->value_dim));
}

static KeyTile new_key_tile(const Scoring *scoring, float **scratch) {
    int64_t key_floats = padded(scoring->q.shape[3]);
    int64_t value_floats = padded(scoring->value_dim);
    KeyTile tile = {.key_scratch = take_floats(scratch, BLOCK * key_floats)};
    tile.value_scratch = take_floats(scratch, BLOCK * value_floats);
    tile.scale_scratch = take_floats(scratch, 2 * (key_floats + value_floats));
    return tile;
}

INLINE void widen(float *to, const char *from, int64_t stride, int64_t count, int64_t head_dim, Dtype dtype) {
    for (int64_t token = 0; token < count; token++) {
        prefetch_row(from + token * stride, stride, head_dim * itemsize_of(dtype));
        load_row(to + token * padded(head_dim), from + token * stride, dtype, head_dim);
    }
}

// Write `count` tokens from `first` on as padded rows of floats.
static void load_tokens(float *to, StoredHead from, int64_t first, int64_t count, float *scale_scratch) {
    const Stored *stored = from.stored;
    if (stored->bits != 0) {
        dequantise(to, from, first, count, scale_scratch);
        return;
    }
    const char *rows = address(&stored->data, from.batch_row, from.head, first);
    if (stored->data.dtype == FLOAT32)
        widen(to, rows, stored->data.stride[2], count, stored->head_dim, FLOAT32);
    else if (stored->data.dtype == BFLOAT16)
        widen(to, rows, stored->data.stride[2], count, stored->head_dim, BFLOAT16);
    else
        widen(to, rows, stored->data.stride[2], count, stored->head_dim, FLOAT16);
}

static bool is_readable_in_place(const Stored *stored) {
    return stored->bits == 0 && stored->data.dtype == FLOAT32 && stored->head_dim % LANES == 0;
}

// Point the tile at the keys and values of its positions.
static void load_tile(KeyTile *tile, const Scoring *scoring, int64_t batch_row, int64_t kv_head) {
    tile->keys = tile->key_scratch;
    tile->values = tile->value_scratch;
    tile->key_stride = padded(scoring->q.shape[3]);
    tile->value_stride = padded(scoring->value_dim);
    const Piece *piece = scoring->pieces;
    const int32_t *positions = tile->positions;
    int run; // The keys from `at` on that are neighbours within one piece.
    for (int at = 0; at < tile->count; at += run) {
        while (positions[at] >= piece->stop)
            piece++;
        run = (int)least(tile->count - at, piece->stop - positions[at]);
        if (positions[at + run - 1] != positions[at] + run - 1)
            for (run = 1; positions[at + run] == positions[at] + run;)
                run++;
        int64_t first = positions[at] - piece->start;
        if (run == BLOCK && is_readable_in_place(&piece->keys) && is_readable_in_place(&piece->values)) {
            tile->keys = address(&piece->keys.data, batch_row, kv_head, first);
            tile->values = address(&piece->values.data, batch_row, kv_head, first);
            tile->key_stride = piece->keys.data.stride[2] / 4;
            tile->value_stride = piece->values.data.stride[2] / 4;
            return;
        }
        StoredHead keys = {&piece->keys, batch_row, kv_head};
        StoredHead values = {&piece->values, batch_row, kv_head};
        load_tokens(tile->key_scratch + at * tile->key_stride, keys, first, run, tile->scale_scratch);
        load_tokens(tile->value_scratch + at * tile->value_stride, values, first, run, tile->scale_scratch);
    }
}

// The rule of masks.Mask, in each lane.
INLINE Integers sees(const Scoring *scoring, Integers query_positions, Integers key_positions) {
    Integers behind = query_positions - key_positions;
    Integers is_near = (key_positions < (int32_t)scoring->sink) | (behind < (int32_t)scoring->local);
    return (behind >= 0) & (behind < (int32_t)scoring->window) & is_near;
}

// Whether every query from position `first` to `last` sees the first `count` keys of the tile.
static bool sees_all(const Scoring *scoring, int64_t first, int64_t last, const KeyTile *tile, int count) {
    int64_t latest_key = tile->positions[count - 1];
    int64_t farthest = last - tile->positions[0];
    bool is_near = farthest < scoring->local || latest_key < scoring->sink;
    return latest_key <= first && farthest < scoring->window && is_near;
}
