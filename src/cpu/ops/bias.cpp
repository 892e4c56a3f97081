#include "ops/bias.h"

#include "cpu/engines.h"

RL_IMPLEMENT(rl::cpu::Device, bias_add);
RL_IMPLEMENT(rl::cpu::Device, bias_add_backward);
