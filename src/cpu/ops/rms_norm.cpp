#include "ops/rms_norm.h"

#include "cpu/engines.h"

RL_IMPLEMENT(rl::cpu::Device, rms_norm);
RL_IMPLEMENT(rl::cpu::Device, add_rms_norm);
RL_IMPLEMENT(rl::cpu::Device, rms_norm_backward);
