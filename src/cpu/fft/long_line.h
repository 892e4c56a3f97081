// Transforms of one line at a time, for lines that are too few to fill the lanes or too long for a tile.
#pragma once

#include <functional>

#include "cpu/device.h"
#include "cpu/fft/passes.h"

namespace rl::cpu {

// The estimated instructions to read, transform and write a tile. Infinite if it would be too large.
double cost_of_tile(int64_t length);

// Calls body(begin, end) on ranges that cover [0, count): on all threads of a device, or without one on this thread.
void share_out(const Device* device, int64_t count, int64_t points, const std::function<void(int64_t, int64_t)>& body);

// The line is a matrix: its columns are transformed, twiddled and written as rows, whose columns are transformed in
// turn. If the length has no good factors, that is done twice for a longer one, which makes Bluestein's convolution.
class LongLine {
 public:
  struct Outline {
    int64_t length;
    int64_t height;  // of the matrix
    int64_t width;
    double cost;

    int64_t size() const { return height * width; }
  };
  static Outline outline_of(int64_t length);

  LongLine(const Outline& outline, bool tangled);

  size_t bytes() const;
  const Outline& outline() const { return outline_; }
  int64_t work_points() const { return chirps_.empty() ? 0 : 2 * outline_.size(); }

  // `from` and `to` are apart.
  void transform(const Device* device, const Root* from, bool inverse, float scale, Root* work, Root* to) const;

  // Between the transform of a real signal's pairs and twice the first length + 1 frequencies of the signal.
  // `from` may be `to`.
  void untangle_line(const Device* device, const Root* from, bool inverse, float edge, Root* to) const;

 private:
  void transform_matrix(const Device* device, const Root* from, bool inverse, float scale, Root* to) const;

  Outline outline_;
  fourier::TilePlan down_;    // of a column
  fourier::TilePlan across_;  // of a row
  // A twiddle is that of its column's lane times that of the first column of its vector.
  std::vector<PointLanes> lane_twiddles_;
  std::vector<Root> vector_twiddles_;
  std::vector<Root> chirps_;
  std::vector<Root> spectrum_;
  std::vector<Root> tangles_;
};

}  // namespace rl::cpu
