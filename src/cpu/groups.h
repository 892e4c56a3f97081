// The groups engine of the CPU (see math/groups.h).
#pragma once

#include <array>
#include <tuple>

#include "cpu/bundle.h"
#include "cpu/device.h"
#include "cpu/scalar_verbs.h"
#include "math/groups.h"

namespace rl::cpu {

struct Scalars {
  static float load(const void* from, rl_dtype dtype, float fallback) {
    return from != nullptr ? ScalarVerbs::number_at(static_cast<const std::byte*>(from), dtype) : fallback;
  }
};
Scalars scalars_of(Device& device);

inline int lanes_in(Bundled /*count*/) { return kBundle; }
inline int lanes_in(int count) { return std::min(count, kLanes); }  // a bound that GCC can see

template <class T, int kInputs>
auto read_into(auto f, const Several<const T*, kInputs>& from, auto count) {
  return std::apply([&](auto... input) { return f(read(input, count)...); }, std::to_array(from.items));
}

// A run that stays in L1: of vectors along one channel or, with channels last, of bundles or vectors down some.
template <class T, int kInputs, bool kChannelsLast, class Count>
struct Strip {
  using Value = LanesFor<Count>;

  Several<const T*, kInputs> data;
  Several<int64_t, kInputs> steps;
  int64_t vectors;
  Count lanes;                            // of each of those
  int tail;                               // lanes of one more vector
  Several<const T*, kInputs> later = {};  // with channels last, whose steps the hardware does not follow
  Several<int64_t, kInputs> later_steps = {};

  float count() const { return static_cast<float>(kChannelsLast ? vectors : vectors * kLanes + tail); }

  Value centre() const {
    constexpr int64_t kSampled = 4;  // vectors
    Strip head = *this;
    if (vectors >= kSampled) head.vectors = kSampled, head.tail = 0;
    return head.sum([](const auto& sums, auto x) { return several(sums[0] + x, sums[1]); })[0] * (1 / head.count());
  }

  Several<Value, 2> sum(auto f) const {
    using Pair = Several<Value, 2>;
    const auto added = [&](const Pair& sums, int64_t vector, auto count) {
      Several<const T*, kInputs> from;
      unrolled<kInputs>([&](int i) {
        for (int lane = 0; kChannelsLast && lane < lanes_in(count); lane += kCacheLine / sizeof(T))
          __builtin_prefetch(later[i] + vector * later_steps[i] + lane, 0, 2);  // to L2, as L1 holds this strip
        from[i] = data[i] + vector * steps[i];
      });
      return read_into([&](auto... x) { return f(sums, x...); }, from, count);
    };
    Pair total = several(Value(0.f), Value(0.f));
    if constexpr (kChannelsLast) {
      for (int64_t vector = 0; vector < vectors; ++vector) total = added(total, vector, lanes);
    } else {
      constexpr int kChains = 4;  // hides the latency of an addition
      Pair chains[kChains] = {total, total, total, total};
      int64_t vector = 0;
      for (; vector + kChains <= vectors; vector += kChains)
        unrolled<kChains>([&](int chain) { chains[chain] = added(chains[chain], vector + chain, lanes); });
      for (; vector < vectors; ++vector) chains[0] = added(chains[0], vector, lanes);
      if (tail > 0) {
        const Pair more = added(chains[1], vectors, tail);
        chains[1] = several(first_n(more[0], tail, chains[1][0]), first_n(more[1], tail, chains[1][1]));
      }
      unrolled<2>(
          [&](int i) { total[i] = sum_of_lanes((chains[0][i] + chains[1][i]) + (chains[2][i] + chains[3][i])); });
    }
    return total;
  }
};

// A unit is a group or, with channels last, a sample, or a band of its groups if that would leave threads idle. Its
// slices may go to different threads.
template <class T, class Pass, bool kChannelsLast>
class GroupRun {
 public:
  using Inputs = Several<Lines<const T>, Pass::kInputs>;

  GroupRun(const Pass& pass, const GroupShape& shape, const Inputs& inputs, Lines<T> output, int threads)
      : pass_(pass), shape_(shape), inputs_(inputs), output_(output) {
    while (groups_ % 2 == 0 && channels_ >= 8 * kLanes && slices() * units() < threads) groups_ /= 2, channels_ /= 2;
  }

