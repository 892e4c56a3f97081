#include "cpu/fft/points.h"

namespace rl::cpu {
namespace {

// The hardware does not prefetch across long strides.
constexpr int kPointsAhead = 8;

bool is_complex_across(const Points& points) {
  return points.dtype == RL_FLOAT32 && points.imags == points.reals && points.imag_offset == sizeof(float) &&
         points.line_stride == sizeof(Root);
}

void with_count(int lines, auto body) { lines == kLanes ? body(Whole{}) : body(lines); }

// `count` numbers that are `step` bytes apart.
Lanes read_parts(const std::byte* from, rl_dtype dtype, int64_t step, int count) {
  if (step == size_of(dtype)) return read_any(from, dtype, 0, count);
  alignas(64) std::byte dense[kLanes * sizeof(float)] = {};
  with_float_type(dtype, [&]<class T>() {
    for (int i = 0; i < count; ++i) std::memcpy(dense + i * sizeof(T), from + i * step, sizeof(T));
  });
  return read_any(dense, dtype, 0, Whole{});
}

void write_parts(Lanes parts, std::byte* to, rl_dtype dtype, int64_t step, int count) {
  if (step == size_of(dtype)) return write_any(parts, to, dtype, 0, count);
  alignas(64) std::byte dense[kLanes * sizeof(float)];
  write_any(parts, dense, dtype, 0, Whole{});
  with_float_type(dtype, [&]<class T>() {
    for (int i = 0; i < count; ++i) std::memcpy(to + i * step, dense + i * sizeof(T), sizeof(T));
  });
}

template <class T>
[[gnu::flatten]] void read_along(const Points from, int lines, const int* slots, PointLanes* tile) {
  each_vector(0, from.reals + from.imags, [&](int64_t at, auto count) {
    Lanes rows[kLanes];
    const std::byte* line_start = from.data + at * sizeof(T);
    unrolled<kLanes>([&](auto line) {
      rows[line] = read(reinterpret_cast<const T*>(line_start), count);
      if (line + 1 < lines) line_start += from.line_stride;
    });
    transpose_lanes(rows);
    if (from.imags == 0) {
      unrolled<kLanes>([&](auto i) {
        if (i < count) tile[slots[at + i]] = {rows[i], 0.f};
      });
    } else {
      unrolled<kLanes / 2>([&](auto i) {
        if (2 * i < count) tile[slots[at / 2 + i]] = {rows[2 * i], rows[2 * i + 1]};
      });
    }
  });
}

}  // namespace

void read_tile(const Points& from, int lines, int count, const int* slots, PointLanes* tile) {
  if (is_complex_across(from)) {
    with_count(lines, [=, from = from](auto lanes) {
      for (int64_t i = 0; i < from.reals; ++i) {
        const std::byte* point = from.data + i * from.step;
        __builtin_prefetch(point + kPointsAhead * from.step);
        __builtin_prefetch(point + kPointsAhead * from.step + sizeof(PointLanes) / 2);
        tile[slots[i]] = read_points(reinterpret_cast<const Root*>(point), lanes);
      }
    });
  } else if (is_dense_along(from)) {
    with_float_type(from.dtype, [&]<class T>() { read_along<T>(from, lines, slots, tile); });
  } else {
    for (int64_t i = 0; i < from.reals; ++i) {
      const std::byte* point = from.data + i * from.step;
      tile[slots[i]] = {
          read_parts(point, from.dtype, from.line_stride, lines),
          i < from.imags ? read_parts(point + from.imag_offset, from.dtype, from.line_stride, lines) : 0.f};
    }
  }
  for (int64_t i = from.reals; i < count; ++i) tile[slots[i]] = {0.f, 0.f};
}

void write_tile(const PointLanes* tile, const int* slots, int direction, float scale, const Points& to, int lines) {
  const auto value = [=](int64_t i) { return tile[slots[i * direction]] * scale; };
  if (is_complex_across(to)) {
    with_count(lines, [=, to = to](auto lanes) {
      for (int64_t i = 0; i < to.reals; ++i)
        write_points(value(i), reinterpret_cast<Root*>(to.data + i * to.step), lanes);
    });
  } else if (is_dense_along(to)) {
    with_float_type(to.dtype, [&]<class T>() { write_along<T>(to, lines, value); });
  } else {
    for (int64_t i = 0; i < to.reals; ++i) {
      std::byte* point = to.data + i * to.step;
      write_parts(value(i).re, point, to.dtype, to.line_stride, lines);
      if (i < to.imags) write_parts(value(i).im, point + to.imag_offset, to.dtype, to.line_stride, lines);
    }
  }
}

void read_line(const Points& from, int64_t count, Root* line) {
  if (from.imags > 0 && is_dense_along(from)) {
    line[from.reals - 1] = {0, 0};
    each_vector(0, from.reals + from.imags, [&](int64_t at, auto lanes) {
      write(read_any(from.data, from.dtype, at, lanes), reinterpret_cast<float*>(line) + at, lanes);
    });
  } else {
    each_vector(0, from.reals, [&](int64_t at, auto lanes) {
      const std::byte* point = from.data + at * from.step;
      const auto imags = static_cast<int>(std::min<int64_t>(from.imags - at, lanes));
      write_points({read_parts(point, from.dtype, from.step, lanes),
                    imags > 0 ? read_parts(point + from.imag_offset, from.dtype, from.step, imags) : 0.f},
                   line + at, lanes);
    });
  }
  std::fill(line + from.reals, line + count, Root{0, 0});
}

void write_line(const Root* line, const Points& to) {
  if (to.imags > 0 && is_dense_along(to)) {
    return each_vector(0, to.reals + to.imags, [&](int64_t at, auto lanes) {
      write_any(read(reinterpret_cast<const float*>(line) + at, lanes), to.data, to.dtype, at, lanes);
    });
  }
  each_vector(0, to.reals, [&](int64_t at, auto lanes) {
    const PointLanes points = read_points(line + at, lanes);
    std::byte* point = to.data + at * to.step;
    const auto imags = static_cast<int>(std::min<int64_t>(to.imags - at, lanes));
    write_parts(points.re, point, to.dtype, to.step, lanes);
    if (imags > 0) write_parts(points.im, point + to.imag_offset, to.dtype, to.step, imags);
  });
}

}  // namespace rl::cpu
