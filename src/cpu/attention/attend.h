// What ops/attention.h needs of the CPU.
#pragma once

#include <cstring>

#include "cpu/device.h"
#include "math/attention.h"

namespace rl::cpu {

inline int head_alignment(const Device& /*device*/) { return 1; }
inline void clear_heads(Device& /*device*/, const Tensor& packed) {
  std::memset(packed.data, 0, packed.numel() * size_of(packed.dtype));
}
void attend(Device& device, const Attention& problem);
void attend_backward(Device& device, const Attention& problem, const AttentionGradients& gradients);

}  // namespace rl::cpu
