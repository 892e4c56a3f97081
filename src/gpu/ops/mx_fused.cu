#include "ops/mx_fused.h"

#include "gpu/engines.cuh"
#include "gpu/mx/quantize.cuh"
#include "gpu/mx/sink.cuh"

RL_IMPLEMENT(rl::gpu::Device, rms_norm_mx);
RL_IMPLEMENT(rl::gpu::Device, swiglu_mx);
