// The verbs of math/program.h on the CPU. One thread takes a row, and passes after the first find it in cache.
#pragma once

#include <limits>

#include "cpu/blocks.h"
#include "cpu/bundle.h"
#include "cpu/copy_tile.h"
#include "cpu/random.h"

namespace rl::cpu {

// A value is a function from (first column, count of lanes) to Lanes or a Bundle.
template <class T>
auto dense(const T* row) {
  return [row](int64_t at, auto count) { return read(row + at, count); };
}

template <bool kSinglePass>
class Row {
 public:
  // Loading a row starts to prefetch the one `ahead` rows on, during the passes that would leave memory idle.
  Row(int64_t width, Scratch& scratch, int64_t ahead) : width_(width), scratch_(scratch), ahead_(ahead) {}

  float width() const { return static_cast<float>(width_); }
  void stop() { stopped_ = true; }
  bool stopped() const { return stopped_; }

  template <class T>
  auto load(Ref<In<T>> input) {
    const auto* row = reinterpret_cast<const T*>(input.data);
    if (loads_ < kMostPrefetched) upcoming_[loads_++] = {input.data + ahead_ * input.operand.strides[1], sizeof(T)};
    return dense(row);
  }

  template <class T>
  auto load(Ref<OptionalIn<T>> input) const {
    const auto* row = input.operand.present() ? reinterpret_cast<const T*>(input.data) : nullptr;
    return [row](int64_t at, auto count) {
      return row != nullptr ? read(row + at, count) : LanesFor<decltype(count)>(0.f);
    };
  }

  auto load(Ref<AnyIn> input, float fill) {
    const Operand& operand = input.operand;
    const int slot = next_slot_++;
    std::byte* row = input.data;
    if (operand.pattern == Pattern::kAbsent || operand.pattern == Pattern::kBroadcast) {
      fill = at(input, 0, fill);
      row = nullptr;
    } else if (operand.pattern == Pattern::kStrided) {
      const int size = size_of(operand.dtype);
      row = scratch_.take(slot, width_ * size);
      copy_tile({input.data, 0, operand.strides[0]}, {row, 0, size}, 1, width_, size);
    }
    return [row, fill, dtype = operand.dtype](int64_t at, auto count) {
      return row != nullptr ? read_any(row, dtype, at, count) : LanesFor<decltype(count)>(fill);
    };
  }

  static auto derive(auto f, auto... values) {
    return [=](int64_t at, auto count) { return f(values(at, count)...); };
  }

  auto dropout_mask(Ref<Counter> counter, int64_t seed, DropoutRate rate) {
    const auto first = reinterpret_cast<intptr_t>(counter.data);
    return dense(draw_mask(seed, rate, first, counter.operand.strides[0], width_, scratch_, next_slot_++));
  }

  static auto one_hot(int64_t column) {
    return [column](int64_t at, auto count) -> LanesFor<decltype(count)> {
      if constexpr (std::is_same_v<decltype(count), Bundled>) {
        if (column < at || column >= at + kBundle) return 0.f;
        return Bundle::of([&](int i) { return unit_lane(column - at - i * kLanes); });
      } else {
        return unit_lane(column - at);
      }
    };
  }

  template <class T>
  auto store(Ref<Out<T>> output, auto f, auto... values) const {
    auto* row = reinterpret_cast<T*>(output.data);
    each([&](int64_t at, auto count) { write(f(values(at, count)...), row + at, count); });
    return dense(row);
  }

  template <class T>
  void store_pair(Ref<Out<T>> first, Ref<Out<T>> second, auto f, auto... values) const {
    each([&](int64_t at, auto count) {
      const auto results = f(values(at, count)...);
      write(results[0], reinterpret_cast<T*>(first.data) + at, count);
      write(results[1], reinterpret_cast<T*>(second.data) + at, count);
    });
  }

  void accumulate(Ref<ColumnSum> sum, auto f, auto... values) const {
    if (!sum.operand.present()) return;
    auto* sums = reinterpret_cast<float*>(sum.data);
    each([&](int64_t at, auto count) { write(read(sums + at, count) + f(values(at, count)...), sums + at, count); });
  }

  // Floats add up within a stretch and doubles between stretches, so the error does not grow with the width.
  auto sum(auto f, auto... values) const {
    constexpr int kCount = kCountOf<decltype(f(values(0, kLanes)...))>;
    const auto terms = [&](int64_t at, auto count) {
      if constexpr (kSinglePass) prefetch(at, count);
      return f(values(at, count)...);
    };
    Several<float, kCount> sums;
    double totals[kCount] = {};
    int64_t begin = 0;
    do {
      const auto stretch = fold<kCount>(begin, std::min(begin + kStretch, width_), 0.f, std::plus{}, terms);
      for (int i = 0; i < kCount; ++i) sums[i] = sum_of_lanes(stretch[i]);
      if (width_ <= kStretch) return unwrap_one(sums);
      for (int i = 0; i < kCount; ++i) totals[i] += sums[i];
      begin += kStretch;
    } while (begin < width_);
    std::copy_n(totals, kCount, sums.items);
    return unwrap_one(sums);
  }

