// The map and rows engines of the GPU.
#pragma once

#include "gpu/map.cuh"
#include "gpu/rows.cuh"
#include "ops/copy.h"
#include "ops/entry.h"

extern template void rl::copy(rl::gpu::Device&, const Tensor&, const Tensor&);
