// A thread's part of an operand whose dtype is known only at run time, such as a weight.
#pragma once

#include "gpu/span.cuh"

namespace rl::gpu {

// It is read where it is used, from cache, and so holds no registers. With kEarly, up to 16 bytes of each pack are
// read at once instead, beside the row: a small call is all latency.
template <class Span, bool kEarly>
class AnyPacks {
  static constexpr int N = Span::N;

 public:
  RL_FN AnyPacks(const Span& span, Ref<AnyIn> input, float fill) : span_(span), input_(input), fill_(fill) {
    if (input.operand.pattern == Pattern::kBroadcast) fill_ = read_number(input.data, input.operand.dtype);
    if constexpr (kEarly) Span::each([&](int k) { early_[k] = whole(k) ? head(k) : Head{}; });
  }

  RL_FN Lanes<N> operator()(int k) const {
    const Operand& operand = input_.operand;
    if (whole(k)) {
      const Head first = kEarly ? early_[kEarly ? k : 0] : head(k);
      if (operand.dtype != RL_FLOAT32) return widen(starting_with<f16>(first));
      auto floats = starting_with<float>(first);
      if constexpr (N == 8) load_global<16>(address(k) + 16, floats.word + 4);
      return floats.lanes();
    }
    if (Span::kAligned || operand.pattern == Pattern::kAbsent || operand.pattern == Pattern::kBroadcast) return fill_;
    if (operand.dtype != RL_FLOAT32) return widen(Pack<f16, N>::gather(address(k), operand.strides[0], span_.count(k)));
    return Pack<float, N>::gather(address(k), operand.strides[0], span_.count(k)).lanes();
  }

 private:
  using Head = Pack<float, 4>;

  RL_FN bool whole(int k) const { return input_.operand.pattern == Pattern::kAligned && span_.count(k) >= N; }
  RL_FN const std::byte* address(int k) const { return input_.data + span_.column(k) * input_.operand.strides[0]; }

  RL_FN Head head(int k) const {
    Head first{};
    if (N == 8 || input_.operand.dtype == RL_FLOAT32)
      load_global<16>(address(k), first.word);
    else
      load_global<8>(address(k), first.word);
    return first;
  }

  template <class T>
  RL_FN static Pack<T, N> starting_with(Head first) {
    Pack<T, N> pack;
    RL_UNROLL
    for (int i = 0; i < 4 && i < pack.kWords; ++i) pack.word[i] = first.word[i];
    return pack;
  }

  RL_FN Lanes<N> widen(Pack<f16, N> halves) const {
    if (input_.operand.dtype == RL_FLOAT16) return halves.lanes();
    return std::bit_cast<Pack<bf16, N>>(halves).lanes();
  }

  Span span_;
  Ref<AnyIn> input_;
  float fill_;
  Head early_[kEarly ? Span::kDepth : 1];
};

}  // namespace rl::gpu
