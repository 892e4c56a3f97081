// As many int32 as Lanes has floats, for code that works on a float's bits.
#pragma once

#include "cpu/lanes.h"

namespace rl::cpu {

struct Ints {
  hn::Vec<decltype(kI32)> v;

  Ints(decltype(v) vector) : v(vector) {}
  Ints(int32_t scalar) : v(hn::Set(kI32, scalar)) {}

  friend Ints operator+(Ints a, Ints b) { return hn::Add(a.v, b.v); }
  friend Ints operator-(Ints a, Ints b) { return hn::Sub(a.v, b.v); }
  friend Ints operator&(Ints a, Ints b) { return hn::And(a.v, b.v); }
  friend Ints operator|(Ints a, Ints b) { return hn::Or(a.v, b.v); }
  friend Ints operator^(Ints a, Ints b) { return hn::Xor(a.v, b.v); }
  friend Ints operator<<(Ints a, int bits) { return hn::ShiftLeftSame(a.v, bits); }
  friend Ints operator>>(Ints a, int bits) { return hn::ShiftRightSame(a.v, bits); }
  friend Ints max(Ints a, Ints b) { return hn::Max(a.v, b.v); }
  friend Ints min(Ints a, Ints b) { return hn::Min(a.v, b.v); }
  friend Ints select_less(Ints a, Ints b, Ints yes, Ints no) { return hn::IfThenElse(hn::Lt(a.v, b.v), yes.v, no.v); }
  friend Lanes float_of(Ints bits) { return hn::BitCast(kF32, bits.v); }
};

inline Ints bits_of(Lanes x) { return hn::BitCast(kI32, x.v); }
inline Lanes operator/(Lanes a, Lanes b) { return hn::Div(a.v, b.v); }

constexpr hn::Rebind<uint8_t, decltype(kF32)> kU8;

Ints read_bytes(const uint8_t* from, auto count) { return hn::PromoteTo(kI32, load_lanes(kU8, from, count)); }

// The low byte of each lane.
void write_bytes(Ints x, uint8_t* to, auto count) {
  store_lanes(hn::TruncateTo(kU8, hn::BitCast(kU32, x.v)), kU8, to, count);
}

// Two vectors in one, with 16 bits for each of their lanes.
constexpr hn::Repartition<int16_t, decltype(kF32)> kHalves;

inline Ints lower_halves(Ints first, Ints second) {
  return hn::BitCast(kI32, hn::ConcatEven(kHalves, hn::BitCast(kHalves, second.v), hn::BitCast(kHalves, first.v)));
}
inline Ints upper_halves(Ints first, Ints second) {
  return hn::BitCast(kI32, hn::ConcatOdd(kHalves, hn::BitCast(kHalves, second.v), hn::BitCast(kHalves, first.v)));
}
inline Ints signs_of_halves(Ints x) { return hn::BitCast(kI32, hn::BroadcastSignBit(hn::BitCast(kHalves, x.v))); }

// The low byte, or nibble, of each half.
inline void write_bytes_of_halves(Ints x, uint8_t* to) {
  constexpr hn::Rebind<uint8_t, decltype(kHalves)> kBytes;
  hn::StoreU(hn::TruncateTo(kBytes, hn::BitCast(hn::RebindToUnsigned<decltype(kHalves)>(), x.v)), kBytes, to);
}
inline void write_nibbles_of_halves(Ints x, uint8_t* to) { write_bytes((x & 0xf) | (x >> 12 & 0xf0), to, Whole{}); }

// Nibbles come in pairs, the even lane in the low one.
constexpr hn::Repartition<uint64_t, decltype(kF32)> kPairs;
constexpr hn::Rebind<uint8_t, decltype(kPairs)> kPairBytes;

// An even lane keeps its neighbour in its high nibble.
Ints read_nibbles(const uint8_t* from, auto count) {
  uint8_t bytes[kLanes / 2] = {};
  std::memcpy(bytes, from, count / 2);
  const auto wide = hn::PromoteTo(hn::Rebind<uint32_t, decltype(kPairs)>(), hn::LoadU(kPairBytes, bytes));
  const auto pairs = hn::PromoteTo(kPairs, wide);
  return hn::BitCast(kI32, hn::Or(pairs, hn::ShiftLeft<28>(pairs)));
}

void write_nibbles(Ints x, uint8_t* to, auto count) {
  const auto pairs = hn::BitCast(kPairs, (x & 0xf).v);
  uint8_t bytes[kLanes / 2];
  hn::StoreU(hn::TruncateTo(kPairBytes, hn::Or(pairs, hn::ShiftRight<28>(pairs))), kPairBytes, bytes);
  std::memcpy(to, bytes, count / 2);
}

}  // namespace rl::cpu