  int64_t slices() const { return ceil_div(shape_.positions, slice_); }

  void run(Device& device) const {
    const int64_t units = this->units();
    const int64_t elements = shape_.samples * shape_.channels * shape_.positions;
    const int threads = device.threads_for(elements);
    const int64_t slices = this->slices();
    if (slices == 1 || units % threads == 0 || units >= 4 * threads) {  // the second read finds the unit in cache
      device.parallel_for(units, elements, [&](int64_t begin, int64_t end) {
        Sums* const partials = Scratch::of_this_thread().take<Sums>(kPartials, slices * groups_);
        for (int64_t index = begin; index < end; ++index) {
          const Unit unit = open(index);
          for (int64_t slice = 0; slice < slices; ++slice) measure(unit, slice, partials + slice * groups_);
          close(unit, partials, true);
          for (int64_t slice = slices - 1; slice >= 0; --slice) apply(unit, slice);
        }
      });
      return;
    }
    Sums* const partials = device.allocate<Sums>(units * slices * groups_);
    const auto each_unit = [&](auto body) {
      device.parallel_for(units * slices, elements, [&](int64_t begin, int64_t end) {
        for (int64_t index = begin / slices; index * slices < end; ++index) {
          body(open(index), partials + index * slices * groups_, std::max<int64_t>(begin - index * slices, 0),
               std::min(end - index * slices, slices));
        }
      });
    };
    each_unit([&](const Unit& unit, Sums* sums, int64_t begin, int64_t end) {
      for (int64_t slice = begin; slice < end; ++slice) measure(unit, slice, sums + slice * groups_);
    });
    each_unit([&](const Unit& unit, const Sums* sums, int64_t begin, int64_t end) {
      close(unit, sums, begin == 0);
      for (int64_t slice = end - 1; slice >= begin; --slice) apply(unit, slice);
    });
  }

 private:
  static constexpr int kCoefficients = Pass::kCoefficients;
  static constexpr int64_t kStrip = kChannelsLast ? 64 : 64 * kLanes;  // positions
  static constexpr int64_t kSliceElements = 1 << 16;
  enum Slot { kPartials, kTable, kChannelSums };

  struct Unit {
    int64_t sample;
    int64_t first_group;
    int64_t first_channel;
    float* table;  // [kCoefficients][channels_]
  };

  int64_t units() const { return shape_.samples * shape_.groups / groups_; }

  // The group and the channel are counted within the unit.
  static GroupPlace place_of(const Unit& unit, int64_t group, int64_t channel) {
    return {unit.sample, unit.first_group + group, unit.first_channel + channel};
  }

  // Calls body(place, group, channel).
  void each_channel(const Unit& unit, auto body) const {
    for (int64_t group = 0, channel = 0; group < groups_; ++group)
      for (int64_t i = 0; i < shape_.group_channels; ++i, ++channel)
        body(place_of(unit, group, channel), group, channel);
  }

  void keep(const Unit& unit, int64_t channel, const Several<float, kCoefficients>& k) const {
    for (int i = 0; i < kCoefficients; ++i) unit.table[i * channels_ + channel] = k[i];
  }

  template <class Count>
  auto coefficients(const Unit& unit, int64_t channel, Count count) const {
    Several<LanesFor<Count>, kCoefficients> k;
    unrolled<kCoefficients>([&](int i) {
      const float* const from = unit.table + i * channels_ + channel;
      k[i] = kChannelsLast ? read(from, count) : LanesFor<Count>(*from);
    });
    return k;
  }

  auto* address(const auto& lines, const Unit& unit, int64_t channel, int64_t position) const {
    channel += unit.first_channel;
    return kChannelsLast ? lines.at(unit.sample, position, channel) : lines.at(unit.sample, channel, position);
  }

