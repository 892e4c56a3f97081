#include "ops/group_norm.h"

#include "cpu/engines.h"
#include "cpu/groups.h"

RL_IMPLEMENT(rl::cpu::Device, group_norm);
RL_IMPLEMENT(rl::cpu::Device, group_norm_backward);
