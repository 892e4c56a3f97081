// A boolean mask as bits in the order of a lane's scores, and a summary by which whole tiles are skipped.
#pragma once

#include <climits>

#include "gpu/attention/attend.cuh"
#include "gpu/attention/scores.cuh"

namespace rl::gpu::attention {

// The mask is cut into squares. Like the mask, they are shared where it is broadcast over sequences or heads.
struct MaskBits {
  static constexpr int kSide = 128;

  uint32_t* words;     // [square, row, 4 lanes]; null without a mask
  uint8_t* allows;     // [square]: anything at all
  int64_t batch_step;  // in squares
  int64_t head_step;
  int row_step;
  int column_step;

  // Its rows are queries, or keys if `keys_down`.
  static MaskBits pack(Device& device, const Attention& p, bool keys_down);

  RL_ANYWHERE explicit operator bool() const { return words != nullptr; }

  RL_FN int64_t square(int batch, int head, int row, unsigned column) const {
    return batch * batch_step + head * head_step + int64_t{row / kSide} * row_step + column / kSide * column_step;
  }

  // A lane's bits for a warp's 16 rows, from a column that is a multiple of the tile's width.
  struct Rows {
    uint32_t bits[2] = {~0U, ~0U};

    template <int N>
    RL_FN void hide(float (&scores)[N], unsigned first_column) const {
      static_assert(kSide % (2 * N) == 0);
      if (__all_sync(~0U, (bits[0] & bits[1]) == ~0U)) return;
      const int shift = first_column % kSide / 4;
      RL_UNROLL
      for (int i = 0; i < N; ++i)
        scores[i] = (bits[half_of(i)] >> shift & 1U << (i / 4 * 2 + i % 2)) != 0 ? scores[i] : -INFINITY;
    }
  };

  RL_FN Rows rows(int batch, int head, int first_row, int first_column) const {
    const uint32_t* from = words + (square(batch, head, first_row, first_column) * kSide + first_row % kSide) * 4;
    return {{from[lane_index()], from[kWarp + lane_index()]}};
  }

  // A warp trims `columns` to the squares in which some of these heads and rows see anything. They then start on a
  // square.
  RL_FN Interval trim(Interval columns, int batch, Interval heads, Interval rows) const {
    if (columns.size() == 0) return {0, 0};
    int first = INT_MAX, end = 0;
#pragma unroll 1
    for (int head = heads.first; head < (head_step == 0 ? heads.first + 1 : heads.end); ++head) {
#pragma unroll 1
      for (int row = rows.first / kSide * kSide; row < rows.end; row += kSide) {
#pragma unroll 1
        for (int at = (columns.first / kSide + lane_index()) * kSide; at < columns.end; at += kWarp * kSide)
          if (allows[square(batch, head, row, at)] != 0) first = min(first, at), end = max(end, at + kSide);
      }
    }
    first = __reduce_min_sync(~0U, first), end = __reduce_max_sync(~0U, end);
    return end == 0 ? Interval{0, 0} : Interval{first, min(end, columns.end)};
  }
};

}  // namespace rl::gpu::attention