  template <class Count>
  auto strip(const Unit& unit, int64_t channel, int64_t position, int64_t length, Count lanes) const {
    Strip<T, Pass::kInputs, kChannelsLast, Count> made{
        {}, {}, kChannelsLast ? length : length / kLanes, lanes, static_cast<int>(length % kLanes)};
    for (int i = 0; i < Pass::kInputs; ++i) {
      made.data[i] = address(inputs_[i], unit, channel, position);
      made.steps[i] = kChannelsLast ? inputs_[i].line_stride : kLanes;
      // Fetches the strips below, in the order of memory if they are dense.
      const bool dense = whole_lines(inputs_[i]);
      made.later[i] = made.data[i] + kStrip * inputs_[i].line_stride + (dense ? channel * (kStrip - 1) : 0);
      made.later_steps[i] = dense ? lanes_in(lanes) : made.steps[i];
    }
    return made;
  }

  bool whole_lines(const auto& lines) const {
    return lines.line_stride == (kChannelsLast ? channels_ : shape_.positions);
  }

  [[gnu::flatten, gnu::noinline]] Unit open(int64_t index) const {
    const int64_t group = index * groups_ % shape_.groups;
    const Unit unit{index * groups_ / shape_.groups, group, group * shape_.group_channels,
                    Scratch::of_this_thread().take<float>(kTable, kCoefficients * channels_)};
    each_channel(unit, [&](GroupPlace place, int64_t, int64_t channel) { keep(unit, channel, pass_.open(place)); });
    return unit;
  }

  [[gnu::flatten, gnu::noinline]] void measure(const Unit& unit, int64_t slice, Sums* of_groups) const {
    const Pass pass = pass_;
    double* const firsts = Scratch::of_this_thread().take<double>(kChannelSums, 2 * channels_);
    double* const seconds = firsts + channels_;
    std::fill_n(firsts, 2 * channels_, 0.0);
    const int64_t end = std::min((slice + 1) * slice_, shape_.positions);
    const auto add_strip = [&](int64_t channel, int64_t position, int64_t length, auto count) {
      const auto run = strip(unit, channel, position, length, count);
      const auto measured = pass.measure(run, coefficients(unit, channel, count));
      float lanes[3][kBundle];
      unrolled<3>([&](int i) {
        if constexpr (kChannelsLast)
          write(measured[i], lanes[i], std::conditional_t<std::is_same_v<decltype(count), Bundled>, Bundled, Whole>{});
        else
          lanes[i][0] = first_lane(measured[i]);
      });
      for (int lane = 0; lane < (kChannelsLast ? lanes_in(count) : 1); ++lane) {
        const Sums sums = Pass::widen(run.count(), several(lanes[0][lane], lanes[1][lane], lanes[2][lane]));
        firsts[channel + lane] += sums.first;
        seconds[channel + lane] += sums.second;
      }
    };
    if constexpr (kChannelsLast) {
      for (int64_t position = slice * slice_; position < end; position += kStrip) {
        const int64_t length = std::min(kStrip, end - position);
        each_bundle(0, channels_, [&](int64_t channel, auto count) { add_strip(channel, position, length, count); });
      }
    } else {
      // Where only the group's sums matter, short channels that follow each other are measured as one.
      const bool joined = !Pass::kWeighs && shape_.positions <= slice_ && whole_lines(inputs_[0]);
      const int64_t stop = joined ? channels_ * end : end;
      for (int64_t channel = 0; channel < (joined ? 1 : channels_); ++channel) {
        for (int64_t position = slice * slice_; position < stop; position += kStrip)
          add_strip(channel, position, std::min(kStrip, stop - position), Whole{});
      }
    }
    std::fill_n(of_groups, groups_, Sums{});
    each_channel(unit, [&](GroupPlace place, int64_t group, int64_t channel) {
      of_groups[group] += pass.weigh(place, slice, {firsts[channel], seconds[channel]});
    });
  }

  [[gnu::flatten, gnu::noinline]] void close(const Unit& unit, const Sums* partials, bool records) const {
    const Pass pass = pass_;  // a copy that the stores cannot alias, so a group's statistics are computed once
    const int64_t slices = this->slices();
    for (int64_t group = 0; group < groups_; ++group) {
      Sums total{};
      for (int64_t slice = 0; slice < slices; ++slice) total += partials[slice * groups_ + group];
      const auto close_channel = [&](int64_t channel, bool leads) {
        Several<float, kCoefficients> k;
        for (int i = 0; i < kCoefficients; ++i) k[i] = unit.table[i * channels_ + channel];
        pass.close(place_of(unit, group, channel), total, k, leads);
        keep(unit, channel, k);
      };
      const int64_t first = group * shape_.group_channels;
      close_channel(first, records);
      for (int64_t channel = first + 1; channel < first + shape_.group_channels; ++channel)
        close_channel(channel, false);
    }
  }

