// Reductions among the threads of one row.
//
// A block is (x, y, z): x adjacent rows, y threads of a row, and z more rows. A row may span a cluster of gridDim.y
// blocks. Whatever the shape, values meet in one binary tree over the row's threads, neighbours first.
#pragma once

#include "core/integers.h"
#include "gpu/vendor.cuh"
#include "math/program.h"

namespace rl::gpu {

RL_FN std::byte* dynamic_shared() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<std::byte*>(memory);
}

RL_FN int thread_in_block() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
RL_FN int threads_in_block() { return blockDim.x * blockDim.y * blockDim.z; }

struct Add {
  static constexpr float kIdentity = 0;
  RL_FN float operator()(float a, float b) const { return a + b; }
};

struct Larger {
  static constexpr float kIdentity = -3.40282347e38f;  // finite, so that differences of peaks are never NaN
  RL_FN float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Combines the lanes whose numbers differ in the bits from `first` up to `end`.
RL_FN float butterfly(auto combine, float value, int first, int end) {
  RL_UNROLL
  for (int step = 1; step < kWarp; step *= 2)
    if (step >= first && step < end) value = combine(value, shuffle_xor(value, step));
  return value;
}

// The start of a block's dynamic shared memory: two barriers, then boxes of floats.
struct Mailboxes {
  static constexpr int kMostValues = 4;    // in one reduction
  static constexpr int kMostEntries = 16;  // the warps of a block with x > 1, and the blocks of a cluster

  int box_floats;
  int boxes;

  RL_ANYWHERE Mailboxes(dim3 block, int cluster) {
    const int warps = block.x * block.y * block.z / kWarp * cluster;
    box_floats = block.x > 1 ? kMostEntries * block.x : cluster > 1 ? (warps + 3) / 4 * 4 * kMostValues : 0;
    boxes = block.x > 1 ? 4 : 2;
  }

  RL_ANYWHERE int bytes() const { return 16 + boxes * box_floats * 4; }
};

// The flags say whether x, and gridDim.y, can be more than 1.
template <bool kMayCross, bool kMayCluster = true>
class Team {
 public:
  RL_FN Team() {
    if (!kMayCluster || gridDim.y == 1) return;
    if (thread_in_block() < 2) init_mail_barrier(barrier(thread_in_block()));
    announce_to_cluster();
  }

  // Every thread of the block, and of its cluster, must call this, and gets its row's result.
  template <int kCount>
  RL_FN Several<float, kCount> reduce(auto combine, Several<float, kCount> values) {
    static_assert(kCount <= Mailboxes::kMostValues);
    if (kMayCross && blockDim.x > 1) {
      each<kCount>([&](int i) { values[i] = reduce_across(combine, values[i]); });
      return values;
    }
    if (blockDim.y < kWarp) {
      RL_UNROLL
      for (int step = 1; step < kWarp / 2; step *= 2)
        each<kCount>([&](int i) {
          const float other = shuffle_xor(values[i], step);
          if (step < blockDim.y) values[i] = combine(values[i], other);
        });
      return values;
    }
    each<kCount>([&](int i) { values[i] = butterfly(combine, values[i], 1, kWarp); });
    if (blockDim.y == kWarp) return values;
    const unsigned lane = threadIdx.y % kWarp;
    if (!kMayCluster || gridDim.y == 1) {
      const unsigned warps = blockDim.y / kWarp;
      float* entries = block_box(block_round_++ % 2) + threadIdx.z * warps;  // alternating needs one barrier a round
      if (lane == 0) each<kCount>([&](int i) { entries[i * kWarp + threadIdx.y / kWarp] = values[i]; });
      __syncthreads();
      each<kCount>([&](int i) { values[i] = lane < warps ? entries[i * kWarp + lane] : combine.kIdentity; });
    } else {
      const int warps = gridDim.y * blockDim.y / kWarp;
      const int pitch = (warps + 3) & -4;
      float* entries = box(cluster_round_ % 2);
      exchange(warps * kCount, [&](uint64_t* full) {
        float* own = entries + (blockIdx.y * blockDim.y + threadIdx.y) / kWarp;
        if (lane < gridDim.y) each<kCount>([&](int i) { send_mail(values[i], own + i * pitch, full, lane); });
      });
      each<kCount>([&](int i) { values[i] = share_of_lane(combine, entries + i * pitch, warps, lane); });
    }
    each<kCount>([&](int i) { values[i] = butterfly(combine, values[i], 1, kWarp); });
    return values;
  }

 private:
  template <int kCount>
  RL_FN static void each(auto body) {
    RL_UNROLL
    for (int i = 0; i < kCount; ++i) body(i);
  }

  RL_FN static uint64_t* barrier(int index) { return reinterpret_cast<uint64_t*>(dynamic_shared()) + index; }
  RL_FN float* box(int index) const {
    return reinterpret_cast<float*>(dynamic_shared() + 16) + index * mail_.box_floats;
  }

  // Of the first `count` of kLeaves entries.
  template <int kLeaves>
  RL_FN static float tree(auto combine, const float* entries, int stride, int count) {
    if constexpr (kLeaves == 1) {
      return count > 0 ? *entries : combine.kIdentity;
    } else {
      constexpr int kHalf = kLeaves / 2;
      const float low = tree<kHalf>(combine, entries, stride, count);
      return combine(low, tree<kHalf>(combine, entries + kHalf * stride, stride, count - kHalf));
    }
  }

  RL_FN static float share_of_lane(auto combine, const float* entries, int warps, int lane) {
    if (warps <= 4 * kWarp) [[likely]]
      return tree<4>(combine, entries + 4 * lane, 1, warps - 4 * lane);
    return tree<16>(combine, entries + 16 * lane, 1, warps - 16 * lane);
  }

  RL_FN static float* block_box(int index) {
    __shared__ float boxes[2][Mailboxes::kMostValues * kWarp];
    return boxes[index];
  }

  // A block waits for all its mail, so none is written to after it exits.
  RL_FN void exchange(int expected_floats, auto send) {
    uint64_t* full = barrier(cluster_round_ % 2);
    if (cluster_round_ == 0) wait_for_cluster();
    if (thread_in_block() == 0) expect_mail(full, expected_floats * 4);
    send(full);
    wait_for_mail(full, cluster_round_++ / 2 % 2);
  }

  RL_FN float reduce_across(auto combine, float value) {
    const int rows = blockDim.x;
    const int threads = rows * blockDim.y;
    value = butterfly(combine, value, rows, threads);
    if (threads <= kWarp) return value;
    const int thread = threadIdx.x + rows * threadIdx.y;
    float* entries = box(block_round_++ % 2) + threadIdx.z * (threads / kWarp) * rows + threadIdx.x;
    if (thread % kWarp < rows) entries[thread / kWarp * rows] = value;
    __syncthreads();
    value = tree<Mailboxes::kMostEntries>(combine, entries, rows, threads / kWarp);
    if (gridDim.y == 1) return value;
    entries = box(2 + cluster_round_ % 2) + threadIdx.x;
    exchange(gridDim.y * rows, [&](uint64_t* full) {
      for (int rank = threadIdx.y; rank < gridDim.y; rank += blockDim.y)
        send_mail(value, entries + blockIdx.y * rows, full, rank);
    });
    return tree<Mailboxes::kMostEntries>(combine, entries, rows, gridDim.y);
  }

  Mailboxes mail_{dim3(kMayCross ? blockDim.x : 1, blockDim.y, blockDim.z), static_cast<int>(gridDim.y)};
  unsigned block_round_ = 0;
  unsigned cluster_round_ = 0;
};

}  // namespace rl::gpu
