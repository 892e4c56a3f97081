#include "ops/mx.h"

#include "cpu/mx/quantize.h"
#include "ops/entry.h"

RL_IMPLEMENT(rl::cpu::Device, mx_quantize);
RL_IMPLEMENT(rl::cpu::Device, mx_dequantize);
RL_IMPLEMENT(rl::cpu::Device, mx_tensor_scale);
