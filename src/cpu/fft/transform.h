// Fourier transforms on the CPU.
#pragma once

#include "core/fft_lines.h"
#include "cpu/device.h"

namespace rl::cpu {

void transform_lines(Device& device, const fourier::Lines& lines);

}  // namespace rl::cpu
