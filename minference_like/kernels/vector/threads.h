// The one function of PyTorch that the extension calls.
#pragma once

#include <stdint.h>

// `torch_parallel_for`, of PyTorch's stable C interface. It runs `body` on PyTorch's own threads, whose number
// `torch.set_num_threads` sets. A pool of our own would compete with them, since they spin after every op.
typedef int32_t (*ParallelFor)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void *),
                               void *context);

extern ParallelFor parallel_for;
