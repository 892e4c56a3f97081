#include "ops/dropout.h"

#include "cpu/engines.h"

RL_IMPLEMENT(rl::cpu::Device, dropout);
