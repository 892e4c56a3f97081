#include "ops/topk.h"

#include "gpu/tokens.cuh"
#include "gpu/topk/selection.cuh"

RL_IMPLEMENT(rl::gpu::Device, topk);
RL_IMPLEMENT(rl::gpu::Device, topk_backward);
