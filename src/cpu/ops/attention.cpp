#include "ops/attention.h"

#include "cpu/attention/attend.h"
#include "cpu/engines.h"

RL_IMPLEMENT(rl::cpu::Device, attention);
RL_IMPLEMENT(rl::cpu::Device, attention_backward);
