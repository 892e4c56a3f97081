#include "cpu/engines.h"
#include "cpu/linear_gelu/product.h"
#include "ops/entry.h"
#include "ops/linear.h"

extern template void rl::copy(rl::cpu::Device&, const Tensor&, const Tensor&);
extern template void rl::bias_add_backward(rl::cpu::Device&, Tensor, Tensor, Tensor, int32_t, rl_activation, Tensor,
                                           Tensor);

RL_IMPLEMENT(rl::cpu::Device, linear);
RL_IMPLEMENT(rl::cpu::Device, linear_gelu);
RL_IMPLEMENT(rl::cpu::Device, linear_gelu_backward);
RL_IMPLEMENT(rl::cpu::Device, linear_scale_sums);
