#include "gpu/engines.cuh"
#include "gpu/sparse/engines.cuh"
#include "ops/scatter.h"
#include "ops/spmm.h"

RL_IMPLEMENT(rl::gpu::Device, scatter_add);
RL_IMPLEMENT(rl::gpu::Device, scatter_add_backward);
RL_IMPLEMENT(rl::gpu::Device, index_add);
RL_IMPLEMENT(rl::gpu::Device, index_add_backward);
RL_IMPLEMENT(rl::gpu::Device, spmm);
RL_IMPLEMENT(rl::gpu::Device, spmm_backward);