  [[gnu::flatten, gnu::noinline]] void apply(const Unit unit, int64_t slice) const {
    const GroupRun self = *this;  // a copy that the stores cannot alias
    const Pass pass = pass_;
    const int64_t begin = slice * slice_;
    const int64_t length = std::min(slice_, shape_.positions - begin);
    for (int64_t line = 0; line < (kChannelsLast ? length : channels_); ++line) {
      const int64_t channel = kChannelsLast ? 0 : line;
      const int64_t position = kChannelsLast ? begin + line : begin;
      Several<const T*, Pass::kInputs> from;
      unrolled<Pass::kInputs>([&](int i) { from[i] = self.address(self.inputs_[i], unit, channel, position); });
      T* const to = self.address(self.output_, unit, channel, position);
      const auto of_line = self.coefficients(unit, channel, 1);
      const auto body = [&]<class Count>(int64_t at, Count count) {
        Several<LanesFor<Count>, kCoefficients> k;
        if constexpr (kChannelsLast)
          k = self.coefficients(unit, at, count);
        else
          unrolled<kCoefficients>([&](int i) { k[i] = first_lane(of_line[i]); });
        Several<const T*, Pass::kInputs> here;
        unrolled<Pass::kInputs>([&](int i) { here[i] = from[i] + at; });
        write(read_into([&](auto... x) { return pass.apply(k, x...); }, here, count), to + at, count);
      };
      each_bundle(0, kChannelsLast ? self.channels_ : length, body);
    }
  }

  const Pass& pass_;
  GroupShape shape_;
  Inputs inputs_;
  Lines<T> output_;
  int64_t groups_ = kChannelsLast ? shape_.groups : 1;  // in a unit
  int64_t channels_ = groups_ * shape_.group_channels;
  int64_t slice_ = round_up(ceil_div(kSliceElements, channels_), 2 * kStrip);
};

template <class T, class Pass>
void run_groups(Device& device, Pass& pass, const GroupShape& shape,
                const Several<Lines<const T>, Pass::kInputs>& inputs, Lines<T> output) {
  const int64_t elements = shape.samples * shape.channels * shape.positions;
  const int threads = device.threads_for(elements);
  if (output.extent.end - output.extent.first == elements * int64_t{sizeof(T)}) prefer_huge_pages(output.extent);
  const auto start = [&](const auto& groups) {
    device.log(shape.channels_last ? "channels last, " : "channels first, ", groups.slices(), " slices");
    pass.cut_into(device, shape, groups.slices());
    groups.run(device);
  };
  if (shape.channels_last) return start(GroupRun<T, Pass, true>(pass, shape, inputs, output, threads));
  start(GroupRun<T, Pass, false>(pass, shape, inputs, output, threads));
}

inline void sum_shares(Device& device, const Several<float, 2>* shares, int64_t rows, int64_t channels, Parameter first,
                       Parameter second) {
  constexpr int64_t kBand = 64;
  device.parallel_for(ceil_div(channels, kBand), rows * channels, [&](int64_t begin, int64_t end) {
    for (int64_t start = begin * kBand; start < end * kBand; start += kBand) {
      const int64_t width = std::min(kBand, channels - start);
      Sums sums[kBand] = {};
      for (int64_t row = 0; row < rows; ++row) {
        const Several<float, 2>* const from = shares + row * channels + start;
        for (int64_t i = 0; i < width; ++i) sums[i] += {from[i][0], from[i][1]};
      }
      for (int64_t i = 0; i < width; ++i) {
        if (first.data) write_any(static_cast<float>(sums[i].first), first.at(start + i), first.dtype, 0, 1);
        if (second.data) write_any(static_cast<float>(sums[i].second), second.at(start + i), second.dtype, 0, 1);
      }
    }
  });
}

}  // namespace rl::cpu
