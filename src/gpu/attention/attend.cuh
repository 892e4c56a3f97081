// What ops/attention.h needs of the GPU, and the schedules behind it.
#pragma once

#include "gpu/device.cuh"
#include "math/attention.h"

namespace rl::gpu {

inline int head_alignment(const Device& /*device*/) { return 16; }
void clear_heads(Device& device, const Tensor& packed);
void attend(Device& device, const Attention& problem);
void attend_backward(Device& device, const Attention& problem, const AttentionGradients& gradients);

namespace attention {

// With mma.sync: any GPU, dtype and option.
void forward_by_warps(Device& device, const Attention& problem);
void backward_by_warps(Device& device, const Attention& problem, const AttentionGradients& gradients);

// On Hopper.
void decode_with_tma(Device& device, const Attention& problem);
void forward_by_warpgroups(Device& device, const Attention& problem);
void forward_in_three_parts(Device& device, const Attention& problem);
void backward_by_warpgroups(Device& device, const Attention& problem, const AttentionGradients& gradients);

// One thread calls it for each sequence. Kernels clamp the lengths, so a bad one does no harm meanwhile.
RL_FN void check_length(const Attention& p, int batch, int32_t* error_flag) {
  const int64_t length = p.length_of(batch);
  if (length < 0 || length > p.keys) report_index(error_flag, "key_lengths", length, p.keys + 1);
}

// Share number `index` of `count`, in whole tiles, of `all` with its start moved down to a multiple of `alignment`.
RL_FN Interval share_of(Interval all, int alignment, int tile, int index, int count) {
  if (all.size() == 0) return {0, 0};
  const int first = all.first / alignment * alignment;
  if (count == 1) return {first, all.end};
  const int tiles = (all.end - first + tile - 1) / tile;
  const auto start = [&](int share) { return first + (tiles / count * share + min(share, tiles % count)) * tile; };
  return {start(index), min(start(index + 1), all.end)};
}

void with_half_type(rl_dtype dtype, auto&& body) {
  if (dtype == RL_BFLOAT16) return body.template operator()<bf16>();
  body.template operator()<f16>();
}

}  // namespace attention
}  // namespace rl::gpu
