// All kernels, from one source. The file of each instruction set includes this last, and names the table KERNELS.
#pragma once

#include "../attention/vector_kernel.h"
#include "../decode/vector_kernel.h"
#include "../selection/vector_kernel.h"

const Kernels KERNELS = {.attend = attend, .score_probes = score_probes, .score_rough_keys = score_rough_keys};
