// All kernels, from one source. The file of each instruction set includes this last, and names the table KERNELS.
#pragma once

#include "../attention/vector_kernel.h"
#include "../decode/vector_kernel.h"
#include "../selection/rank.h"
#include "../selection/sample.h"
#include "../selection/score.h"

const Kernels KERNELS = {
    .attend = attend,
    .sample = sample,
    .score_probes = score_probes,
    .normalise = normalise,
    .rank = rank,
    .score_rough_keys = score_rough_keys,
};
