// Listing the key blocks of the highest levels, as far as a query block's room goes. `choose` in reference.py
// defines it. Levels are small whole numbers, so counting them finds the cut without sorting.
#include <string.h>

#include "../vector/problems.h"

// One query block of the lists that share their room.
typedef struct {
    int64_t batch_row;
    int64_t first_list;
    int64_t block;
} Pool;

// All blocks above this level are read, and the first `ties` of those at it.
typedef struct {
    int64_t level;
    int64_t ties;
} Threshold;

static Threshold find_threshold(const Cut *problem, Pool pool, int64_t *histogram) {
    memset(histogram, 0, (size_t)(problem->forced_level + 1) * sizeof *histogram);
    for (int64_t list = pool.first_list; list < pool.first_list + problem->sharing; list++) {
        const int16_t *levels = address(&problem->levels, pool.batch_row, list, pool.block);
        for (int64_t key_block = 0; key_block < problem->levels.shape[3]; key_block++)
            if (levels[key_block] > UNSEEN)
                histogram[least(levels[key_block], problem->forced_level)]++;
    }
    int64_t room = most(0, *(const int64_t *)address(&problem->rooms, pool.block, 0, 0));
    int64_t level = problem->forced_level;
    for (; level > problem->lowest_level && histogram[level] <= room; level--)
        room -= histogram[level];
    return (Threshold){.level = level, .ties = room};
}

static void write_list(const Cut *problem, Pool pool, int64_t list, Threshold *threshold) {
    const int16_t *levels = address(&problem->levels, pool.batch_row, list, pool.block);
    int32_t *starts = address(&problem->starts, pool.batch_row, list, pool.block);
    bool *skipped = address(&problem->skipped, pool.batch_row, list, pool.block);
    const int64_t entries = problem->starts.shape[3];
    int64_t count = 0;
    for (int64_t key_block = 0; key_block < problem->levels.shape[3]; key_block++) {
        int64_t level = levels[key_block];
        bool wins_tie = level == threshold->level && threshold->ties-- > 0;
        bool is_read = level > threshold->level || wins_tie || level == problem->forced_level;
        if (is_read && count < entries)
            starts[count] = (int32_t)(key_block * BLOCK);
        count += is_read;
        skipped[key_block] = level > UNSEEN && !is_read;
    }
    for (int64_t entry = count; entry < entries; entry++)
        starts[entry] = END;
    *(int64_t *)address(&problem->counts, pool.batch_row, list, pool.block) = count;
}

static void cut_task(const void *context, int64_t index, void *scratch) {
    const Cut *problem = context;
    const int64_t lists = problem->levels.shape[1];
    const int64_t blocks = problem->levels.shape[2];
    int64_t first_list = index / blocks * problem->sharing; // Counted over all rows of the batch.
    Pool pool = {.batch_row = first_list / lists, .first_list = first_list % lists, .block = index % blocks};
    Threshold threshold = find_threshold(problem, pool, scratch);
    for (int64_t list = pool.first_list; list < pool.first_list + problem->sharing; list++)
        write_list(problem, pool, list, &threshold);
}

bool cut_lists(const Cut *problem) {
    const int64_t *shape = problem->levels.shape;
    int64_t pools = shape[0] * (shape[1] / problem->sharing) * shape[2];
    return run_tasks(cut_task, problem, pools, (problem->forced_level + 1) * (int64_t)sizeof(int64_t));
}
