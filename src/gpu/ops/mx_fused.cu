#include "ops/mx_fused.h"

#include "gpu/engines.cuh"
#include "gpu/mx.cuh"
#include "gpu/mx_sink.cuh"

RL_IMPLEMENT(rl::gpu::Device, rms_norm_mx);
RL_IMPLEMENT(rl::gpu::Device, swiglu_mx);
