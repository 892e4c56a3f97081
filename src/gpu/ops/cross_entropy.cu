#include "ops/cross_entropy.h"

#include "gpu/engines.cuh"

RL_IMPLEMENT(rl::gpu::Device, cross_entropy);
RL_IMPLEMENT(rl::gpu::Device, cross_entropy_backward);
