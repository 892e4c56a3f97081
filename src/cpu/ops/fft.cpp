#include "ops/fft.h"

#include "cpu/fft/transform.h"
#include "ops/entry.h"

RL_IMPLEMENT(rl::cpu::Device, fft);
RL_IMPLEMENT(rl::cpu::Device, fftn);
RL_IMPLEMENT(rl::cpu::Device, fftn_backward);
RL_IMPLEMENT(rl::cpu::Device, ifft);
RL_IMPLEMENT(rl::cpu::Device, ifftn);
RL_IMPLEMENT(rl::cpu::Device, ifftn_backward);
RL_IMPLEMENT(rl::cpu::Device, irfft);
RL_IMPLEMENT(rl::cpu::Device, irfftn);
RL_IMPLEMENT(rl::cpu::Device, irfftn_backward);
RL_IMPLEMENT(rl::cpu::Device, rfft);
RL_IMPLEMENT(rl::cpu::Device, rfftn);
RL_IMPLEMENT(rl::cpu::Device, rfftn_backward);
