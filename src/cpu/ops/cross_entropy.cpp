#include "ops/cross_entropy.h"

#include "cpu/engines.h"

RL_IMPLEMENT(rl::cpu::Device, cross_entropy);
RL_IMPLEMENT(rl::cpu::Device, cross_entropy_backward);
