#include "cpu/engines.h"
#include "cpu/sparse/engines.h"
#include "ops/scatter.h"
#include "ops/spmm.h"

RL_IMPLEMENT(rl::cpu::Device, scatter_add);
RL_IMPLEMENT(rl::cpu::Device, scatter_add_backward);
RL_IMPLEMENT(rl::cpu::Device, index_add);
RL_IMPLEMENT(rl::cpu::Device, index_add_backward);
RL_IMPLEMENT(rl::cpu::Device, spmm);
RL_IMPLEMENT(rl::cpu::Device, spmm_backward);
