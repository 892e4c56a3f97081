#include "ops/norm_fn.h"

#include "gpu/tokens.cuh"

RL_IMPLEMENT(rl::gpu::Device, norm_fn);
RL_IMPLEMENT(rl::gpu::Device, norm_fn_backward);
