// What the kernels that load through registers share: operands of any dtype and strides, products 32 deep, and the
// results' way out.
//
// A float32 operand is the sum of three bf16 parts, and six of the nine products of parts reach float32's precision.
#pragma once

#include "gpu/fragments.cuh"
#include "math/activations.h"
#include "math/product.h"

namespace rl::gpu {

constexpr int kSlab = 32;  // of the depth

template <class T>
constexpr int kParts = std::is_same_v<T, float> ? 3 : 1;

// The parts of two float32 operands that are multiplied. Tensor cores round toward zero, so their sums stay short, and
// the large terms come last.
constexpr int kPartPairs = 6;
RL_FN int2 part_pair(int i) {
  return {i == 0 ? 2 : i == 2 || i == 3, i == 1 ? 2 : i == 2 || i == 4};  // 2 0, 0 2, 1 1, 1 0, 0 1, 0 0
}

// Eight elements as the tensor cores take them, the largest part first.
template <class T>
struct Parts {
  uint32_t words[kParts<T>][4];

  RL_FN static Parts of(const Pack<T, 8>& pack) {
    Parts parts;
    RL_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kParts<T> == 1)
        parts.words[0][i] = pack.word[i];
      else
        parts.split(i, __uint_as_float(pack.word[2 * i]), __uint_as_float(pack.word[2 * i + 1]));
    }
    return parts;
  }

 private:
  // An infinity goes into the last part, which meets only the other operand's first: a lesser part may be zero or have
  // the other sign, and would give NaN. Its own first part is ±1. Others are cut off, as rounding up could overflow.
  RL_FN void split(int i, float a, float b) {
    const auto head = [](float x) {
      return fabsf(x) == INFINITY ? copysignf(1, x) : __uint_as_float(__float_as_uint(x) & 0xffff0000);
    };
    const auto finite = [](float x, float whole) { return fabsf(whole) == INFINITY ? 0 : x; };
    const float rest_a = a - head(a);
    const float rest_b = b - head(b);
    words[0][i] = __byte_perm(__float_as_uint(head(a)), __float_as_uint(head(b)), 0x7632);
    words[1][i] = narrow_pair(finite(rest_a, a), finite(rest_b, b), bf16{});
    words[2][i] = narrow_pair(rest_a - widen_half(words[1][i], false, bf16{}),
                              rest_b - widen_half(words[1][i], true, bf16{}), bf16{});
  }
};

// sums[n] (16 x 8) += a (16 x 32) . b[n] (8 x 32)^T, where a[part] has the fragments of each half of the depth.
template <class T, int kCount>
RL_FN void add_slab(float (&sums)[kCount][4], const uint32_t (&a)[kParts<T>][2][4], const Parts<T> (&b)[kCount]) {
  const auto add = [&](float(&to)[kCount][4], int of_a, int of_b) {
    RL_UNROLL
    for (int half = 0; half < 2; ++half) {
      RL_UNROLL
      for (int n = 0; n < kCount; ++n)
        multiply_add<std::conditional_t<kParts<T> == 1, T, bf16>>(to[n], a[of_a][half], b[n].words[of_b][2 * half],
                                                                  b[n].words[of_b][2 * half + 1]);
    }
  };
  if constexpr (kParts<T> == 1) {
    add(sums, 0, 0);
  } else {
    float slab[kCount][4] = {};
    RL_UNROLL
    for (int i = 0; i < kPartPairs; ++i) add(slab, part_pair(i).x, part_pair(i).y);
    RL_UNROLL
    for (int i = 0; i < 4 * kCount; ++i) sums[i / 4][i % 4] += slab[i / 4][i % 4];
  }
}

// Eight elements of a row from column k on, and zeros from `depth` on. With kWhole, they are aligned and all there.
// With kOnce, this multiprocessor will not read them again.
template <class T, bool kWhole, bool kOnce = false>
RL_FN Pack<T, 8> read_eight(const Matrix& operand, const std::byte* row, int64_t k, int64_t depth) {
  if constexpr (kWhole && kOnce && sizeof(T) == 2) {
    Pack<T, 8> pack;
    load_past_l1(row + k * sizeof(T), pack.word);
    return pack;
  } else if constexpr (kWhole) {
    return Pack<T, 8>::read(row + k * sizeof(T));
  } else {
    const int count = k >= depth ? 0 : min(depth - k, int64_t{8});
    if (operand.aligned && count % 8 == 0) return Pack<T, 8>::read(row + k * sizeof(T), count > 0);
    return Pack<T, 8>::gather(row + k * operand.column_step, operand.column_step, count);
  }
}

// Finishes four adjacent columns, in any row.
template <class T>
class Finisher {
 public:
  RL_FN Finisher(const Product& product, int64_t column)
      : p_(product), column_(column), count_(min(product.columns - column, int64_t{4})) {
    bias_ = Lanes<4>::of(
        [&](int i) { return p_.bias && i < count_ ? read_number(p_.bias.at(0, column + i), p_.bias.dtype) : 0; });
  }

  RL_FN void operator()(int64_t row, Lanes<4> sums) const {
    if (count_ <= 0) return;
    sums = sums + bias_;
    if (p_.accumulates)
      sums = sums + Pack<float>::gather(p_.linear.at(row, column_), p_.linear.column_step, count_).lanes();
    if (p_.linear) p_.linear.dtype == RL_FLOAT32 ? write<float>(p_.linear, row, sums) : write<T>(p_.linear, row, sums);
    if (p_.activated) write<T>(p_.activated, row, activate(p_.tanh_form ? RL_GELU_TANH : RL_GELU, sums));
  }

 private:
  template <class Element>
  RL_FN void write(const Matrix& result, int64_t row, Lanes<4> values) const {
    const auto pack = Pack<Element, 4>::of(values);
    if (result.aligned && count_ == 4) return pack.write(result.at(row, column_));
    pack.scatter(result.at(row, column_), result.column_step, 0, count_);
  }

  const Product& p_;
  int64_t column_;
  int count_;
  Lanes<4> bias_;
};

}  // namespace rl::gpu
