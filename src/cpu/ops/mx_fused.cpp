#include "ops/mx_fused.h"

#include "cpu/engines.h"
#include "cpu/mx/quantize.h"

RL_IMPLEMENT(rl::cpu::Device, rms_norm_mx);
RL_IMPLEMENT(rl::cpu::Device, swiglu_mx);
