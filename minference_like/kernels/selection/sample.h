// Choosing the probes of each query block, and summarising its queries. `sample` in reference.py defines it.
#pragma once

#include "../vector/rows.h"

// The queries of one head in one block.
typedef struct {
    int64_t batch_row;
    int64_t head;
    int64_t first; // Counted from the chunk's first query.
    int64_t count;
} QueryBlock;

static void mean_query(float *mean, const Tensor *q, QueryBlock block, float *row) {
    const int64_t head_dim = q->shape[3];
    memset(mean, 0, (size_t)padded(head_dim) * sizeof(float));
    for (int64_t i = 0; i < block.count; i++) {
        load_row(row, address(q, block.batch_row, block.head, block.first + i), q->dtype, head_dim);
        for (int64_t at = 0; at < head_dim; at += LANES)
            store(mean + at, load(mean + at) + load(row + at));
    }
    for (int64_t at = 0; at < head_dim; at += LANES)
        store(mean + at, load(mean + at) / (float)block.count);
}

// Which query of the block lies far from the others, or -1 if none does.
static int64_t find_outlier(const Sampling *problem, QueryBlock block, const float *mean, float *row) {
    const Tensor *q = &problem->q;
    int64_t farthest = 0;
    float largest = 0;
    float total = 0;
    for (int64_t i = 0; i < block.count; i++) {
        load_row(row, address(q, block.batch_row, block.head, block.first + i), q->dtype, q->shape[3]);
        Vector squares = splat(0);
        for (int64_t at = 0; at < q->shape[3]; at += LANES) {
            Vector difference = load(row + at) - load(mean + at);
            squares += difference * difference;
        }
        float distance = sum_of_lanes(squares);
        total += distance;
        if (distance > largest) {
            largest = distance;
            farthest = i;
        }
    }
    return largest * (float)block.count > problem->outlier_factor * total ? farthest : -1;
}

static void sample_task(const void *context, int64_t index, void *memory) {
    const Sampling *problem = context;
    const Tensor *q = &problem->q;
    const int64_t kv_heads = problem->positions.shape[1];
    const int64_t blocks = problem->positions.shape[2];
    const int64_t group = problem->positions.shape[3];
    const int64_t probes = problem->positions.shape[4];
    const int64_t head_dim = q->shape[3];
    const int64_t number = index / q->shape[1] % blocks;
    const int64_t start = number * BLOCK - problem->offset % BLOCK;
    QueryBlock block = {
        .batch_row = index / q->shape[1] / blocks, .head = index % q->shape[1], .first = most(start, 0)};
    block.count = least(start + BLOCK, q->shape[2]) - block.first;

    float *scratch = memory;
    float *mean = take_floats(&scratch, head_dim);
    float *row = take_floats(&scratch, head_dim);
    mean_query(mean, q, block, row);
    int64_t outlier = find_outlier(problem, block, mean, row);
    int64_t replaced = outlier < 0 ? -1 : outlier * probes / block.count;
    *(int32_t *)address(&problem->outliers, block.batch_row, block.head, number) = (int32_t)replaced;

    const int64_t kv_head = block.head / group;
    const int64_t member = block.head % group;
    int32_t *positions = address4(&problem->positions, block.batch_row, kv_head, number, member);
    for (int64_t probe = 0; probe < probes; probe++) {
        int64_t turn = 1 + (probe * group + member) * kv_heads + kv_head;
        int64_t spaced = (turn * block.count - 1) / (probes * group * kv_heads);
        positions[probe] = (int32_t)(problem->offset + block.first + (probe == replaced ? outlier : spaced));
    }

    const Dtype dtype = problem->summary.dtype;
    char *summary = address(&problem->summary, block.batch_row, block.head, number);
    for (int64_t at = 0; at < head_dim; at += LANES)
        store(row + at, larger(load(mean + at), -load(mean + at)));
    store_row(summary, dtype, row, head_dim, problem->spread_scale);
    store_row(summary + head_dim * itemsize_of(dtype), dtype, mean, head_dim, problem->mean_scale);
}

static bool sample(const Sampling *problem) {
    const int64_t *shape = problem->outliers.shape;
    return run_tasks(sample_task, problem, shape[0] * shape[1] * shape[2], 4 * 2 * padded(problem->q.shape[3]));
}
