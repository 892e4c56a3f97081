// The MX codecs, for every back end. docs/mx.md states what they compute.
//
// Floats is a float or Lanes, and Ints holds as many int32. bits_of and float_of reinterpret one as the other.
#pragma once

#include <bit>

#include "core/portable.h"
#include "ridgeline/mx.h"

namespace rl::mx {

RL_FN int32_t bits_of(float x) { return std::bit_cast<int32_t>(x); }
RL_FN float float_of(int32_t bits) { return std::bit_cast<float>(bits); }
RL_FN float select_less(float a, float b, float yes, float no) { return a < b ? yes : no; }
RL_FN int32_t select_less(int32_t a, int32_t b, int32_t yes, int32_t no) { return a < b ? yes : no; }

constexpr int32_t kMagnitude = 0x7fffffff;
constexpr int32_t kInfinity = 0x7f800000;  // and the mask of the exponent field
constexpr int32_t kNan = 0x7fc00000;

template <class Floats, class Ints>
struct Coded {
  Ints code;
  Floats value;
};

// An element format. The fixed-point ones are floats that never leave their lowest two binades.
struct Element {
  int width;  // in bits
  int emax;
  int dropped_bits;  // of a float's fraction
  float least_normal;
  float largest;
  float infinite;  // what the code of infinity would be worth as a number, or 0
  float relative_step;
  float anchor;
  bool twos_complement;

  constexpr Element(int width, int mantissa_bits, int emin, float largest, float infinite = 0, bool integer = false)
      : width(width),
        emax((std::bit_cast<int32_t>(largest) >> 23) - 127),
        dropped_bits(23 - mantissa_bits),
        least_normal(std::bit_cast<float>((127 + emin) << 23)),
        largest(largest),
        infinite(infinite),
        relative_step(std::bit_cast<float>((127 - mantissa_bits) << 23)),
        // Its low byte cancels the bias that round() adds along with the exponent. That byte is even, so ties stay
        // even.
        anchor(std::bit_cast<float>((127 + dropped_bits) << 23 | (-((127 + emin) << mantissa_bits) & 0xff))),
        twos_complement(integer) {}

  RL_ANYWHERE bool nibbles() const { return width == 4; }

  // The magnitude of x * multiplier. Only the low byte of the code means anything.
  template <class Floats>
  RL_FN auto round(Floats x, Floats multiplier, rl_mx_rounding rounding) const {
    Floats size = min(abs(x) * multiplier, largest);
    // A product that underflows must still round down to a whole step.
    if (rounding == RL_MX_DOWN) size = max(size, min(abs(x), 0x1p-149f));
    const auto exponent = bits_of(max(size, least_normal)) & kInfinity;
    const Floats power = float_of(exponent);
    // The last place of this sum is one step of the format, so the addition does the rounding.
    Floats sum = fma(power, anchor, size);
    if (rounding != RL_MX_NEAREST_EVEN) {
      const Floats step = power * relative_step;
      const Floats excess = size - (sum - power * anchor);
      sum = rounding == RL_MX_NEAREST_AWAY ? select_less(excess + excess, step, sum, sum + step)
                                           : select_less(x, 0.f, select_less(0.f, excess, sum + step, sum),
                                                         select_less(excess, 0.f, sum - step, sum));
    }
    const auto code = bits_of(sum) + (exponent >> dropped_bits);
    return Coded<Floats, std::decay_t<decltype(code)>>{code, sum - power * anchor};
  }

  // Works on each byte of a word. A byte of `negative` is 0xff or 0.
  template <class Ints>
  RL_FN Ints with_signs(Ints magnitudes, Ints negative) const {
    constexpr uint32_t kEachByte = 0x01010101;
    if (!twos_complement) return magnitudes | (negative & static_cast<int32_t>(kEachByte << (width - 1)));
    // A zero would carry into the next byte, so the top bits stay out of the addition.
    const Ints low = ((magnitudes ^ negative) & 0x7f7f7f7f) + (negative & static_cast<int32_t>(kEachByte));
    return low ^ (negative & static_cast<int32_t>(kEachByte << 7));
  }

