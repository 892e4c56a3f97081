#include "ops/layer_norm.h"

#include "cpu/engines.h"

RL_IMPLEMENT(rl::cpu::Device, layer_norm);
RL_IMPLEMENT(rl::cpu::Device, layer_norm_backward);
