#include "ops/topk.h"

#include "cpu/tokens.h"
#include "cpu/topk/selection.h"

RL_IMPLEMENT(rl::cpu::Device, topk);
RL_IMPLEMENT(rl::cpu::Device, topk_backward);
