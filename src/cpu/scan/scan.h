// The CPU's scan, which reads each element from memory once, however few the rows.
#pragma once

#include "cpu/device.h"
#include "math/ordered.h"

namespace rl::cpu {

void run_scan(Device& device, const Scan& scan);

}  // namespace rl::cpu
