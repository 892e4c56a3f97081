// The layout planner: turns tensors of any strides into rows, with as few dimensions as their strides allow.
#pragma once

#include <span>

#include "core/integers.h"
#include "core/tensor.h"

namespace rl {

// What a program does with an operand. math/program.h has the verbs for each.
enum class Role : uint8_t { kIn, kOptionalIn, kOut, kAnyIn, kPerRow, kColumnSum, kCounter };

// Whether the program's element type moves through the operand in whole rows.
RL_ANYWHERE constexpr bool is_streamed(Role role) { return role <= Role::kOut; }

// How a row lies in memory, seen from a back end that moves it in packs.
// A GPU schedule may refine kStrided to kTurned: aligned packs run along dimension 1.
enum class Pattern : uint8_t { kAligned, kShifted, kBroadcast, kStrided, kTurned, kAbsent };

// All distances are in bytes. Dimension 0 runs along a row.
struct Operand {
  std::byte* data;
  rl_dtype dtype;
  Role role;
  Pattern pattern;
  int64_t lookup_stride;
  Extent extent;
  int64_t strides[RL_MAX_RANK];

  RL_ANYWHERE bool present() const { return pattern != Pattern::kAbsent; }
};

struct Layout {
  int rank;     // at least 2
  bool across;  // for some operand, dimension 1 is closer in memory than dimension 0
  int64_t rows;
  int64_t sizes[RL_MAX_RANK];
  Divisor divisors[RL_MAX_RANK];  // of the dimensions between the first and the last

  RL_ANYWHERE int64_t width() const { return sizes[0]; }

  // Calls step(dim, index) for each of a row's indices. Index is int64_t, or uint32_t if there are under 2^31 rows.
  template <class Index>
  RL_ANYWHERE void locate(Index row, auto step) const {
    const auto peel = [&](int dim) {
      const Index rest = row;
      row = divisors[dim].divide(rest);
      return rest - row * static_cast<Index>(sizes[dim]);
    };
    if (rank == 2) return step(1, row);
    step(1, peel(1));
    if (rank == 3) return step(2, row);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int dim = 2; dim < rank; ++dim) step(dim, dim + 1 < rank ? peel(dim) : row);
  }
};

struct OperandSource {
  const Tensor& tensor;
  Role role;
  int64_t lookup_stride;  // in elements
};

constexpr int kAnyDim = RL_MAX_RANK;

// Broadcasts the tensors together. Rows run along `dim`, or, for kAnyDim, along whatever is closest in the output.
// An operand is kAligned if each of its rows starts at a multiple of `pack` elements, or of 16 bytes if that is less.
Layout plan_layout(int dim, int pack, std::span<const OperandSource> sources, std::span<Operand> operands);

}  // namespace rl
