// Dropout's mask on the CPU.
#pragma once

#include "cpu/device.h"
#include "math/program.h"

namespace rl::cpu {

// The factors, 0 or rate.scale, of the `count` elements with row-major indices first, first + step, ...
const float* draw_mask(uint64_t seed, DropoutRate rate, int64_t first, int64_t step, int64_t count, Scratch& scratch,
                       int slot);

}  // namespace rl::cpu
