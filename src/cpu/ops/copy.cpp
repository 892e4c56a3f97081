#include "ops/copy.h"

#include "cpu/engines.h"

template void rl::copy(rl::cpu::Device&, const Tensor&, const Tensor&);
