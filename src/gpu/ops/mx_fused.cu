#include "ops/mx_fused.h"

#include "gpu/engines.cuh"
#include "gpu/mx/fused.cuh"
#include "gpu/mx/quantize.cuh"

RL_IMPLEMENT(rl::gpu::Device, rms_norm_mx);
RL_IMPLEMENT(rl::gpu::Device, swiglu_mx);
