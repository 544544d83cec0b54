// From the scores of key blocks to their levels. `normalise` and `rank` in reference.py define it.
// Here the lanes are key blocks.
#pragma once

#include "../vector/rows.h"

// One row of scores, of which only those under a mask count. The others may never have been written.
typedef struct {
    const float *scores;
    const bool *mask;
    int64_t count;
} MaskedRow;

INLINE Vector load_masked(MaskedRow row, int64_t at) {
    Vector spare;
    Words mask = load_bytes(whole_vector_at((const char *)(row.mask + at), row.count - at, LANES, &spare));
    return where(mask != 0, load_numbers((const char *)(row.scores + at), FLOAT32, row.count - at), splat(-INFINITY));
}

INLINE Vector exponential(Vector x) { return power_of_two(x * LOG2_E); }

static float log_sum_exp(MaskedRow row, float no_key) {
    Vector highest = splat(no_key);
    for (int64_t at = 0; at < row.count; at += LANES)
        highest = larger(highest, load_masked(row, at));
    float best = largest_lane(highest);
    Vector total = splat(0);
    for (int64_t at = 0; at < row.count; at += LANES)
        total += exponential(load_masked(row, at) - best);
    return fmaxf(best + logf(sum_of_lanes(total)), no_key);
}

INLINE Vector squared_shares(MaskedRow row, int64_t at, float norm) {
    return exponential(2 * (load_masked(row, at) - norm));
}

// One head in one query block.
typedef struct {
    int64_t batch_row;
    int64_t head;
    int64_t block;
} HeadBlock;

static float *of_head(const Tensor *tensor, HeadBlock place) {
    return address(tensor, place.batch_row, place.head, place.block);
}

// For the table and the norms of the probes, which are laid out by KV head.
static char *of_probes(const Tensor *tensor, HeadBlock place) {
    const int64_t group = tensor->shape[3];
    return address4(tensor, place.batch_row, place.head / group, place.block, place.head % group);
}

static MaskedRow probe_row(const BlockScores *scores, HeadBlock place, int64_t probe, const Tensor *mask) {
    const void *row = of_probes(&scores->table, place) + probe * scores->table.stride[4];
    return (MaskedRow){row, address(mask, place.block, 0, 0), mask->shape[1]};
}

static MaskedRow guess_row(const BlockScores *scores, HeadBlock place) {
    return (MaskedRow){of_head(&scores->guesses, place), address(&scores->far, place.block, 0, 0),
                       scores->far.shape[1]};
}

static void normalise_task(const void *context, int64_t index, void *scratch) {
    (void)scratch;
    const Normalising *problem = context;
    const BlockScores *scores = &problem->scores;
    const int64_t heads = scores->guesses.shape[1];
    const int64_t blocks = scores->guesses.shape[2];
    const int64_t probes = scores->table.shape[4];
    const HeadBlock place = {index / blocks / heads, index / blocks % heads, index % blocks};
    const int32_t outlier = *(const int32_t *)address(&problem->outliers, place.batch_row, place.head, place.block);
    float *norms = (void *)of_probes(&scores->probe_norms, place);
    float total = 0;
    float without_outlier = 0;
    for (int64_t probe = 0; probe < probes; probe++) {
        norms[probe] = log_sum_exp(probe_row(scores, place, probe, &scores->seen), problem->no_key);
        MaskedRow far = probe_row(scores, place, probe, &scores->far);
        Vector squares = splat(0);
        for (int64_t at = 0; at < far.count; at += LANES)
            squares += squared_shares(far, at, norms[probe]);
        total += sum_of_lanes(squares);
        without_outlier += probe == outlier ? 0 : sum_of_lanes(squares);
    }
    *of_head(&scores->guess_norms, place) = log_sum_exp(guess_row(scores, place), problem->no_key);
    *of_head(&scores->totals, place) = total / (float)probes;
    *of_head(&scores->sharpness, place) = without_outlier / (float)probes;
}

static bool normalise(const Normalising *problem) {
    const int64_t *shape = problem->scores.guesses.shape;
    return run_tasks(normalise_task, problem, shape[0] * shape[1] * shape[2], 0);
}

