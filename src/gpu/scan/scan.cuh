// The GPU's scan: one kernel, which reads and writes each element once.
#pragma once

#include "gpu/device.cuh"
#include "math/ordered.h"

namespace rl::gpu {

void run_scan(Device& device, const Scan& scan);

}  // namespace rl::gpu
