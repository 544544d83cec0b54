// Attention over block lists. reference.py defines what it computes.
//
// The queries of one query block, in all heads that share a list, are numbered as rows: all heads of the first query,
// then all heads of the second, and so on. A task walks the list once for up to TASK_ROWS of those rows.
// Without lists, all queries form one block.
#pragma once

#include "../decode/narrow.h"
#include "wide.h"

enum {
    MOST_NARROW_ROWS = LANES / 2, // With more rows than this, one lane for each is faster.
    WANTED_TASKS = 128,           // With few queries, the keys are split until there are about this many tasks,
    FEWEST_SPLIT_KEYS = 512,      // of at least this many keys.
};

// How a problem is cut into tasks. It does not depend on the number of threads, so neither does the result.
typedef struct {
    const Attention *problem;
    int64_t heads; // That share a list.
    int64_t blocks;
    int64_t block_rows; // The most rows that a block has.
    int64_t parts;      // The tasks that share those rows.
    int64_t splits;     // The tasks that share a row's keys.
    int64_t split_keys;
    float *partials; // If keys are split, the softmax of each split and row: its sums, its best and its total.
} Plan;

// The rows of one task.
typedef struct {
    int64_t batch_row;
    int64_t list;
    int64_t block;
    int64_t split;
    int64_t first_query; // Of the block.
    int64_t first_row;
    int64_t rows;
} Place;

static int64_t head_of(const Plan *plan, const Place *place, int64_t row) {
    return place->list * plan->heads + (place->first_row + row) % plan->heads;
}

static int64_t query_of(const Plan *plan, const Place *place, int64_t row) {
    return place->first_query + (place->first_row + row) / plan->heads;
}

static Row row_of(const Plan *plan, const Place *place, int64_t row) {
    const Scoring *scoring = &plan->problem->scoring;
    int64_t query = query_of(plan, place, row);
    const void *numbers = address(&scoring->q, place->batch_row, head_of(plan, place, row), query);
    return (Row){numbers, (int32_t)(scoring->offset + query)};
}

// Tasks go list by list, so that neighbours find their keys in the CPU's cache. Within a list the latest queries go
// first, since they take longest.
static Place place_of(const Plan *plan, int64_t index) {
    const Attention *problem = plan->problem;
    Place place = {.split = index % plan->splits};
    index /= plan->splits;
    place.first_row = (plan->parts - 1 - index % plan->parts) * TASK_ROWS;
    index /= plan->parts;
    place.block = plan->blocks - 1 - index % plan->blocks;
    index /= plan->blocks;
    place.list = index % problem->lists;
    place.batch_row = index / problem->lists;

    int64_t stop = problem->scoring.q.shape[2];
    if (problem->listed) { // Blocks start at multiples of their size, so the first and the last may be short.
        int64_t start = place.block * problem->block_rows - problem->scoring.offset % problem->block_rows;
        place.first_query = most(start, 0);
        stop = least(start + problem->block_rows, stop);
    }
    place.rows = least(TASK_ROWS, (stop - place.first_query) * plan->heads - place.first_row);
    return place;
}

// The task's row of `starts` or of `unread`, which may have fewer lists than the problem.
static const void *of_list(const Attention *problem, const Tensor *tensor, const Place *place) {
    return address(tensor, place->batch_row, place->list * tensor->shape[1] / problem->lists, place->block);
}

static Walk walk_of(const Plan *plan, const Place *place) {
    const Attention *problem = plan->problem;
    const Scoring *scoring = &problem->scoring;
    int64_t low = row_of(plan, place, 0).position - scoring->window + 1;
    int64_t high = row_of(plan, place, place->rows - 1).position + 1;
    Walk all = walk_between(scoring, place->batch_row, low, high);
    if (problem->listed)
        return walk_list(all, of_list(problem, &problem->starts, place), problem->starts.shape[3], problem->span);
    if (plan->splits > 1) {
        all.next += place->split * plan->split_keys;
        all.stop = least(all.stop, all.next + plan->split_keys);
    }
    return all;
}

// Let more keys join a softmax. Their weights are relative to the score `best`, and sum to `total`.
static void join(Softmax *softmax, int64_t value_dim, float best, float total, const float *sums, float sums_factor) {
    float joint_best = fmaxf(softmax->best, best);
    float fade = exp2f(softmax->best - joint_best);
    float weight = exp2f(best - joint_best);
    for (int64_t at = 0; at < value_dim; at += LANES) {
        Vector added = load_numbers((const char *)(sums + at), FLOAT32, value_dim - at);
        store(softmax->sums + at, load(softmax->sums + at) * fade + added * (weight * sums_factor));
    }
    softmax->best = joint_best;
    softmax->total = softmax->total * fade + total * weight;
}

