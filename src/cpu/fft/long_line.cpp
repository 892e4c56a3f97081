#include "cpu/fft/long_line.h"

#include <cmath>
#include <limits>

namespace rl::cpu {
namespace {

using fourier::TilePlan;

constexpr double kImpossible = std::numeric_limits<double>::infinity();
constexpr int kTileSlot = 0;

LongLine::Outline best_matrix(int64_t length, int64_t size) {
  constexpr int kCandidates = 8;
  LongLine::Outline best{length, 0, 0, kImpossible};
  int tried = 0;
  for (auto width = static_cast<int64_t>(std::sqrt(size)); width > 1 && tried < kCandidates; --width) {
    if (size % width != 0) continue;
    ++tried;
    const int64_t height = size / width;
    const double cost = cost_of_tile(height) * static_cast<double>(ceil_div(width, kLanes)) +
                        cost_of_tile(width) * static_cast<double>(ceil_div(height, kLanes));
    if (cost < best.cost) best = {length, height, width, cost};
  }
  return best;
}

TilePlan tile_plan(int64_t length) { return {outline_of(length, fourier_style()), fourier_style(), false}; }

Points points_at(const Root* first, int64_t count, int64_t step, int64_t line_stride) {
  constexpr int64_t kSize = sizeof(Root);
  return {reinterpret_cast<std::byte*>(const_cast<Root*>(first)),
          RL_FLOAT32,
          count,
          count,
          step * kSize,
          sizeof(float),
          line_stride * kSize};
}

// Calls body(first, lines, tile) for each vector's worth of `count` lines.
void each_tile(const Device* device, int64_t count, const TilePlan& plan, auto body) {
  share_out(device, ceil_div(count, kLanes), count * plan.size, [&](int64_t begin, int64_t end) {
    auto* tile = Scratch::of_this_thread().take<PointLanes>(kTileSlot, plan.slots);
    for (int64_t first = begin * kLanes; first < end * kLanes; first += kLanes)
      body(first, static_cast<int>(std::min<int64_t>(count - first, kLanes)), tile);
  });
}

// to = from * factors * scale, with the factors conjugated for an inverse transform.
void multiply(const Device* device, const Root* from, const std::vector<Root>& factors, bool inverse, float scale,
              Root* to) {
  const auto count = std::ssize(factors);
  share_out(device, ceil_div(count, kLanes), count, [&](int64_t begin, int64_t end) {
    each_vector(begin * kLanes, std::min(end * kLanes, count), [&](int64_t at, auto lanes) {
      const PointLanes factor = read_points(factors.data() + at, lanes);
      write_points(read_points(from + at, lanes) * (inverse ? conjugate(factor) : factor) * scale, to + at, lanes);
    });
  });
}

PointLanes reversed(const PointLanes& points) {
  return {hn::Reverse(kF32, points.re.v), hn::Reverse(kF32, points.im.v)};
}

}  // namespace

double cost_of_tile(int64_t length) {
  constexpr int64_t kLongest = 1 << 17;
  constexpr double kToMove = 16;  // a point, in and out
  constexpr double kToStart = 150;
  if (length > kLongest) return kImpossible;
  const fourier::Outline outline = outline_of(length, fourier_style());
  const size_t bytes = outline.size * sizeof(PointLanes);
  const double for_cache = bytes > (512 << 10) ? 2 : bytes > (32 << 10) ? 1.2 : 1;
  return (outline.cost + kToMove * static_cast<double>(length)) * for_cache + kToStart;
}

void share_out(const Device* device, int64_t count, int64_t points, const std::function<void(int64_t, int64_t)>& body) {
  device != nullptr ? device->parallel_for(count, 2 * points, std::cref(body)) : body(0, count);
}

LongLine::Outline LongLine::outline_of(int64_t length) {
  constexpr double kToMultiply = 40;  // three times
  Outline best = best_matrix(length, length);
  const int64_t least = 2 * length - 1;
  const int64_t step = std::max<int64_t>(ceil_pow2(least) / 32, 1);
  for (int64_t size = round_up(least, step); size <= ceil_pow2(least); size += step) {
    Outline padded = best_matrix(length, size);
    padded.cost = 2 * padded.cost + kToMultiply * static_cast<double>(ceil_div(size, kLanes));
    if (padded.cost < best.cost) best = padded;
  }
  return best;
}

LongLine::LongLine(const Outline& outline, bool tangled)
    : outline_(outline), down_(tile_plan(outline.height)), across_(tile_plan(outline.width)) {
  const int64_t length = outline.length;
  const int64_t size = outline.size();
  for (int64_t k = 0; k < outline.height; ++k) {
    Root lanes[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = fourier::root_of_unity(k * lane, size);
    lane_twiddles_.push_back(read_points(lanes, Whole{}));
  }
  for (int64_t first = 0; first < outline.width; first += kLanes)
    for (int64_t k = 0; k < outline.height; ++k) vector_twiddles_.push_back(fourier::root_of_unity(k * first, size));
  for (int64_t k = 0; tangled && k <= length / 2; ++k) tangles_.push_back(fourier::tangle_of(k, length));
  if (size == length) return;

  std::vector<Root> kernel(size, {0, 0});
  chirps_.resize(length);
  for (int64_t i = 0; i < length; ++i) {
    chirps_[i] = fourier::chirp_of(i, length);
    kernel[i] = kernel[(size - i) % size] = conjugate(chirps_[i]);
  }
  spectrum_.resize(size);
  transform_matrix(nullptr, kernel.data(), false, 1, spectrum_.data());
  // It is symmetric, so the mean of its two halves has less error than either.
  for (int64_t k = 0; k <= size / 2; ++k) {
    Root& mirrored = spectrum_[(size - k) % size];
    const auto mean = [&](double a, double b) { return static_cast<float>((a + b) / static_cast<double>(2 * size)); };
    spectrum_[k] = mirrored = {mean(spectrum_[k].re, mirrored.re), mean(spectrum_[k].im, mirrored.im)};
  }
}

size_t LongLine::bytes() const {
  return down_.bytes() + across_.bytes() + lane_twiddles_.size() * sizeof(PointLanes) +
         (vector_twiddles_.size() + chirps_.size() + spectrum_.size() + tangles_.size()) * sizeof(Root);
}

void LongLine::transform_matrix(const Device* device, const Root* from, bool inverse, float scale, Root* to) const {
  const int64_t height = outline_.height;
  const int64_t width = outline_.width;
  const int direction = inverse ? -1 : 1;
  each_tile(device, width, down_, [&](int64_t first, int lines, PointLanes* tile) {
    read_tile(points_at(from + first, height, width, 1), lines, down_.length, down_.point_slots.data(), tile);
    transform_tile(down_, tile);
    const int* slots = down_.frequency_slots.data() + (inverse ? height : 0);
    const Root* of_vector = vector_twiddles_.data() + first / kLanes * height;
    const PointLanes* of_lanes = lane_twiddles_.data();
    write_along<float>(points_at(to + first * height, height, 1, height), lines, [=](int64_t k) {
      const PointLanes twiddle = of_lanes[k] * of_vector[k];
      return tile[slots[k * direction]] * PointLanes{twiddle.re, twiddle.im * static_cast<float>(direction)};
    });
  });
  each_tile(device, height, across_, [&](int64_t first, int lines, PointLanes* tile) {
    const Points columns = points_at(to + first, width, height, 1);
    read_tile(columns, lines, across_.length, across_.point_slots.data(), tile);
    transform_tile(across_, tile);
    write_tile(tile, across_.frequency_slots.data() + (inverse ? width : 0), direction, scale, columns, lines);
  });
}

void LongLine::transform(const Device* device, const Root* from, bool inverse, float scale, Root* work,
                         Root* to) const {
  if (chirps_.empty()) return transform_matrix(device, from, inverse, scale, to);
  Root* spectrum = work + outline_.size();
  multiply(device, from, chirps_, inverse, 1, work);
  std::fill(work + outline_.length, spectrum, Root{0, 0});
  transform_matrix(device, work, false, 1, spectrum);
  multiply(device, spectrum, spectrum_, inverse, 1, spectrum);
  transform_matrix(device, spectrum, true, 1, work);
  multiply(device, work, chirps_, inverse, scale, to);
}

void LongLine::untangle_line(const Device* device, const Root* from, bool inverse, float edge, Root* to) const {
  const int64_t length = outline_.length;
  const auto join = [&](auto& low, auto& high, const auto& tangle) {
    untangle(low, high, inverse ? conjugate(tangle) : tangle);
  };
  Root first = inverse ? as_edge(from[0], edge) : from[0] * edge;
  Root last = inverse ? as_edge(from[length], edge) : first;
  join(first, last, tangles_[0]);
  to[0] = first;
  if (!inverse) to[length] = last;

  const int64_t vectors = (length - 1) / 2 / kLanes;
  share_out(device, vectors, length, [&](int64_t begin, int64_t end) {
    for (int64_t k = 1 + begin * kLanes; k <= end * kLanes; k += kLanes) {
      const int64_t mirrored = length - k - (kLanes - 1);
      PointLanes low = read_points(from + k, Whole{});
      PointLanes high = reversed(read_points(from + mirrored, Whole{}));
      join(low, high, read_points(tangles_.data() + k, Whole{}));
      write_points(low, to + k, Whole{});
      write_points(reversed(high), to + mirrored, Whole{});
    }
  });
  for (int64_t k = 1 + vectors * kLanes; k <= length / 2; ++k) {
    Root low = from[k];
    Root high = from[length - k];
    join(low, high, tangles_[k]);
    to[k] = low;
    to[length - k] = high;
  }
}

}  // namespace rl::cpu
