// The CPU's schedule for top-k.
#pragma once

#include "cpu/device.h"
#include "math/ordered.h"

namespace rl::cpu {

int64_t count_parts(const Device& device, const Selection& selection);
void run_selection(Device& device, const Selection& selection);
void run_placement(Device& device, const Placement& placement);

}  // namespace rl::cpu
