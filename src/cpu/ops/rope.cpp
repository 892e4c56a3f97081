#include "ops/rope.h"

#include "cpu/engines.h"

RL_IMPLEMENT(rl::cpu::Device, rope);
RL_IMPLEMENT(rl::cpu::Device, rope_backward);