  // Bits of `code` above the format's width are ignored, except that an integer's must be 0.
  template <class Ints>
  RL_FN auto decode(Ints code) const {
    const Ints magnitude = twos_complement ? min(code, 256 - code) : code & ((1 << (width - 1)) - 1);
    const auto as_normal = float_of((magnitude << dropped_bits) + bits_of(least_normal * 0.5f));
    auto size = min(as_normal, fma(as_normal, 2.f, -least_normal));
    if (width == 8 && !twos_complement) {
      const auto special = select_less(infinite, size, float_of(kNan), float_of(kInfinity));
      size = select_less(largest, size, special, size);
    }
    return float_of(bits_of(size) | ((code << (32 - width)) & ~kMagnitude));
  }
};

constexpr Element element_of(rl_mx_format format) {
  switch (format) {
    case RL_MX_FP8_E4M3:
      return {8, 3, -6, 448};
    case RL_MX_FP8_E5M2:
      return {8, 2, -14, 57344, 65536};
    case RL_MX_FP6_E3M2:
      return {6, 2, -2, 28};
    case RL_MX_FP6_E2M3:
      return {6, 3, 0, 7.5f};
    case RL_MX_FP4_E1M2:
      return {4, 2, 0, 1.75f};
    case RL_MX_INT8:
      return {8, 6, 0, 127.f / 64, 0, true};
    default:
      return {4, 1, 0, 6};
  }
}

// Below this, the multiplier of an NVFP4 block could overflow.
constexpr float kLeastTensorScale = 0x1p-121f;

RL_FN float tensor_scale_of(int32_t amax) {
  if (amax >= kInfinity) return float_of(kNan);
  const float scale = float_of(amax) / 2688;
  return amax == 0 ? 1 : select_less(scale, kLeastTensorScale, kLeastTensorScale, scale);
}

// 2^(field - 127), for a field from 0 to 254.
template <class Ints>
RL_FN auto power_of_two(Ints field) {
  return float_of(max(field << 23, 1 << 22));
}

// A format with all its options.
struct Codec {
  rl_mx_format format;
  Element element;
  const float* tensor_scale;  // of NVFP4, on the call's device
  rl_mx_rounding rounding = RL_MX_NEAREST_EVEN;
  bool rceil = false;
  int32_t carry = 0;  // what the other rules add to the bits of amax
  float inverse_target = 0;
  float min_amax = 0;

  // From the bits of a block's largest magnitude: its scale byte, and what its elements are multiplied by.
  // A multiplier of 0 marks a NaN scale; the caller then encodes zeros.
  template <class Ints>
  RL_FN auto scale(Ints amax) const {
    using Floats = decltype(float_of(amax));
    if (format == RL_MX_NVFP4) {
      constexpr Element kScale = element_of(RL_MX_FP8_E4M3);
      const float whole = *tensor_scale;
      const int32_t limit = whole >= kLeastTensorScale && bits_of(whole) < kInfinity ? kInfinity : 0;
      const Floats wanted = max(float_of(amax) / 6.f / whole, kScale.least_normal);
      const auto block = kScale.round(wanted, Floats(1.f), RL_MX_NEAREST_EVEN);
      return Coded<Floats, Ints>{select_less(amax, limit, block.code & 0xff, 0x7f),
                                 float_of(select_less(amax, limit, bits_of(Floats(1 / whole) / block.value), 0))};
    }
    const Ints finite = min(amax, kInfinity);
    Ints byte = max(((finite + carry) >> 23) - element.emax, 0);
    if (rceil) {
      const Ints ratio = bits_of(max(float_of(finite), min_amax) * inverse_target);
      byte = select_less(0, amax, select_less(1 << 22, ratio, (ratio + 0x7fffff) >> 23, 0), 0);
    }
    byte = min(byte, 254);
    return Coded<Floats, Ints>{select_less(amax, kInfinity, byte, 255),
                               float_of(select_less(amax, kInfinity, bits_of(power_of_two(254 - byte)), 0))};
  }

  // What a block's decoded elements are multiplied by.
  template <class Ints>
  RL_FN auto factor(Ints byte) const {
    constexpr Element kScale = element_of(RL_MX_FP8_E4M3);
    if (format == RL_MX_NVFP4) return kScale.decode(byte) * *tensor_scale;
    return float_of(select_less(byte, 255, bits_of(power_of_two(byte)), kNan));
  }
};

}  // namespace rl::mx
