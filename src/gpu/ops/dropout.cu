#include "ops/dropout.h"

#include "gpu/engines.cuh"

RL_IMPLEMENT(rl::gpu::Device, dropout);
