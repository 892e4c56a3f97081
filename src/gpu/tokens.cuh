// The tokens engine of the GPU (see math/tokens.h).
#pragma once

#include <algorithm>

#include "gpu/engines.cuh"
#include "math/tokens.h"

namespace rl::gpu {

// The columns that one thread moves at once.
struct Columns {
  static constexpr int kCount = 8;
  int64_t first;

  template <class T>
  RL_FN Lanes<kCount> read(const T* row) const {
    return Pack<T, kCount>::read(row + first).lanes();
  }
  template <class T>
  RL_FN void write(Lanes<kCount> x, T* row) const {
    const auto pack = Pack<T, kCount>::of(x);
    RL_UNROLL
    for (int at = 0; at < pack.kWords; at += 4) store_global<16>(row + first + at, pack.word + at);
  }
  RL_FN Lanes<kCount> read_any(const void* row, rl_dtype dtype) const {
    if (dtype == RL_FLOAT32) return read(static_cast<const float*>(row));
    const auto* halves = static_cast<const uint16_t*>(row) + first;
    const auto bits = Pack<bf16>::read(halves);
    return dtype == RL_BFLOAT16 ? bits.lanes()
                                : Pack<f16>{bits.word[0], bits.word[1], bits.word[2], bits.word[3]}.lanes();
  }
  RL_FN void write_any(Lanes<kCount> x, void* row, rl_dtype dtype) const {
    if (dtype == RL_FLOAT32) return write(x, static_cast<float*>(row));
    dtype == RL_BFLOAT16 ? write(x, static_cast<bf16*>(row)) : write(x, static_cast<f16*>(row));
  }
};

inline int64_t column_multiple(const Device& /*device*/) { return Columns::kCount; }
inline void clear(Device& device, void* data, size_t bytes) { check(cudaMemsetAsync(data, 0, bytes, device.stream())); }

// A block that takes one Columns a thread.
struct PieceTeam {
  static constexpr int kThreads = 128;
  int64_t first;

  RL_FN void each(auto f) const { f(Columns{first}); }
};

// A block that takes a whole token.
struct SummingTeam {
  static constexpr int kThreads = 256;
  int64_t width;

  template <int kCount>
  RL_FN void dots(Count<kCount> /*count*/, auto f, auto sink) const {
    float sums[kCount] = {};
    const auto add = [&](int index, Lanes<Columns::kCount> a, Lanes<Columns::kCount> b) {
      RL_UNROLL
      for (int i = 0; i < Columns::kCount; ++i) sums[index] = fmaf(a[i], b[i], sums[index]);
    };
#pragma unroll 1
    for (int64_t first = threadIdx.x * Columns::kCount; first < width; first += blockDim.x * Columns::kCount)
      f(Columns{first}, add);
    __shared__ float of_warps[kThreads / kWarp][kCount];
    RL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float sum = butterfly(Add{}, sums[i], 1, kWarp);
      if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp][i] = sum;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < kCount; i += blockDim.x) {
      float total = 0;
      for (int warp = 0; warp < blockDim.x / kWarp; ++warp) total += of_warps[warp][i];
      sink(i, total);
    }
  }
};

RL_FN void run_own_scalars(const auto& program, int64_t tokens) {
  const int64_t token = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (token < tokens) program.scalars(token);
}

template <class Program>
__global__ void scalars_kernel(const __grid_constant__ Program program, int64_t tokens) {
  follow_previous_kernel();
  run_own_scalars(program, tokens);
}

// The first blocks run the scalars, whose latency the others then hide.
template <class Program>
__global__ void __launch_bounds__(PieceTeam::kThreads)
    pieces_kernel(const __grid_constant__ Program program, int64_t tokens, int64_t width, unsigned pieces,
                  unsigned scalar_blocks) {
  follow_previous_kernel();
  if constexpr (HasScalars<Program>)
    if (blockIdx.x < scalar_blocks) return run_own_scalars(program, tokens);
  const unsigned block = blockIdx.x - scalar_blocks;
  const PieceTeam team{(int64_t{block % pieces} * blockDim.x + threadIdx.x) * Columns::kCount};
  if (team.first < width) program(team, block / pieces);
}

template <class Program>
__global__ void __launch_bounds__(SummingTeam::kThreads)
    summing_kernel(const __grid_constant__ Program program, int64_t width) {
  follow_previous_kernel();
  const SummingTeam team{width};
  program(team, blockIdx.x);
}

template <class Program>
void run_scalars(Device& device, const Program& program, int64_t tokens) {
  device.launch(scalars_kernel<Program>, {ceil_div(tokens, kWarp), kWarp}, program, tokens);
}

template <class Program>
void run_tokens(Device& device, const Program& program, int64_t tokens, int64_t width) {
  const int64_t packs = ceil_div(width, Columns::kCount);
  const int64_t pieces = ceil_div(packs, HasSums<Program> ? SummingTeam::kThreads : PieceTeam::kThreads);
  const auto threads = static_cast<unsigned>(packs == 0 ? kWarp : round_up(ceil_div(packs, pieces), kWarp));
  if constexpr (HasSums<Program>) {
    device.launch(summing_kernel<Program>, {tokens, threads}, program, width);
  } else {
    const int64_t scalar_blocks = HasScalars<Program> ? ceil_div(tokens, threads) : 0;
    device.launch(pieces_kernel<Program>, {scalar_blocks + tokens * pieces, threads}, program, tokens, width, pieces,
                  scalar_blocks);
  }
}

bool project(Device& device, const Projection& p, const Normalize& normalize, const Mixing& mixing);
PartialSums project_backward(Device& device, const Projection& p, const Pullback& pullback);

}  // namespace rl::gpu
