// The largest magnitude of a whole tensor. Each block of threads writes that of its share, or, if it is alone, the
// tensor scale.
#pragma once

#include "gpu/mx/codes.cuh"

namespace rl::gpu {

constexpr int kAmaxThreads = 512;
constexpr int kAmaxPacks = 4;

RL_FN void write_amax(int32_t amax, float* results) {
  constexpr int kWarps = kAmaxThreads / kWarp;
  __shared__ int32_t of_warps[kWarps];
  amax = amax_of_lanes(amax, kWarp);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = amax;
  __syncthreads();
  amax = amax_of_lanes(of_warps[threadIdx.x % kWarps], kWarps);
  if (threadIdx.x == 0) results[blockIdx.x] = gridDim.x == 1 ? mx::tensor_scale_of(amax) : mx::float_of(amax);
}

template <class T>
__global__ __launch_bounds__(kAmaxThreads) void find_amax(const T* input, int64_t count, float* results) {
  constexpr int N = 16 / sizeof(T);
  const int64_t head = ::min(count, static_cast<int64_t>(-reinterpret_cast<uintptr_t>(input) % 16 / sizeof(T)));
  const int64_t end = count - (count - head) % N;
  int32_t amax = 0;
  follow_previous_kernel();
  if (blockIdx.x == 0 && threadIdx.x < 2) {
    const auto* edge = reinterpret_cast<const std::byte*>(input + (threadIdx.x == 0 ? 0 : end));
    amax = amax_of(Pack<T>::gather(edge, sizeof(T), threadIdx.x == 0 ? head : count - end));
  }
  // From the end, so that the start is still in L2 when it is quantized.
  constexpr int kShare = kAmaxThreads * kAmaxPacks * N;
  for (int64_t at = end - int64_t{blockIdx.x} * kShare - (threadIdx.x + 1) * N; at >= head; at -= gridDim.x * kShare) {
    Pack<T> packs[kAmaxPacks];
    repeat<kAmaxPacks>([&](int k) {
      const int64_t own = at - k * kAmaxThreads * N;
      packs[k] = Pack<T>::read(input + own, own >= head);
    });
    repeat<kAmaxPacks>([&](int k) { amax = ::max(amax, amax_of(packs[k])); });
  }
  write_amax(amax, results);
}

// For elements that make up no single run. A row has `packs` packs.
template <class T>
__global__ __launch_bounds__(kAmaxThreads) void find_strided_amax(const __grid_constant__ Plan<In<T>> plan,
                                                                  int64_t packs, Divisor by_packs, float* results) {
  constexpr int N = 16 / sizeof(T);
  const Operand& input = plan.operands[0];
  int32_t amax = 0;
  follow_previous_kernel();
  for (int64_t at = blockIdx.x * kAmaxThreads + threadIdx.x; at < plan.layout.rows * packs;
       at += gridDim.x * kAmaxThreads) {
    const int64_t row = by_packs.divide(at);
    const int64_t column = (at - row * packs) * N;
    const int count = ::min(plan.layout.width() - column, int64_t{N});
    const std::byte* from = input.data + column * input.strides[0];
    plan.layout.locate(row, [&](int dim, int64_t index) { from += index * input.strides[dim]; });
    const bool whole = input.pattern == Pattern::kAligned && count == N;
    amax = ::max(amax, amax_of(whole ? Pack<T>::read(from) : Pack<T>::gather(from, input.strides[0], count)));
  }
  write_amax(amax, results);
}

}  // namespace rl::gpu
