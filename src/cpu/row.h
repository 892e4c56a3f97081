// The verbs of math/program.h on the CPU. One thread takes a row, and passes after the first find it in cache.
#pragma once

#include <limits>
#include <utility>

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

template <bool kSinglePass, class... Uses>
class Row {
 public:
  // While a pass computes from cache, it prefetches the row `ahead` rows on, so that memory is never idle: the first
  // sum fetches the outputs, and the passes that write fetch the inputs.
  Row(int64_t width, Scratch& scratch, int64_t ahead, Ref<Uses>... operands)
      : width_(width), scratch_(scratch), upcoming_{upcoming(operands, ahead)...} {}

  float width() const { return static_cast<float>(width_); }
  void stop() { stopped_ = true; }
  bool stopped() const { return stopped_; }

  template <class T>
  static auto load(Ref<In<T>> input) {
    return dense(reinterpret_cast<const T*>(input.data));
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

  // For sinks: a row rounded to T, in scratch memory.
  template <class T>
  std::span<const T> stage(auto f, auto... values) {
    T* row = scratch_.take<T>(next_slot_++, width_);
    each([&](int64_t at, auto count) { write(f(values(at, count)...), row + at, count); });
    return {row, static_cast<size_t>(width_)};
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
  auto sum(auto f, auto... values) {
    constexpr int kCount = kCountOf<decltype(f(values(0, kLanes)...))>;
    const bool first = !std::exchange(summed_, true);
    const auto terms = [&](int64_t at, auto count) {
      if (first) prefetch<kSinglePass ? Role::kIn : Role::kOut>(at, count);
      return f(values(at, count)...);
    };
    Several<float, kCount> sums;
    double totals[kCount] = {};
    int64_t begin = 0;
    do {
      auto stretch = fold<kCount>(begin, std::min(begin + kStretch, width_), 0.f, std::plus{}, terms);
      unrolled<kCount>([&](int i) { sums[i] = sum_of_lanes(stretch[i]); });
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
      fetched_inputs_ = true;
      const float total = sum(Same{}, [&](int64_t at, auto count) {
        prefetch<Role::kIn>(at, count);
        const auto term = terms(at, count);
        write(term, kept + at, unmasked(count));
        return term;
      });
      const auto again = [kept](int64_t at, auto count) { return read(kept + at, unmasked(count)); };
      return Exponentials<decltype(again)>{peak, total, again};
    }
  }

  static bool leads() { return true; }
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
  static Bundled unmasked(Bundled count) { return count; }
  static Whole unmasked(int /*count*/) { return {}; }

  template <class U>
  static const std::byte* upcoming(Ref<U> operand, int64_t ahead) {
    constexpr int kAheadInOnlyRow = 2048;  // bytes
    if (operand.operand.strides[1] == 0) return operand.data + kAheadInOnlyRow;
    if (U::kRole == Role::kOut && ahead > 0) --ahead;  // its prefetch comes a pass before its use anyway
    return operand.data + ahead * operand.operand.strides[1];
  }

  template <Role kRole, class Count>
  void prefetch(int64_t at, Count /*count*/) const {
    constexpr int kElements = std::is_same_v<Count, Bundled> ? kBundle : 1;
    const auto fetch = [&]<class U>(const std::byte* row) {
      if constexpr (U::kRole == kRole) {
        constexpr int kSize = kElementSize<U>;
        for (int line = 0; line < kElements * kSize; line += 64) __builtin_prefetch(row + at * kSize + line);
      }
    };
    int i = 0;
    (fetch.template operator()<Uses>(upcoming_[i++]), ...);
  }

  void each(auto body) const {
    each_bundle(0, width_, [&](int64_t at, auto count) {
      if (!fetched_inputs_) prefetch<Role::kIn>(at, count);
      body(at, count);
    });
  }

  template <int kCount>
  static Several<Lanes, kCount> fold(int64_t at, int64_t end, float identity, auto combine, auto value) {
    Several<Lanes, kCount> totals;
    unrolled<kCount>([&](int i) { totals[i] = identity; });
    if (at + kBundle <= end) {
      Several<Bundle, kCount> chains;
      unrolled<kCount>([&](int i) { chains[i] = identity; });
      for (; at + kBundle <= end; at += kBundle) {
        auto terms = as_several(value(at, Bundled{}));
        unrolled<kCount>([&](int i) { chains[i] = combine(chains[i], terms[i]); });
      }
      unrolled<kCount>([&](int i) {
        totals[i] = chains[i][0];
        unrolled<kParts - 1>([&](int part) { totals[i] = combine(totals[i], chains[i][part + 1]); });
      });
    }
    for (; at < end; at += kLanes) {
      const int count = static_cast<int>(std::min<int64_t>(end - at, kLanes));
      auto terms = as_several(value(at, count));
      unrolled<kCount>([&](int i) { totals[i] = combine(totals[i], first_n(terms[i], count, identity)); });
    }
    return totals;
  }

  int64_t width_;
  Scratch& scratch_;
  const std::byte* upcoming_[sizeof...(Uses)];
  bool summed_ = false;
  bool fetched_inputs_ = false;
  int next_slot_ = kMaxOperands;
  bool stopped_ = false;
};

}  // namespace rl::cpu
