#include "cpu/random.h"

#include "cpu/lanes.h"
#include "math/philox.h"

namespace rl::cpu {
namespace {

auto factors(Words random, DropoutRate rate) {
  const auto number = hn::BitCast(kI32, hn::ShiftRight<8>(random.v));
  return hn::IfThenZeroElse(hn::RebindMask(kF32, hn::Lt(number, hn::Set(kI32, rate.threshold))), Lanes(rate.scale).v);
}

// Adjacent elements use all four words of each draw.
const float* draw_adjacent(uint64_t seed, DropoutRate rate, int64_t first, int64_t count, float* mask) {
  const int64_t skipped = first % 4;
  for (int64_t at = 0; at < skipped + count; at += int64_t{4} * kLanes) {
    const uint64_t counter = first / 4 + at / 4;
    const Words start(static_cast<uint32_t>(counter));
    const auto low = hn::Add(start.v, hn::Iota(kU32, 0));
    const auto carry = hn::VecFromMask(kU32, hn::Lt(low, start.v));
    const auto words = philox(seed, Words(low), Words(hn::Sub(Words(static_cast<uint32_t>(counter >> 32)).v, carry)));
    hn::StoreInterleaved4(factors(words[0], rate), factors(words[1], rate), factors(words[2], rate),
                          factors(words[3], rate), kF32, mask + at);
  }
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
