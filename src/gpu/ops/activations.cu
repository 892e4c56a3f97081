#include "ops/activations.h"

#include "gpu/engines.cuh"

RL_IMPLEMENT(rl::gpu::Device, silu);
RL_IMPLEMENT(rl::gpu::Device, silu_backward);
RL_IMPLEMENT(rl::gpu::Device, gelu);
RL_IMPLEMENT(rl::gpu::Device, gelu_backward);
RL_IMPLEMENT(rl::gpu::Device, swiglu);
RL_IMPLEMENT(rl::gpu::Device, swiglu_backward);
RL_IMPLEMENT(rl::gpu::Device, geglu);
RL_IMPLEMENT(rl::gpu::Device, geglu_backward);
