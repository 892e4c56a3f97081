// The GPU's schedules for MX. quantize.cu instantiates them for the three float types.
#pragma once

#include "gpu/device.cuh"
#include "math/program.h"
#include "ops/mx_strides.h"

namespace rl::gpu {

template <class T>
void quantize_blocks(Device& device, const mx::Codec& codec, const mx::Blocks& blocks,
                     const mx::Strided<const T>& input);

template <class T>
void dequantize_blocks(Device& device, const mx::Codec& codec, const mx::Blocks& blocks, const mx::Strided<T>& output);

template <class T>
void find_tensor_scale(Device& device, const Plan<In<T>>& plan, float* tensor_scale);

inline void clear_bytes(Device& device, uint8_t* bytes, int64_t count) {
  check(cudaMemsetAsync(bytes, 0, count, device.stream()));
}

}  // namespace rl::gpu
