#include "ops/softmax.h"

#include "gpu/engines.cuh"

RL_IMPLEMENT(rl::gpu::Device, softmax);
RL_IMPLEMENT(rl::gpu::Device, softmax_backward);
RL_IMPLEMENT(rl::gpu::Device, log_softmax);
RL_IMPLEMENT(rl::gpu::Device, log_softmax_backward);