  // Keeps the terms for a second pass, because computing them again costs more than the cache traffic.
  auto exp_sum(auto value) {
    const auto larger = [](const auto& a, const auto& b) { return max(a, b); };
    const float peak = max_of_lanes(fold<1>(0, width_, std::numeric_limits<float>::lowest(), larger, value)[0]);
    const auto terms = derive([peak](const auto& x) { return exp(x - peak); }, value);
    if constexpr (kSinglePass) {
      return Exponentials<decltype(terms)>{peak, sum(Same{}, terms), terms};
    } else {
      float* kept = scratch_.take<float>(next_slot_++, width_ + kLanes);
      const float total = sum(Same{}, [&](int64_t at, auto count) {
        prefetch(at, count);
        const auto term = terms(at, count);
        write(term, kept + at, unmasked(count));
        return term;
      });
      const auto again = [kept](int64_t at, auto count) { return read(kept + at, unmasked(count)); };
      return Exponentials<decltype(again)>{peak, total, again};
    }
  }

  static Lanes broadcast(float x) { return x; }
  static int64_t index(Ref<PerRow> indices) { return load_index(indices.data, indices.operand.dtype); }

  // check_indices has seen them all.
  static bool admit(int64_t /*index*/, int64_t /*limit*/, const char* /*label*/) { return true; }

  static float get(Ref<PerRow> number, float fallback) { return at(number, 0, fallback); }

  static void set(Ref<PerRow> number, float x) {
    if (number.operand.present()) write_any(x, number.data, number.operand.dtype, 0, 1);
  }

  template <class U>
  static float at(Ref<U> input, int64_t column, float fallback) {
    const Operand& operand = input.operand;
    if (!operand.present()) return fallback;
    const int64_t step = is_streamed(U::kRole) ? size_of(operand.dtype) : operand.strides[0];
    return first_lane(read_any(input.data + column * step, operand.dtype, 0, 1));
  }

 private:
  static constexpr int kMostPrefetched = 3;

  static Bundled unmasked(Bundled count) { return count; }
  static Whole unmasked(int /*count*/) { return {}; }

  void prefetch(int64_t at, auto count) const {
    const int elements = std::is_same_v<decltype(count), Bundled> ? kBundle : 1;
    for (int i = 0; i < loads_; ++i) {
      const auto [row, size] = upcoming_[i];
      for (int64_t line = 0; line < elements * size; line += 64) hwy::Prefetch(row + at * size + line);
    }
  }

  void each(auto body) const {
    each_bundle(0, width_, [&](int64_t at, auto count) {
      prefetch(at, count);
      body(at, count);
    });
  }

  template <int kCount>
  static Several<Lanes, kCount> fold(int64_t at, int64_t end, float identity, auto combine, auto value) {
    Several<Lanes, kCount> totals;
    std::fill_n(totals.items, kCount, identity);
    if (at + kBundle <= end) {
      Several<Bundle, kCount> chains;
      for (int i = 0; i < kCount; ++i) chains[i] = identity;
      for (; at + kBundle <= end; at += kBundle) {
        const auto terms = as_several(value(at, Bundled{}));
#pragma GCC unroll 4
        for (int i = 0; i < kCount; ++i) chains[i] = combine(chains[i], terms[i]);
      }
      for (int i = 0; i < kCount; ++i) {
        totals[i] = chains[i][0];
        for (int part = 1; part < kParts; ++part) totals[i] = combine(totals[i], chains[i][part]);
      }
    }
    for (; at < end; at += kLanes) {
      const int count = static_cast<int>(std::min<int64_t>(end - at, kLanes));
      const auto terms = as_several(value(at, count));
      for (int i = 0; i < kCount; ++i) totals[i] = combine(totals[i], first_n(terms[i], count, identity));
    }
    return totals;
  }

  struct Upcoming {
    const std::byte* row;
    int64_t element_size;
  };

  int64_t width_;
  Scratch& scratch_;
  int64_t ahead_;
  Upcoming upcoming_[kMostPrefetched] = {};
  int loads_ = 0;
  int next_slot_ = kMaxOperands;
  bool stopped_ = false;
};

}  // namespace rl::cpu
