// MX quantization as a sink of the map and rows engines. A block lies in one pack each of adjacent lanes.
#pragma once

#include "gpu/mx/codes.cuh"
#include "gpu/piece.cuh"
#include "ops/mx_blocks.h"

namespace rl::gpu {

template <class T, class Span>
RL_FN Pack<T, Span::N> zero_past_end(const Span& span, int k, Lanes<Span::N> x) {
  if constexpr (!Span::kAligned) x = Lanes<Span::N>::of([&](int i) { return i < span.count(k) ? x[i] : 0.f; });
  return Pack<T, Span::N>::of(x);
}

// Every thread of a warp must call it. The other roundings would double the code of each of the engines' many kernels.
template <class T, bool kAnyRounding = false, class Span, Keeping kKeeping, class Weight, bool kWholeRows>
RL_FN void store_mx(const Piece<Span, kKeeping, Weight, kWholeRows>& row, const mx::Sink& sink, Ref<Counter> counter,
                    auto f, auto... values) {
  constexpr int N = Span::N;
  constexpr int kDepth = Span::kDepth;
  const mx::Blocks& blocks = sink.blocks;
  const int64_t index = reinterpret_cast<intptr_t>(counter.data) >> sink.row_shift;
  const bool nibbles = sink.codec.element.nibbles();
  row.each_span([&](const Span& span) {
    const auto results = row.apply(f, values(span)...);
    Several<Pack<T, N>, kDepth> packs{};
    int32_t amax[kDepth] = {};
    repeat<kDepth>([&](int k) {
      if (span.count(k) <= 0) return;
      packs[k] = zero_past_end<T>(span, k, results(k));
      amax[k] = amax_of(packs[k]);
    });

    // A narrow row has so few lanes that several of a thread's packs lie in one block.
    const int step = span.offset(1);
    RL_UNROLL
    for (int apart = 1; apart < kDepth; apart *= 2)
      if (apart * step < blocks.size) repeat<kDepth>([&](int k) { amax[k] = ::max(amax[k], amax[k ^ apart]); });
    const int lanes = ::min(step, blocks.size) / static_cast<unsigned>(N);
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2)
      repeat<kDepth>([&](int k) { amax[k] = ::max(amax[k], shuffle_xor(amax[k], distance)); });

    // The lanes of a block now agree, so two neighbours share the work on two packs' scales.
    constexpr int kShared = kDepth > 1 ? 2 : 1;
    const int own = lanes > 1 ? threadIdx.y % kShared : 0;
    float multipliers[kDepth];
    bool any_nan = false;
    repeat<kDepth / kShared>([&](int pair) {
      const int k = pair * kShared;
      const auto scale = sink.codec.scale(own == 0 ? amax[k] : amax[k + kShared - 1]);
      const auto column = span.column(k + own) - own * N;
      if ((column & (blocks.size - 1)) == 0 && span.count(k + own) + own * N > 0)
        blocks.scale(index, column >> sink.size_log2, 0) = scale.code;
      float other = kShared > 1 ? shuffle_xor(scale.value, 1) : scale.value;
      if (lanes == 1) other = scale.value;
      multipliers[k] = own == 0 ? scale.value : other;
      multipliers[k + kShared - 1] = own == 0 ? other : scale.value;
      any_nan |= fminf(scale.value, other) == 0;
    });

    const auto codes = encode<kAnyRounding>(sink.codec, packs, any_nan, [&](int k, int) { return multipliers[k]; });
    const int64_t first = index * blocks.length + span.column(0);
    if constexpr (Span::kAligned) {
      uint8_t* data = blocks.data + (first >> nibbles);
      repeat<kDepth>([&](int k) {
        if (span.count(k) > 0) codes[k].write(data, k * step, nibbles);
      });
    } else {
      repeat<kDepth>([&](int k) { codes[k].scatter(blocks.data, first + k * step, nibbles, span.count(k)); });
    }
  });
}

}  // namespace rl::gpu
