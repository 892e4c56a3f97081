#include "ops/copy.h"

#include "gpu/engines.cuh"

template void rl::copy(rl::gpu::Device&, const Tensor&, const Tensor&);
