// Several vectors that go through a formula in step. One vector's chain of dependent operations leaves most of a core
// idle; a bundle fills it, and pays for a formula's branches once.
#pragma once

#include <utility>

#include "cpu/lanes.h"

namespace rl::cpu {

constexpr int kParts = kLanes == 16 ? 4 : 2;  // as many as the registers hold
constexpr int kBundle = kParts * kLanes;
constexpr int64_t kStretch = int64_t{32} * kBundle;  // columns that a sum adds up in floats

// Calls body(0), ..., body(kCount - 1). Unlike a loop, it lets the compiler keep the arrays it indexes in registers.
template <int kCount>
void unrolled(auto body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) { (body(kIndex), ...); }
  (std::make_integer_sequence<int, kCount>{});
}

// Has what math/lanes.h asks of Lanes.
struct Bundle {
  Lanes parts[kParts];

  Bundle() = default;
  Bundle(float scalar) {
    unrolled<kParts>([&](int i) { parts[i] = scalar; });
  }

  // The bundle of make(0), make(1), ...
  static Bundle of(auto make) {
    Bundle made;
    unrolled<kParts>([&](int i) { made.parts[i] = make(i); });
    return made;
  }

  Lanes operator[](int i) const { return parts[i]; }

#define RL_BY_PART(expression)                    \
  {                                               \
    return of([&](int i) { return expression; }); \
  }
  friend Bundle operator+(const Bundle& a, const Bundle& b) RL_BY_PART(a[i] + b[i]);
  friend Bundle operator-(const Bundle& a, const Bundle& b) RL_BY_PART(a[i] - b[i]);
  friend Bundle operator*(const Bundle& a, const Bundle& b) RL_BY_PART(a[i] * b[i]);
  friend Bundle fma(const Bundle& a, const Bundle& b, const Bundle& c) RL_BY_PART(fma(a[i], b[i], c[i]));
  friend Bundle max(const Bundle& a, const Bundle& b) RL_BY_PART(max(a[i], b[i]));
  friend Bundle min(const Bundle& a, const Bundle& b) RL_BY_PART(min(a[i], b[i]));
  friend Bundle abs(const Bundle& x) RL_BY_PART(abs(x[i]));
  friend Bundle reciprocal(const Bundle& x) RL_BY_PART(reciprocal(x[i]));
  friend Bundle swap_pairs(const Bundle& x) RL_BY_PART(swap_pairs(x[i]));
  friend Bundle negate_even(const Bundle& x) RL_BY_PART(negate_even(x[i]));
  friend Bundle at_least(const Bundle& x, float least) RL_BY_PART(at_least(x[i], least));
  friend Bundle as_exponent(const Bundle& x) RL_BY_PART(as_exponent(x[i]));
  template <class T>
  friend Bundle rounded_to(const Bundle& x, T type) RL_BY_PART(rounded_to(x[i], type));
  friend Bundle select_less(const Bundle& a, const Bundle& b, const Bundle& yes, const Bundle& no)
      RL_BY_PART(select_less(a[i], b[i], yes[i], no[i]));
#undef RL_BY_PART

  friend Bundle exp(const Bundle& x) { return exponential(x); }
};

// The count of lanes that makes a Bundle of what would be Lanes.
struct Bundled {
  bool streams = false;  // a write goes past the cache, and is aligned
};

template <class Count>
using LanesFor = std::conditional_t<std::is_same_v<Count, Bundled>, Bundle, Lanes>;

template <class T>
Bundle read(const T* from, Bundled /*count*/) {
  return Bundle::of([&](int i) { return read(from + i * kLanes, Whole{}); });
}

#ifdef __AVX512BW__
inline const bool kHasBf16Conversion = __builtin_cpu_supports("avx512bf16");

// In one instruction for two vectors, where the processor has it. That flushes subnormals and keeps a NaN's payload,
// so a bundle with either is left to round_to_bf16, and the bits are the same on all processors.
inline bool write_by_hardware(const Bundle& x, bf16* to, bool streams) {
  constexpr int kNanOrSubnormal = 0xa1;
  const auto odd = [&](int i) { return _mm512_fpclass_ps_mask(x[i].v.raw, kNanOrSubnormal); };
  if (!kHasBf16Conversion || !_kortestz_mask16_u8(_kor_mask16(odd(0), odd(1)), _kor_mask16(odd(2), odd(3))))
      [[unlikely]]
    return false;
  unrolled<kParts / 2>([&](int i) {
    __m512i both;  // in assembly, since this back end also runs where the intrinsic is not allowed
    asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(x[2 * i].v.raw), "v"(x[2 * i + 1].v.raw));
    store_whole(hn::Vec<decltype(kU32)>{both}, kU32, reinterpret_cast<uint32_t*>(to) + i * kLanes, streams);
  });
  return true;
}
#endif

template <class T>
void write(const Bundle& x, T* to, Bundled count) {
#ifdef __AVX512BW__
  if constexpr (std::is_same_v<T, bf16>)
    if (write_by_hardware(x, to, count.streams)) return;
#endif
  unrolled<kParts / 2>([&](int i) { write_two(x[2 * i], x[2 * i + 1], to + 2 * i * kLanes, count.streams); });
}

// Calls body(at, count) over [begin, end). The bundles start after `head` elements.
void each_bundle(int64_t begin, int64_t end, auto&& body, int64_t head = 0, Bundled bundled = {}) {
  for (int64_t stop = std::min(begin + head, end);; stop = end) {
    for (; begin < stop; begin += kLanes) body(begin, static_cast<int>(std::min<int64_t>(stop - begin, kLanes)));
    if (stop == end) return;
    for (begin = stop; begin + kBundle <= end; begin += kBundle) body(begin, bundled);
  }
}

}  // namespace rl::cpu
