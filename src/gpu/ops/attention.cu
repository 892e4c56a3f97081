#include "ops/attention.h"

#include "gpu/attention/attend.cuh"
#include "gpu/engines.cuh"

RL_IMPLEMENT(rl::gpu::Device, attention);
RL_IMPLEMENT(rl::gpu::Device, attention_backward);
