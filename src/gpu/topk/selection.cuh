// The GPU's schedules for top-k.
#pragma once

#include "gpu/device.cuh"
#include "math/ordered.h"

namespace rl::gpu {

int64_t count_parts(const Device& device, const Selection& selection);
void run_selection(Device& device, const Selection& selection);
void run_placement(Device& device, const Placement& placement);

// The schedule of run_selection for any k.
void select_in_grid(Device& device, const Selection& selection);

}  // namespace rl::gpu