// The mean squared share that a head's probes give each far block.
static void average_probes(float *probed, const BlockScores *scores, HeadBlock place) {
    const int64_t probes = scores->table.shape[4];
    const float *norms = (void *)of_probes(&scores->probe_norms, place);
    memset(probed, 0, (size_t)padded(scores->far.shape[1]) * sizeof(float));
    for (int64_t probe = 0; probe < probes; probe++) {
        MaskedRow far = probe_row(scores, place, probe, &scores->far);
        for (int64_t at = 0; at < far.count; at += LANES)
            store(probed + at, load(probed + at) + squared_shares(far, at, norms[probe]) * (1 / (float)probes));
    }
}

// Add one head's mass of each block, times `weight`. `hits` is the share of the whole layer's probes.
static void add_mass(float *mass, const Ranking *problem, HeadBlock place, const float *probed, const float *hits,
                     float weight) {
    const BlockScores *scores = &problem->scores;
    const MaskedRow guesses = guess_row(scores, place);
    const float norm = *of_head(&scores->guess_norms, place);
    const float sharpness = *of_head(&scores->sharpness, place);
    for (int64_t at = 0; at < guesses.count; at += LANES) {
        Vector guessed = exponential(load_masked(guesses, at) - norm);
        Vector estimate = problem->shared_weight * load(hits + at) + problem->guessed_weight * guessed;
        store(mass + at,
              load(mass + at) + weight * (problem->probed_weight * load(probed + at) + sharpness * estimate));
    }
}

static void write_levels(int16_t *levels, const Ranking *problem, int64_t block, const float *mass) {
    const bool *seen = address(&problem->scores.seen, block, 0, 0);
    const bool *far = address(&problem->scores.far, block, 0, 0);
    const int64_t count = problem->scores.far.shape[1];
    int64_t seen_count = 0;
    for (int64_t i = 0; i < count; i++)
        seen_count += seen[i];
    const float even = problem->even_level + problem->levels_per_octave * log2f((float)seen_count);
    for (int64_t i = 0; i < count; i++) {
        if (!far[i]) {
            levels[i] = seen[i] ? problem->forced_level : UNSEEN;
            continue;
        }
        float level = even + problem->levels_per_octave / 2 * log2f(mass[i]);
        levels[i] = level > 0 ? (int16_t)least((int64_t)fminf(level, INT16_MAX), problem->forced_level - 1) : 0;
    }
}

static void rank_task(const void *context, int64_t index, void *memory) {
    const Ranking *problem = context;
    const BlockScores *scores = &problem->scores;
    const int64_t heads = scores->guesses.shape[1];
    const int64_t blocks = scores->guesses.shape[2];
    const int64_t floats = padded(scores->guesses.shape[3]);
    const int64_t sharing = heads / problem->levels.shape[1];
    HeadBlock place = {.batch_row = index / blocks, .block = index % blocks};

    float *scratch = memory;
    float *probed = take_floats(&scratch, heads * floats);
    float *hits = take_zeros(&scratch, floats);
    float *mass = take_floats(&scratch, floats);
    float total = 0;
    for (place.head = 0; place.head < heads; place.head++) {
        average_probes(probed + place.head * floats, scores, place);
        total += *of_head(&scores->totals, place);
        for (int64_t at = 0; at < floats; at += LANES)
            store(hits + at, load(hits + at) + load(probed + place.head * floats + at));
    }
    for (int64_t at = 0; at < floats; at += LANES)
        store(hits + at, load(hits + at) / fmaxf(total, problem->tiny));

    for (int64_t list = 0; list < problem->levels.shape[1]; list++) {
        memset(mass, 0, (size_t)floats * sizeof(float));
        for (place.head = list * sharing; place.head < (list + 1) * sharing; place.head++)
            add_mass(mass, problem, place, probed + place.head * floats, hits, 1 / (float)sharing);
        write_levels(address(&problem->levels, place.batch_row, list, place.block), problem, place.block, mass);
    }
}

static bool rank(const Ranking *problem) {
    const int64_t *shape = problem->scores.guesses.shape;
    return run_tasks(rank_task, problem, shape[0] * shape[2], 4 * (shape[1] + 2) * padded(shape[3]));
}
