// Integer arithmetic for sizes and indices.
#pragma once

#include <bit>
#include <cstdint>

#include "core/portable.h"

namespace rl {

RL_ANYWHERE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
RL_ANYWHERE constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }
constexpr int64_t ceil_pow2(int64_t a) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(a))); }

// Divides any non-negative int64 by a fixed positive one with a multiplication, as GPUs have no divider.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t divisor) : shift_(std::countr_zero(static_cast<uint64_t>(ceil_pow2(divisor)))) {
    const auto excess = static_cast<unsigned __int128>(ceil_pow2(divisor) - divisor);
    magic_ = excess == 0 ? 0 : static_cast<uint64_t>((excess << 64) / divisor) + 1;
    short_magic_ = excess == 0 ? 0 : static_cast<uint32_t>((magic_ - 1) >> 32) + 1;
  }

  RL_ANYWHERE int64_t divide(int64_t n) const {
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(n, magic_);
#else
    const auto high = static_cast<uint64_t>(static_cast<unsigned __int128>(n) * magic_ >> 64);
#endif
    return static_cast<int64_t>((high + n) >> shift_);
  }

  // For numbers below 2^31.
  RL_ANYWHERE uint32_t divide(uint32_t n) const {
    return static_cast<uint32_t>(((uint64_t{n} * short_magic_ >> 32) + n) >> shift_);
  }

 private:
  uint64_t magic_ = 0;
  uint32_t short_magic_ = 0;
  int shift_ = 0;
};

}  // namespace rl
