#include "ops/fft.h"

#include "gpu/fft/transform.cuh"
#include "ops/entry.h"

RL_IMPLEMENT(rl::gpu::Device, fft);
RL_IMPLEMENT(rl::gpu::Device, fftn);
RL_IMPLEMENT(rl::gpu::Device, fftn_backward);
RL_IMPLEMENT(rl::gpu::Device, ifft);
RL_IMPLEMENT(rl::gpu::Device, ifftn);
RL_IMPLEMENT(rl::gpu::Device, ifftn_backward);
RL_IMPLEMENT(rl::gpu::Device, irfft);
RL_IMPLEMENT(rl::gpu::Device, irfftn);
RL_IMPLEMENT(rl::gpu::Device, irfftn_backward);
RL_IMPLEMENT(rl::gpu::Device, rfft);
RL_IMPLEMENT(rl::gpu::Device, rfftn);
RL_IMPLEMENT(rl::gpu::Device, rfftn_backward);
