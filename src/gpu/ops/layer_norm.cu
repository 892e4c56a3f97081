#include "ops/layer_norm.h"

#include "gpu/engines.cuh"

RL_IMPLEMENT(rl::gpu::Device, layer_norm);
RL_IMPLEMENT(rl::gpu::Device, layer_norm_backward);
