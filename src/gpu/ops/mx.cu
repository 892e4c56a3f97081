#include "ops/mx.h"

#include "gpu/mx/quantize.cuh"
#include "ops/entry.h"

RL_IMPLEMENT(rl::gpu::Device, mx_quantize);
RL_IMPLEMENT(rl::gpu::Device, mx_dequantize);
RL_IMPLEMENT(rl::gpu::Device, mx_tensor_scale);
