// Adjacent elements in their storage format, and one thread's ways to move them.
#pragma once

#include "gpu/lanes.cuh"

namespace rl::gpu {

template <class T, int N = 16 / sizeof(T)>
struct Pack {
  static constexpr int kSize = sizeof(T);
  static constexpr int kBytes = N * kSize;  // 8, 16 or, for floats that accompany halves, 32
  static constexpr int kWords = kBytes / 4;

  static constexpr int kAnyWords = -1;

  uint32_t word[kWords];

  RL_FN static Pack of(Lanes<N> x) {
    Pack pack;
    RL_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kSize == 4)
        pack.word[i] = __float_as_uint(x[i]);
      else
        pack.word[i] = narrow_pair(x[2 * i], x[2 * i + 1], T{});
    }
    return pack;
  }

  RL_FN Lanes<N> lanes() const {
    return Lanes<N>::of([&](int i) {
      if constexpr (kSize == 4)
        return __uint_as_float(word[i]);
      else
        return widen_half(word[i / 2], i % 2 == 1, T{});
    });
  }

  // The largest element, or of halves the largest even and the largest odd one, found before widening them.
  RL_FN Lanes<N / kWords> peaks() const {
    Pack<T, N / kWords> most{word[0]};
    RL_UNROLL
    for (int i = 1; i < kWords; ++i) most.word[0] = larger_word(most.word[0], word[i], T{});
    return most.lanes();
  }

  // From an address that is a multiple of the pack's size or of 16; `pack` itself unless `wanted`.
  RL_FN static Pack read(const void* from, bool wanted = true, Pack pack = {}) {
    constexpr int kPiece = kBytes < 16 ? kBytes : 16;
    RL_UNROLL
    for (int at = 0; at < kBytes; at += kPiece)
      if (wanted) load_global<kPiece>(static_cast<const std::byte*>(from) + at, pack.word + at / 4);
    return pack;
  }

  RL_FN void write(void* to) const { store_global<kBytes>(to, word); }

  // The first `count` elements, `stride` bytes apart; the rest are zero.
  RL_FN static Pack gather(const std::byte* from, int64_t stride, int count) {
    uint32_t elements[N];
    RL_UNROLL
    for (int i = 0; i < N; ++i, from += stride) elements[i] = load_element_if<kSize>(i < count, from);
    Pack pack;
    RL_UNROLL
    for (int i = 0; i < kWords; ++i)
      pack.word[i] = kSize == 4 ? elements[i] : __byte_perm(elements[2 * i % N], elements[(2 * i + 1) % N], 0x5410);
    return pack;
  }

  // Writes elements [begin, end), clipped to the pack.
  RL_FN void scatter(std::byte* to, int64_t stride, int begin, int end) const {
    RL_UNROLL
    for (int i = 0; i < N; ++i, to += stride) {
      const uint32_t element = kSize == 4 ? word[i % kWords] : word[i / 2] >> i % 2 * 16;
      store_element_if<kSize>(i >= begin && i < end, to, element);
    }
  }

  // Transposes the square that N adjacent lanes hold. All lanes of a warp must call this together.
  RL_FN Pack turned_among_lanes() const {
    Pack pack = *this;
    RL_UNROLL
    for (int step = 1; step < kWords; step *= 2) {
      const int mask = step * N / kWords;
      const bool upper = (threadIdx.x & mask) != 0;
      RL_UNROLL
      for (int i = 0; i < kWords; ++i) {
        if ((i & step) != 0) continue;
        const uint32_t traded = shuffle_xor(upper ? pack.word[i] : pack.word[i | step], mask);
        pack.word[i] = upper ? traded : pack.word[i];
        pack.word[i | step] = upper ? pack.word[i | step] : traded;
      }
    }
    RL_UNROLL
    for (int i = 0; i < kWords && kSize == 2; ++i)
      pack.word[i] = __byte_perm(pack.word[i], shuffle_xor(pack.word[i], 1), threadIdx.x % 2 == 0 ? 0x5410 : 0x3276);
    return pack;
  }

  // Bytes [offset, offset + kBytes) of low:high. Selects, since a run-time index would move registers to memory, unless
  // the caller knows offset / 4 as a constant.
  RL_FN static Pack window(Pack low, Pack high, unsigned offset, int words = kAnyWords) {
    const unsigned skipped = words == kAnyWords ? offset / 4 : words;
    uint32_t all[2 * kWords];
    RL_UNROLL
    for (int i = 0; i < kWords; ++i) all[i] = low.word[i], all[i + kWords] = high.word[i];
    RL_UNROLL
    for (int step = kWords / 2; step > 0; step /= 2) {
      RL_UNROLL
      for (int i = 0; i < kWords + step; ++i) all[i] = (skipped & step) != 0 ? all[i + step] : all[i];
    }
    RL_UNROLL
    for (int i = 0; i < kWords; ++i)
      low.word[i] = kSize == 4 ? all[i] : __funnelshift_r(all[i], all[i + 1], offset * 8);
    return low;
  }
};

// One number of any float dtype.
RL_FN float read_number(const void* from, rl_dtype dtype) {
  uint32_t word;
  if (dtype == RL_FLOAT32) {
    load_global<4>(from, &word);
    return __uint_as_float(word);
  }
  load_global<2>(from, &word);
  return dtype == RL_BFLOAT16 ? widen_half(word, false, bf16{}) : widen_half(word, false, f16{});
}

RL_FN void write_number(float x, void* to, rl_dtype dtype) {
  uint32_t word = __float_as_uint(x);
  if (dtype == RL_FLOAT32) return store_global<4>(to, &word);
  word = dtype == RL_BFLOAT16 ? narrow_pair(x, x, bf16{}) : narrow_pair(x, x, f16{});
  store_global<2>(to, &word);
}

}  // namespace rl::gpu
