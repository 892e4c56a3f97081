// The tokens engine of the CPU (see math/tokens.h).
#pragma once

#include <cstring>

#include "cpu/engines.h"
#include "math/tokens.h"

namespace rl::cpu {

inline int64_t column_multiple(const Device& /*device*/) { return 1; }
inline void clear(Device& /*device*/, void* data, size_t bytes) { std::memset(data, 0, bytes); }

// One vector of columns.
template <class Count>
struct Columns {
  int64_t first;
  Count count;

  Lanes read(const auto* row) const { return cpu::read(row + first, count); }
  void write(Lanes x, auto* row) const { cpu::write(x, row + first, count); }
  Lanes read_any(const void* row, rl_dtype dtype) const { return cpu::read_any(row, dtype, first, count); }
  void write_any(Lanes x, void* row, rl_dtype dtype) const { cpu::write_any(x, row, dtype, first, count); }
};

struct TokenTeam {
  int64_t width;

  void each(auto f) const {
    each_vector(0, width, [&](int64_t first, auto count) { f(Columns<decltype(count)>{first, count}); });
  }

  // Short runs in float, and their total in double, so that the error does not grow with the width.
  template <int kCount>
  void dots(Count<kCount> /*count*/, auto f, auto sink) const {
    constexpr int64_t kRun = 32 * kLanes;
    double totals[kCount] = {};
    for (int64_t begin = 0; begin < width; begin += kRun) {
      Lanes sums[kCount];
      std::fill_n(sums, kCount, Lanes(0.f));
      const auto add = [&](int index, Lanes a, Lanes b) { sums[index] = fma(a, b, sums[index]); };
      each_vector(begin, std::min(begin + kRun, width), [&](int64_t first, auto count) {
        f(Columns<decltype(count)>{first, count}, add);
      });
      for (int i = 0; i < kCount; ++i) totals[i] += sum_of_lanes(sums[i]);
    }
    for (int i = 0; i < kCount; ++i) sink(i, static_cast<float>(totals[i]));
  }
};

// The program is a copy, so that the compiler knows that no store changes it.
template <class Program>
[[gnu::flatten]] void run_token_range(const Program program, int64_t begin, int64_t end, int64_t width) {
  const TokenTeam team{width};
  for (int64_t token = begin; token < end; ++token) {
    program(team, token);
    if constexpr (HasScalars<Program>) program.scalars(token);
  }
}

void run_tokens(Device& device, const auto& program, int64_t tokens, int64_t width) {
  constexpr int64_t kUsualRows = 4;
  device.parallel_for(tokens, tokens * width * kUsualRows,
                      [&](int64_t begin, int64_t end) { run_token_range(program, begin, end, width); });
}

void run_scalars(Device& device, const auto& program, int64_t tokens) {
  constexpr int64_t kElementsOfEqualWork = 256;
  device.parallel_for(tokens, tokens * kElementsOfEqualWork, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) program.scalars(token);
  });
}

bool project(Device& device, const Projection& p, const Normalize& normalize, const Mixing& mixing);
PartialSums project_backward(Device& device, const Projection& p, const Pullback& pullback);

}  // namespace rl::cpu
