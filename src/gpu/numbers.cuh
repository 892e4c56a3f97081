// Adjacent floats or integers in their storage format, and sums over the threads of a warp or a block.
#pragma once

#include "gpu/vendor.cuh"
#include "math/ordered.h"

namespace rl::gpu {

// N elements that move as one access of 2 to 16 bytes. They are read and set as floats or, if integers, as int64.
template <class T, int N>
struct Numbers {
  using Number = std::conditional_t<std::is_integral_v<T>, int64_t, float>;
  static constexpr int kBytes = N * sizeof(T);
  static constexpr int kWords = (kBytes + 3) / 4;

  uint32_t word[kWords];

  RL_FN static Numbers read(const void* from, bool wanted = true) {
    Numbers numbers{};
    if (wanted) load_global<kBytes>(from, numbers.word);
    return numbers;
  }
  RL_FN void write(void* to) const { store_global<kBytes>(to, word); }

  // Element i comes from address(i).
  RL_FN static Numbers gather(auto address) {
    Numbers<T, 1> each[N];
    RL_UNROLL
    for (int i = 0; i < N; ++i) each[i] = Numbers<T, 1>::read(address(i));
    Numbers numbers;
    RL_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 2)
        numbers.word[i] = __byte_perm(each[2 * i].word[0], each[2 * i + 1].word[0], 0x5410);
      else
        numbers.word[i] = each[i * 4 / sizeof(T)].word[i % (sizeof(T) / 4)];
    }
    return numbers;
  }

  RL_FN static Numbers of(auto number) {
    Numbers numbers;
    RL_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (std::is_same_v<T, float>)
        numbers.word[i] = __float_as_uint(number(i));
      else if constexpr (std::is_integral_v<T>)
        numbers.word[i] = static_cast<uint64_t>(number(i * 4 / sizeof(T))) >> i * 32 % (8 * sizeof(T));
      else
        numbers.word[i] = narrow_pair(number(2 * i), number((2 * i + 1) % N), T{});
    }
    return numbers;
  }

  RL_FN Number operator[](int i) const {
    if constexpr (std::is_same_v<T, float>)
      return __uint_as_float(word[i]);
    else if constexpr (std::is_same_v<T, int32_t>)
      return static_cast<int32_t>(word[i]);
    else if constexpr (std::is_same_v<T, int64_t>)
      return uint64_t{word[2 * i + 1]} << 32 | word[2 * i];
    else
      return widen_half(word[i / 2], i % 2 == 1, T{});
  }
};

// Each works within every `lanes` adjacent lanes, a power of two. All of a warp must call them together.
template <class T>
RL_FN T sum_up_to_lane(T x, int lanes = kWarp) {
  RL_UNROLL
  for (int step = 1; step < kWarp; step *= 2) {
    const T earlier = __shfl_up_sync(~0U, x, step);
    if ((threadIdx.x & (lanes - 1)) >= step) x += earlier;
  }
  return x;
}

template <class T>
RL_FN T sum_over_lanes(T x, int lanes = kWarp) {
  if constexpr (std::is_same_v<T, uint32_t>)
    if (lanes == kWarp) return __reduce_add_sync(~0U, x);
  RL_UNROLL
  for (int step = 1; step < kWarp; step *= 2)
    if (step < lanes) x += shuffle_xor(x, step);
  return x;
}

template <class T, int N>
RL_FN void least_over_lanes(T (&each)[N], int lanes) {
  if constexpr (std::is_same_v<T, uint32_t>) {
    if (lanes == kWarp) {
      RL_UNROLL
      for (T& x : each) x = __reduce_min_sync(~0U, x);
      return;
    }
  }
#pragma unroll 1
  for (int step = 1; step < lanes; step *= 2) {
    RL_UNROLL
    for (T& x : each) x = min(x, shuffle_xor(x, step));
  }
}

// The sum of an integer over the block's earlier threads. A barrier must come between two calls.
template <class T>
RL_FN T sum_before_thread(T x) {
  __shared__ T of_warp[kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  const unsigned warp = threadIdx.x / kWarp;
  const T inclusive = sum_up_to_lane(x);
  if (lane == kWarp - 1) of_warp[warp] = inclusive;
  __syncthreads();
  return sum_over_lanes(lane < warp ? of_warp[lane] : T{0}) + inclusive - x;
}

}  // namespace rl::gpu
