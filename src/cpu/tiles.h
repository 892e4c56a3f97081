// Matrix products in tiles of registers.
#pragma once

#include <algorithm>
#include <optional>

#include "cpu/lanes.h"

#define RL_UNROLL_TILE _Pragma("GCC unroll 16")

namespace rl::cpu {

constexpr bool kManyRegisters = kLanes == 16;

// The tile that fills the registers: its sums, a row of the panel and a factor.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kManyRegisters ? 4 : 2;
constexpr int64_t kTileWidth = int64_t{kTileVectors} * kLanes;

// A matrix whose elements are read one at a time.
struct Factors {
  const float* data;
  int64_t row_step;
  int64_t inner_step;

  Factors from_row(int64_t row) const { return {data + row * row_step, row_step, inner_step}; }
};

// A matrix whose rows are read in whole tiles, so they are padded to the tile's width.
template <class T>
struct Panel {
  const T* data;
  int64_t pitch;

  Panel from_column(int64_t column) const { return {data + column, pitch}; }
};

// Sums in registers, from zero.
template <int kRows = kTileRows, int kColumns = kTileVectors>
struct Tile {
  Lanes sums[kRows][kColumns];

  [[gnu::always_inline]] Tile() {
    each(kRows, [](int /*row*/, int /*column*/, Lanes& sum) { sum = 0.f; });
  }

  // Calls f(row, column, sum) in the first rows.
  [[gnu::always_inline]] void each(int64_t rows, auto f) {
    RL_UNROLL_TILE
    for (int r = 0; r < kRows; ++r) {
      RL_UNROLL_TILE
      for (int c = 0; c < kColumns; ++c)
        if (r < rows) f(r, c, sums[r][c]);
    }
  }

  // sums[r][c] += of_row(r) * of_column(c)
  [[gnu::always_inline]] void add_outer(auto of_row, auto of_column) {
    Lanes columns[kColumns];
    RL_UNROLL_TILE
    for (int c = 0; c < kColumns; ++c) columns[c] = of_column(c);
    RL_UNROLL_TILE
    for (int r = 0; r < kRows; ++r) {
      const Lanes row = of_row(r);
      RL_UNROLL_TILE
      for (int c = 0; c < kColumns; ++c) sums[r][c] = fma(row, columns[c], sums[r][c]);
    }
  }

  // Adds the sum over k of a[r, k] * b[k, vector c]. Rows of the tile past `rows` repeat the last one.
  template <class T>
  [[gnu::always_inline]] void add_product(Factors a, int64_t rows, Panel<T> b, int64_t inner) {
    const float* from[kRows];
    RL_UNROLL_TILE
    for (int r = 0; r < kRows; ++r) from[r] = a.from_row(std::min<int64_t>(r, rows - 1)).data;
    for (int64_t k = 0; k < inner; ++k)
      add_outer([&](int r) { return from[r][k * a.inner_step]; },
                [&](int64_t c) { return read(b.data + k * b.pitch + c * kLanes, Whole{}); });
  }

  // Adds the dot products of row r of `a` and row c of `b`, spread over the lanes: sum_of_lanes() finishes one.
  // Meanwhile, what lies `ahead` elements further in `b` is fetched into L2.
  template <class A, class B>
  [[gnu::always_inline]] void add_dots(const A* const (&a)[kRows], const B* const (&b)[kColumns], int64_t inner,
                                       std::optional<int64_t> ahead = {}) {
    each_vector(0, inner, [&](int64_t at, auto count) {
      const auto of_column = [&](int c) {
        if (ahead) __builtin_prefetch(b[c] + at + *ahead, 0, 2);
        return read(b[c] + at, count);
      };
      add_outer([&](int r) { return read(a[r] + at, count); }, of_column);
    });
  }
};

// Gives sink(row, at, lanes) the sum over k of a[row, k] * b[k, at onwards], up to the end of the tile of `width`.
// Call it from a [[gnu::flatten]] function, or the sums may leave the registers.
template <class T>
void multiply(Factors a, int64_t rows, int64_t inner, Panel<T> b, int64_t width, auto sink) {
  for (int64_t at = 0; at < width; at += kTileWidth) {
    for (int64_t first = 0; first < rows; first += kTileRows) {
      Tile<> tile;
      tile.add_product(a.from_row(first), rows - first, b.from_column(at), inner);
      tile.each(rows - first, [&](int r, int64_t c, Lanes sum) { sink(first + r, at + c * kLanes, sum); });
    }
  }
}

}  // namespace rl::cpu
