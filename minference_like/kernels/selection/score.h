// Scoring probes against every key, and keeping only the best score of each block. `score` in reference.py defines it.
// The probes of one KV head are numbered as rows, in the order of their tensor.
#pragma once

#include "../attention/wide.h"

typedef struct {
    Row row;
    float *scores; // Its row of the table.
} Probe;

static int64_t probes_of_a_kv_head(const Probing *problem) {
    const int64_t *shape = problem->positions.shape;
    return shape[2] * shape[3] * shape[4];
}

static Probe probe_at(const Probing *problem, int64_t batch_row, int64_t kv_head, int64_t row) {
    const Scoring *scoring = &problem->scoring;
    const int64_t group = problem->positions.shape[3];
    const int64_t probes = problem->positions.shape[4];
    int64_t block = row / (group * probes);
    int64_t member = row / probes % group;
    int64_t probe = row % probes;
    int32_t position = ((const int32_t *)address4(&problem->positions, batch_row, kv_head, block, member))[probe];
    char *scores =
        (char *)address4(&problem->table, batch_row, kv_head, block, member) + probe * problem->table.stride[4];
    const void *numbers = address(&scoring->q, batch_row, kv_head * group + member, position - scoring->offset);
    return (Probe){{numbers, position}, (float *)scores};
}

// This many probes share each load of the keys. More would leave too few tasks for many cores.
enum { PROBE_TASK_ROWS = 128 };

static void probe_task(const void *context, int64_t index, void *memory) {
    const Probing *problem = context;
    const Scoring *scoring = &problem->scoring;
    const int64_t parts = ceiling_division(probes_of_a_kv_head(problem), PROBE_TASK_ROWS);
    const int64_t first = (parts - 1 - index % parts) * PROBE_TASK_ROWS; // The latest take longest, so they go first.
    const int64_t kv_head = index / parts % scoring->kv_heads;
    const int64_t batch_row = index / parts / scoring->kv_heads;
    const int64_t count = least(PROBE_TASK_ROWS, probes_of_a_kv_head(problem) - first);

    Row rows[PROBE_TASK_ROWS];
    float *table_rows[PROBE_TASK_ROWS];
    int64_t last_position = 0;
    for (int64_t row = 0; row < count; row++) {
        Probe probe = probe_at(problem, batch_row, kv_head, first + row);
        rows[row] = probe.row;
        table_rows[row] = probe.scores;
        last_position = most(last_position, probe.row.position);
    }
    float *scratch = memory;
    KeyTile keys = new_key_tile(scoring, &scratch);
    QueryTile queries[PROBE_TASK_ROWS / TILE_ROWS];
    for (int64_t at = 0; at < count; at += TILE_ROWS)
        queries[at / TILE_ROWS] =
            load_queries(scoring, rows + at, least(TILE_ROWS, count - at), keys.key_scratch, &scratch);

    const Walk all = walk_between(scoring, batch_row, 0, last_position + 1);
    for (int64_t start = all.low; start < all.high; start += BLOCK) {
        Walk walk = walk_between(scoring, batch_row, start, start + BLOCK);
        find_tile(&walk, &keys); // A block of padding gives a tile without keys.
        load_tile(&keys, scoring, batch_row, kv_head);
        if (uses_pairs(scoring))
            pair_tile(&keys);
        for (int64_t at = 0; at < count; at += TILE_ROWS) {
            Vector scores[BLOCK][ROW_VECTORS];
            Vector best[ROW_VECTORS];
            for (int v = 0; v < ROW_VECTORS; v++)
                best[v] = splat(-INFINITY);
            score_tile(scoring, &queries[at / TILE_ROWS], &keys, scores, best);
            for (int64_t row = 0; row < least(TILE_ROWS, count - at); row++)
                table_rows[at + row][start / BLOCK] = best[row / LANES][row % LANES] * LN_2;
        }
    }
}

static bool score_probes(const Probing *problem) {
    const Scoring *scoring = &problem->scoring;
    int64_t parts = ceiling_division(probes_of_a_kv_head(problem), PROBE_TASK_ROWS);
    int64_t floats = key_tile_floats(scoring) + PROBE_TASK_ROWS / TILE_ROWS * query_tile_floats(scoring);
    return run_tasks(probe_task, problem, scoring->q.shape[0] * scoring->kv_heads * parts, 4 * floats);
}
