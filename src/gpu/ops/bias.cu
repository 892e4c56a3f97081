#include "ops/bias.h"

#include "gpu/engines.cuh"

RL_IMPLEMENT(rl::gpu::Device, bias_add);
RL_IMPLEMENT(rl::gpu::Device, bias_add_backward);
