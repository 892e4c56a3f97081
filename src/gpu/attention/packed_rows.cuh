// A tile of rows that interleave the query heads of a group, which so share each read of the keys and values.
#pragma once

#include "gpu/attention/splits.cuh"

namespace rl::gpu::attention {

struct PackedRows {
  int packed;
  int batch;
  int first_head;
  int first;
  int count;

  static int64_t units(const Attention& p) { return int64_t{p.batches} * (p.heads / p.packed_heads()); }

  RL_FN PackedRows(const Attention& p, int unit, int first_row, int most)
      : packed(p.packed_heads()),
        batch(unit / (p.heads / packed)),
        first_head(unit % (p.heads / packed) * packed),
        first(first_row),
        count(min(most, p.queries * packed - first_row)) {}

  RL_FN int head(int row) const { return first_head + (first + row) % packed; }
  RL_FN int query(int row) const { return (first + row) / packed; }
  RL_FN Interval queries() const { return {query(0), query(count - 1) + 1}; }
  RL_FN bool leads_sequence() const { return first_head == 0 && first == 0 && blockIdx.y == 0 && threadIdx.x == 0; }

  RL_FN Place<false> place(int warp_row) const {
    const int upper = warp_row + lane_row(0), lower = warp_row + lane_row(1);
    return {batch, {head(upper), head(lower)}, {query(upper), query(lower)}};
  }
};

// In decoding, the warps of a block or a cluster have the same rows and other keys. This is where their results meet.
template <int kWarps, int kHead>
struct alignas(16) WarpResults {
  static constexpr int kPitch = kHead + 4;

  float sums[kWarps][kWarpRows][kPitch];
  Tally tallies[kWarps][kWarpRows];

  RL_FN void put(const PackedRows& rows, const RunningSoftmax& softmax, const float (&values)[kHead / 2]) {
    const int warp = threadIdx.x / kWarp;
    RL_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (lane_row(half) >= rows.count) continue;
      write_row(values, half, 1, sums[warp][lane_row(half)], kHead);
      if (lane_column() == 0) tallies[warp][lane_row(half)] = softmax.rows[half];
    }
  }

  // This is block `rank` of `blocks`, and of_block(rank) is another's results. They make split number `split`.
  RL_FN static void merge(const Attention& p, const PackedRows& rows, const Splits& splits, int split, int rank,
                          int blocks, auto of_block) {
    constexpr int kPacks = kHead / 4, kThreads = kWarps * kWarp;
    const int sharing = 31 - __clz(blocks);
#pragma unroll 1
    for (int first = rank * kThreads; first < rows.count * kPacks << sharing; first += blocks * kThreads) {
      const unsigned item = (first + threadIdx.x) >> sharing;
      const int row = item / kPacks, column = item % kPacks * 4;
      const bool wanted = row < rows.count && column < p.output.width;
      const Partial all = Partial::merged(wanted ? blocks * kWarps : 0, 1 << sharing, [&](unsigned index) {
        const WarpResults& other = *of_block(index / kWarps);
        return Partial::at(&other.tallies[index % kWarps][row], &other.sums[index % kWarps][row][column]);
      });
      if (wanted && (threadIdx.x & ((1 << sharing) - 1)) == 0)
        splits.write(p, rows.batch, rows.head(row), rows.query(row), split, column, all);
    }
  }
};

}  // namespace rl::gpu::attention
