#include "ops/activations.h"

#include "cpu/engines.h"

RL_IMPLEMENT(rl::cpu::Device, silu);
RL_IMPLEMENT(rl::cpu::Device, silu_backward);
RL_IMPLEMENT(rl::cpu::Device, gelu);
RL_IMPLEMENT(rl::cpu::Device, gelu_backward);
RL_IMPLEMENT(rl::cpu::Device, swiglu);
RL_IMPLEMENT(rl::cpu::Device, swiglu_backward);
RL_IMPLEMENT(rl::cpu::Device, geglu);
RL_IMPLEMENT(rl::cpu::Device, geglu_backward);
