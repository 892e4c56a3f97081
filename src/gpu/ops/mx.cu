#include "ops/mx.h"

#include "gpu/engines.cuh"
#include "gpu/mx/quantize.cuh"

RL_IMPLEMENT(rl::gpu::Device, mx_quantize);
RL_IMPLEMENT(rl::gpu::Device, mx_dequantize);
RL_IMPLEMENT(rl::gpu::Device, mx_tensor_scale);
