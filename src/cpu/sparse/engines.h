// The sparse engines of the CPU (see math/segments.h and math/scatter.h). No result depends on the count of threads.
#pragma once

#include "cpu/device.h"
#include "math/scatter.h"

namespace rl::cpu {

void check_indices_ahead(Device& device, const Tensor& indices, int64_t limit);
void check_pointers_ahead(Device& device, const RowPointers& pointers, int64_t entries);

struct CheckedAhead {
  static bool admit(int64_t /*index*/, int64_t /*limit*/, Checked /*what*/) { return true; }
};

template <class F>
void for_each(Device& device, int64_t count, const F& f) {
  constexpr int kCost = 4;  // in elements of light work
  device.parallel_for(count, kCost * count, [&](int64_t begin, int64_t end) {
    const F own = f;  // which its stores cannot alias
    for (int64_t i = begin; i < end; ++i) own(i, CheckedAhead{});
  });
}

template <class Index>
Pairs<Index> sort_by_key(Device& device, Pairs<Index> pairs, int64_t count, int64_t limit);

void sum_segments(Device& device, const Segments& sum);
void sample_products(Device& device, const Samples& samples);
void scatter(Device& device, Scatter& plan, bool deterministic);
void gather(Device& device, const ScatterLines& lines);

}  // namespace rl::cpu
