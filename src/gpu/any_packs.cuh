// A thread's part of an AnyIn operand, such as a weight.
#pragma once

#include "gpu/span.cuh"

namespace rl::gpu {

// For Access::kAligned, which knows the type W and so has no branches. With kEarly the packs are read at once, beside
// the row, as a small call is all latency; otherwise where they are used, from cache, which spares registers.
template <class Span, class W, bool kEarly, bool kMayBroadcast>
class KnownPacks {
  using P = Pack<W, Span::N>;

 public:
  RL_FN KnownPacks(const Span& span, Ref<AnyIn> input, float fill)
      : span_(span),
        start_(input.data + span.column(0) * P::kSize),
        dense_(input.operand.pattern == Pattern::kAligned) {
    fill_ = P::of(fill).word[0];
    if (kMayBroadcast && input.operand.pattern == Pattern::kBroadcast) {
      load_global<P::kSize>(input.data, &fill_);
      if (P::kSize == 2) fill_ *= 0x10001;
    }
    if constexpr (kEarly) Span::each([&](int k) { early_[k] = read(k); });
  }

  RL_FN Lanes<Span::N> operator()(int k) const { return (kEarly ? early_[kEarly ? k : 0] : read(k)).lanes(); }

 private:
  RL_FN P read(int k) const {
    P filled;
    RL_UNROLL
    for (uint32_t& word : filled.word) word = fill_;
    return P::read(start_ + span_.offset(k) * P::kSize, dense_ && span_.count(k) > 0, filled);
  }

  Span span_;
  const std::byte* start_;
  bool dense_;
  uint32_t fill_;
  P early_[kEarly ? Span::kDepth : 1];
};

// Any dtype and stride, read where it is used.
template <class Span>
class AnyPacks {
  static constexpr int N = Span::N;

 public:
  RL_FN AnyPacks(const Span& span, Ref<AnyIn> input, float fill) : span_(span), input_(input), fill_(fill) {
    if (input.operand.pattern == Pattern::kBroadcast) fill_ = read_number(input.data, input.operand.dtype);
  }

  RL_FN Lanes<N> operator()(int k) const {
    const Operand& operand = input_.operand;
    if (operand.pattern == Pattern::kAbsent || operand.pattern == Pattern::kBroadcast) return fill_;
    if (operand.dtype == RL_FLOAT32) return read<float>(k).lanes();
    const Pack<f16, N> halves = read<f16>(k);
    return operand.dtype == RL_FLOAT16 ? halves.lanes() : std::bit_cast<Pack<bf16, N>>(halves).lanes();
  }

 private:
  template <class W>
  RL_FN Pack<W, N> read(int k) const {
    const Operand& operand = input_.operand;
    if (operand.pattern == Pattern::kAligned && span_.count(k) >= N) [[likely]]
      return Pack<W, N>::read(input_.data + span_.column(0) * sizeof(W) + span_.offset(k) * sizeof(W));
    return Pack<W, N>::gather(input_.data + span_.column(k) * operand.strides[0], operand.strides[0], span_.count(k));
  }

  Span span_;
  Ref<AnyIn> input_;
  float fill_;
};

}  // namespace rl::gpu