// The keys that a list leaves out enter as that many copies of their mean. `unread` is as in masks.BlockList.
static void join_unread(const Scoring *scoring, Row row, const float *unread, Softmax *softmax) {
    const int64_t head_dim = scoring->q.shape[3];
    const Dtype dtype = scoring->q.dtype;
    float count = unread[head_dim + scoring->value_dim];
    if (count <= 0)
        return;
    Vector products = splat(0);
    for (int64_t at = 0; at < head_dim; at += LANES) {
        Vector query = load_numbers((const char *)row.numbers + at * itemsize_of(dtype), dtype, head_dim - at);
        products += query * load_numbers((const char *)(unread + at), FLOAT32, head_dim - at);
    }
    float divisor = fmaxf(count, 1);
    float score = to_scores(splat(sum_of_lanes(products) / divisor), scoring->scale, scoring->softcap)[0];
    join(softmax, scoring->value_dim, score, count, unread + head_dim, count / divisor);
}

// A query that saw no key gets zeros, and a log-sum-exp of minus infinity.
static void write_result(const Plan *plan, const Place *place, int64_t row, Softmax softmax) {
    const Attention *problem = plan->problem;
    if (problem->has_unread)
        join_unread(&problem->scoring, row_of(plan, place, row), of_list(problem, &problem->unread, place), &softmax);
    int64_t head = head_of(plan, place, row);
    int64_t query = query_of(plan, place, row);
    void *out = address(&problem->out, place->batch_row, head, query);
    float *lse = address(&problem->lse, place->batch_row, head, query);
    store_row(out, problem->out.dtype, softmax.sums, problem->scoring.value_dim,
              softmax.total == 0 ? 0 : 1 / softmax.total);
    *lse = softmax.best * LN_2 + logf(softmax.total);
}

static float *partial_of(const Plan *plan, const Place *place, int64_t row) {
    int64_t task = (place->batch_row * plan->problem->lists + place->list) * plan->splits + place->split;
    return plan->partials + (task * plan->block_rows + row) * (plan->problem->scoring.value_dim + 2);
}

static void finish_row(const Plan *plan, const Place *place, int64_t row, Softmax softmax) {
    if (plan->splits == 1) {
        write_result(plan, place, row, softmax);
        return;
    }
    int64_t value_dim = plan->problem->scoring.value_dim;
    float *partial = partial_of(plan, place, row);
    memcpy(partial, softmax.sums, (size_t)value_dim * sizeof(float));
    partial[value_dim] = softmax.best;
    partial[value_dim + 1] = softmax.total;
}

static void run_narrow(const Plan *plan, const Place *place, int64_t kv_head, KeyTile *keys, float *scratch) {
    const Scoring *scoring = &plan->problem->scoring;
    const int64_t stride = padded(scoring->q.shape[3]);
    float *queries = take_floats(&scratch, place->rows * stride);
    int32_t positions[MOST_NARROW_ROWS];
    Softmax softmaxes[MOST_NARROW_ROWS];
    for (int row = 0; row < place->rows; row++) {
        Row query = row_of(plan, place, row);
        load_row(queries + row * stride, query.numbers, scoring->q.dtype, scoring->q.shape[3]);
        positions[row] = query.position;
        softmaxes[row] = (Softmax){.best = NO_SCORE, .sums = take_zeros(&scratch, scoring->value_dim)};
    }
    for (Walk walk = walk_of(plan, place); find_tile(&walk, keys);) {
        load_tile(keys, scoring, place->batch_row, kv_head);
        fill_last_vector(keys);
        for (int row = 0; row < place->rows; row += ROWS_AT_ONCE) {
            int count = (int)least(ROWS_AT_ONCE, place->rows - row);
            attend_narrow(scoring, (Rows){queries + row * stride, stride}, positions + row, count, keys,
                          softmaxes + row);
        }
    }
    for (int row = 0; row < place->rows; row++)
        finish_row(plan, place, row, softmaxes[row]);
}

// Transpose the sums of a tile of queries back into rows. `staging` has room for LANES padded values.
static void finish_tile(const Plan *plan, const Place *place, int64_t first, const WideSoftmax *tile, float *staging) {
    const int64_t stride = padded(plan->problem->scoring.value_dim);
    for (int v = 0; v < ROW_VECTORS && first < place->rows; v++, first += LANES) {
        for (int64_t at = 0; at < stride; at += LANES)
            transpose(staging + at, stride, (const float *)&tile->sums[at][v], TILE_ROWS);
        for (int lane = 0; lane < LANES && first + lane < place->rows; lane++) {
            Softmax softmax = {tile->best[v][lane], tile->total[v][lane], staging + lane * stride};
            finish_row(plan, place, first + lane, softmax);
        }
    }
}

