#include "ops/norm_fn.h"

#include "cpu/tokens.h"

RL_IMPLEMENT(rl::cpu::Device, norm_fn);
RL_IMPLEMENT(rl::cpu::Device, norm_fn_backward);
