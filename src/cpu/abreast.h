// The verbs of math/program.h for rows that lie side by side in memory, as along an inner axis: each lane takes a row
// of its own, so a row's statistics are bundles too, and nothing is transposed.
#pragma once

#include <limits>

#include "cpu/blocks.h"
#include "cpu/bundle.h"

namespace rl::cpu {

inline Bundle inverse(const Bundle& x) { return reciprocal(x); }

inline Bundle logf(const Bundle& x) {
  float lanes[kBundle];
  write(x, lanes, Bundled{});
  for (float& lane : lanes) lane = ::logf(lane);
  return read(lanes, Bundled{});
}

class RowsAbreast {
 public:
  // A value is a function from a column to a Bundle.
  struct Kept {
    const float* columns;
    Bundle operator()(int64_t column) const { return read(columns + column * kBundle, Bundled{}); }
  };

  struct Exponentials {
    Bundle peak;
    Bundle total;
    Kept terms;
  };

  RowsAbreast(int64_t width, int rows, Scratch& scratch) : width_(width), rows_(rows), scratch_(scratch) {}

  // A packed copy stays in cache, where columns a power of two apart would evict each other.
  template <class T>
  Kept load(Ref<In<T>> input) {
    return keep([&](int64_t column) {
      const T* from = start_of(input, column);
      if (rows_ == kBundle) return read(from, Bundled{});
      return Bundle::of([&](int i) { return lanes_of(i) > 0 ? read(from + i * kLanes, lanes_of(i)) : Lanes(0.f); });
    });
  }

  template <class T>
  void store(Ref<Out<T>> output, auto f, auto... values) const {
    for (int64_t column = 0; column < width_; ++column) {
      T* to = start_of(output, column);
      const Bundle result = f(values(column)...);
      if (rows_ == kBundle) {
        write(result, to, Bundled{});
        continue;
      }
      unrolled<kParts>([&](int i) {
        if (lanes_of(i) > 0) write(result[i], to + i * kLanes, lanes_of(i));
      });
    }
  }

  // Adds in the order of Row::sum, so that a row has the same bits however it lies.
  Bundle sum(auto f, auto... values) const {
    const int64_t bundled = width_ / kBundle * kBundle;
    const auto every = [&](int64_t step, int64_t column, int64_t end, Bundle total) {
      for (; column < end; column += step) total = total + f(values(column)...);
      return total;
    };
    Bundle lanes[kLanes];
    int used = static_cast<int>(std::min<int64_t>(width_, kLanes));
    for (int lane = 0; lane < used; ++lane) {
      Bundle total = 0.f;
      for (int i = 0; i < kParts && bundled > 0; ++i) total = total + every(kBundle, i * kLanes + lane, bundled, 0.f);
      lanes[lane] = every(kLanes, bundled + lane, width_, total);
    }
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int lane = half; lane < used; ++lane) lanes[lane - half] = lanes[lane - half] + lanes[lane];
      used = std::min(used, half);
    }
    return used > 0 ? lanes[0] : Bundle(0.f);
  }

  Exponentials exp_sum(auto value) {
    Bundle peak = std::numeric_limits<float>::lowest();
    for (int64_t column = 0; column < width_; ++column) peak = max(peak, value(column));
    const Kept terms = keep([&](int64_t column) { return exp(value(column) - peak); });
    return {peak, sum(Same{}, terms), terms};
  }

 private:
  // Also prefetches for the rows that come next: there are more columns than streams that the hardware follows.
  template <class U, class T = typename U::Element>
  static T* start_of(Ref<U> operand, int64_t column) {
    T* start = reinterpret_cast<T*>(operand.data + column * operand.operand.strides[0]);
    for (size_t i = 0; i < kBundle; i += 64 / sizeof(T)) __builtin_prefetch(start + 2 * kBundle + i, 0, 2);
    return start;
  }

  int lanes_of(int part) const { return std::min(rows_ - part * kLanes, kLanes); }

  Kept keep(auto value) {
    float* columns = scratch_.take<float>(next_slot_++, width_ * kBundle);
    for (int64_t column = 0; column < width_; ++column) write(value(column), columns + column * kBundle, Bundled{});
    return {columns};
  }

  int64_t width_;
  int rows_;
  Scratch& scratch_;
  int next_slot_ = kMaxOperands;
};

}  // namespace rl::cpu
