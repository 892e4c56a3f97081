#include "cpu/attention/products.h"

namespace rl::cpu::attention {
namespace {

// As multiply(), to the end of the last vector and not of the last tile.
template <int kVectors = kTileVectors>
void multiply_from(int64_t at, Factors a, int rows, int inner, Panel<float> b, auto sink) {
  for (; at + int64_t{kVectors} * kLanes <= b.pitch; at += int64_t{kVectors} * kLanes) {
    for (int64_t first = 0; first < rows; first += kTileRows) {
      Tile<kTileRows, kVectors> tile;
      tile.add_product(a.from_row(first), rows - first, b.from_column(at), inner);
      tile.each(rows - first, [&](int r, int64_t c, Lanes sum) { sink((first + r) * b.pitch, at + c * kLanes, sum); });
    }
  }
  if constexpr (kVectors > 1) multiply_from<kVectors / 2>(at, a, rows, inner, b, sink);
}

}  // namespace

[[gnu::flatten]] void write_product(Factors a, int rows, int inner, Panel<float> b, float scale, float* to) {
  multiply_from(0, a, rows, inner, b,
                [=](int64_t row, int64_t at, Lanes sum) { write(sum * scale, to + row + at, Whole{}); });
}

[[gnu::flatten]] void add_product(Factors a, int rows, int inner, Panel<float> b, float* to, const float* factors) {
  multiply_from(0, a, rows, inner, b, [=](int64_t row, int64_t at, Lanes sum) {
    const Lanes factor = factors != nullptr ? read(factors + at, Whole{}) : 1.f;
    write(fma(read(to + row + at, Whole{}), factor, sum), to + row + at, Whole{});
  });
}

}  // namespace rl::cpu::attention
