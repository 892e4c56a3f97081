#include "ops/group_norm.h"

#include "gpu/engines.cuh"
#include "gpu/groups.cuh"

RL_IMPLEMENT(rl::gpu::Device, group_norm);
RL_IMPLEMENT(rl::gpu::Device, group_norm_backward);
