#include "ops/scan.h"

#include "gpu/scan/scan.cuh"
#include "ops/entry.h"

RL_IMPLEMENT(rl::gpu::Device, cumsum);