static void run_wide(const Plan *plan, const Place *place, int64_t kv_head, KeyTile *keys, float *scratch) {
    const Scoring *scoring = &plan->problem->scoring;
    const int64_t tiles = ceiling_division(place->rows, TILE_ROWS);
    QueryTile queries[MOST_QUERY_TILES];
    WideSoftmax softmaxes[MOST_QUERY_TILES];
    for (int64_t tile = 0; tile < tiles; tile++) {
        Row rows[TILE_ROWS];
        int64_t count = least(TILE_ROWS, place->rows - tile * TILE_ROWS);
        for (int64_t row = 0; row < count; row++)
            rows[row] = row_of(plan, place, tile * TILE_ROWS + row);
        queries[tile] = load_queries(scoring, rows, count, keys->key_scratch, &scratch);
        softmaxes[tile] = (WideSoftmax){.sums = (Columns)take_zeros(&scratch, TILE_ROWS * padded(scoring->value_dim))};
        for (int v = 0; v < ROW_VECTORS; v++)
            softmaxes[tile].best[v] = splat(NO_SCORE);
    }
    for (Walk walk = walk_of(plan, place); find_tile(&walk, keys);) {
        load_tile(keys, scoring, place->batch_row, kv_head);
        if (uses_pairs(scoring))
            pair_tile(keys);
        for (int64_t tile = 0; tile < tiles; tile++)
            attend_wide(scoring, &queries[tile], keys, &softmaxes[tile]);
    }
    for (int64_t tile = 0; tile < tiles; tile++)
        finish_tile(plan, place, tile * TILE_ROWS, &softmaxes[tile], keys->value_scratch);
}

static void attention_task(const void *context, int64_t index, void *memory) {
    const Plan *plan = context;
    const Scoring *scoring = &plan->problem->scoring;
    Place place = place_of(plan, index);
    if (place.rows <= 0)
        return;
    float *scratch = memory;
    KeyTile keys = new_key_tile(scoring, &scratch);
    int64_t kv_head = place.list * scoring->kv_heads / plan->problem->lists;
    if (place.rows <= MOST_NARROW_ROWS)
        run_narrow(plan, &place, kv_head, &keys, scratch);
    else
        run_wide(plan, &place, kv_head, &keys, scratch);
}

// Join the splits of one list, in their order.
static void merge_task(const void *context, int64_t index, void *memory) {
    const Plan *plan = context;
    const int64_t value_dim = plan->problem->scoring.value_dim;
    Place place = place_of(plan, index * plan->splits);
    for (int64_t row = 0; row < place.rows; row++) {
        float *scratch = memory;
        Softmax softmax = {.best = NO_SCORE, .sums = take_zeros(&scratch, value_dim)};
        for (place.split = 0; place.split < plan->splits; place.split++) {
            const float *partial = partial_of(plan, &place, row);
            join(&softmax, value_dim, partial[value_dim], partial[value_dim + 1], partial, 1);
        }
        write_result(plan, &place, row, softmax);
    }
}

static Plan plan_of(const Attention *problem) {
    const Scoring *scoring = &problem->scoring;
    const int64_t queries = scoring->q.shape[2];
    Plan plan = {.problem = problem, .heads = scoring->q.shape[1] / problem->lists, .splits = 1};
    plan.blocks = problem->listed ? problem->starts.shape[2] : 1;
    plan.block_rows = plan.heads * (problem->listed ? least(problem->block_rows, queries) : queries);
    plan.parts = ceiling_division(plan.block_rows, TASK_ROWS);
    if (problem->listed || plan.parts > 1)
        return plan;
    Walk all = walk_between(scoring, 0, scoring->offset - scoring->window + 1, scoring->offset + queries);
    int64_t keys = most(all.high - all.low, 1);
    int64_t wanted_splits = ceiling_division(WANTED_TASKS, scoring->q.shape[0] * problem->lists);
    plan.split_keys = most(FEWEST_SPLIT_KEYS, ceiling_division(keys, wanted_splits * BLOCK) * BLOCK);
    plan.splits = ceiling_division(keys, plan.split_keys);
    return plan;
}

static bool attend(const Attention *problem) {
    const Scoring *scoring = &problem->scoring;
    if (scoring->q.shape[0] == 0 || scoring->q.shape[2] == 0)
        return true;
    Plan plan = plan_of(problem);
    int64_t lists = scoring->q.shape[0] * problem->lists;
    int64_t tasks = lists * plan.blocks * plan.parts * plan.splits;
    int64_t tiles = ceiling_division(least(plan.block_rows, TASK_ROWS), TILE_ROWS);
    int64_t tile_floats = query_tile_floats(scoring) + TILE_ROWS * padded(scoring->value_dim);
    int64_t scratch_bytes = 4 * (key_tile_floats(scoring) + tiles * tile_floats);
    if (plan.splits == 1)
        return run_tasks(attention_task, &plan, tasks, scratch_bytes);
    plan.partials = allocate(4 * tasks * plan.block_rows * (scoring->value_dim + 2));
    bool succeeded = plan.partials != NULL && run_tasks(attention_task, &plan, tasks, scratch_bytes) &&
                     run_tasks(merge_task, &plan, lists, 4 * padded(scoring->value_dim));
    free(plan.partials);
    return succeeded;
}
