#include "cpu/random.h"

#include "cpu/bundle.h"
#include "math/philox.h"

namespace rl::cpu {
namespace {

auto factors(Words random, DropoutRate rate) {
  const auto number = hn::BitCast(kI32, hn::ShiftRight<8>(random.v));
  return hn::IfThenZeroElse(hn::RebindMask(kF32, hn::Lt(number, hn::Set(kI32, rate.threshold))), Lanes(rate.scale).v);
}

// Draws that go through the rounds in step, for the reason that a Bundle does.
template <int kCount>
struct Draws {
  hn::Vec<decltype(kU32)> parts[kCount];

  Draws() = default;
  explicit Draws(uint32_t scalar) {
    for (auto& part : parts) part = Words(scalar).v;
  }

  friend Draws operator^(Draws a, const Draws& b) {
    for (int i = 0; i < kCount; ++i) a.parts[i] = hn::Xor(a.parts[i], b.parts[i]);
    return a;
  }

  friend Several<Draws, 2> multiply_wide(const Draws& a, uint32_t b) {
    Several<Draws, 2> halves;
    for (int i = 0; i < kCount; ++i) {
      const auto product = multiply_wide(Words(a.parts[i]), b);
      halves[0].parts[i] = product[0].v;
      halves[1].parts[i] = product[1].v;
    }
    return halves;
  }
};

// Fills in the 4 * kCount * kLanes factors from `counter` on.
template <int kCount>
void draw(uint64_t seed, DropoutRate rate, uint64_t counter, float* mask) {
  const Words start(static_cast<uint32_t>(counter));
  Draws<kCount> low;
  Draws<kCount> high(static_cast<uint32_t>(counter >> 32));
  for (int i = 0; i < kCount; ++i) {
    low.parts[i] = hn::Add(start.v, hn::Iota(kU32, i * kLanes));
    high.parts[i] = hn::Sub(high.parts[i], hn::VecFromMask(kU32, hn::Lt(low.parts[i], start.v)));
  }
  const auto words = philox(seed, low, high);
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) {
    const auto of = [&](int word) { return factors(words[word].parts[i], rate); };
    hn::StoreInterleaved4(of(0), of(1), of(2), of(3), kF32, mask + i * 4 * kLanes);
  }
}

// Adjacent elements use all four words of each draw.
const float* draw_adjacent(uint64_t seed, DropoutRate rate, int64_t first, int64_t count, float* mask) {
  const int64_t skipped = first % 4;
  int64_t at = 0;
  for (; at + 4 * kBundle <= skipped + count; at += 4 * kBundle) draw<kParts>(seed, rate, (first + at) / 4, mask + at);
  for (; at < skipped + count; at += 4 * kLanes) draw<1>(seed, rate, (first + at) / 4, mask + at);
  return mask + skipped;
}

const float* draw_apart(uint64_t seed, DropoutRate rate, int64_t first, int64_t step, int64_t count, float* mask) {
  for (int64_t at = 0; at < count; at += kLanes) {
    uint32_t low[kLanes];
    uint32_t high[kLanes];
    uint32_t which[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      const uint64_t index = first + (at + i) * step;
      low[i] = static_cast<uint32_t>(index >> 2);
      high[i] = static_cast<uint32_t>(index >> 34);
      which[i] = index % 4;
    }
    const auto words = philox(seed, Words(hn::LoadU(kU32, low)), Words(hn::LoadU(kU32, high)));
    auto chosen = words[0].v;
    for (int word = 1; word < 4; ++word)
      chosen = hn::IfThenElse(hn::Eq(hn::LoadU(kU32, which), hn::Set(kU32, word)), words[word].v, chosen);
    hn::StoreU(factors(chosen, rate), kF32, mask + at);
  }
  return mask;
}

}  // namespace

[[gnu::flatten]] const float* draw_mask(uint64_t seed, DropoutRate rate, int64_t first, int64_t step, int64_t count,
                                        Scratch& scratch, int slot) {
  float* mask = scratch.take<float>(slot, count + int64_t{8} * kLanes);
  return step == 1 ? draw_adjacent(seed, rate, first, count, mask) : draw_apart(seed, rate, first, step, count, mask);
}

}  // namespace rl::cpu
