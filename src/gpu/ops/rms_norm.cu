#include "ops/rms_norm.h"

#include "gpu/engines.cuh"

RL_IMPLEMENT(rl::gpu::Device, rms_norm);
RL_IMPLEMENT(rl::gpu::Device, add_rms_norm);
RL_IMPLEMENT(rl::gpu::Device, rms_norm_backward);
