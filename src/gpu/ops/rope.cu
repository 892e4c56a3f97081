#include "ops/rope.h"

#include "gpu/engines.cuh"

RL_IMPLEMENT(rl::gpu::Device, rope);
RL_IMPLEMENT(rl::gpu::Device, rope_backward);
