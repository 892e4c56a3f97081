// The sparse engines of the GPU (see math/segments.h and math/scatter.h).
#pragma once

#include "gpu/device.cuh"
#include "math/scatter.h"

namespace rl::gpu {

struct Guard {
  int32_t* error_flag;

  RL_FN bool admit(int64_t index, int64_t limit, Checked what) const {
    if (static_cast<uint64_t>(index) < static_cast<uint64_t>(limit)) return true;
    report_index(error_flag, label_of(what), index, limit);
    return false;
  }
};

inline Guard guard_of(const Device& device) { return {device.context().error_flag}; }

// The kernels check.
inline void check_indices_ahead(Device& /*device*/, const Tensor& /*indices*/, int64_t /*limit*/) {}
inline void check_pointers_ahead(Device& /*device*/, const RowPointers& /*pointers*/, int64_t /*entries*/) {}

constexpr int kEachThreads = 256;

template <class F>
__global__ void __launch_bounds__(kEachThreads) each_kernel(int64_t count, const __grid_constant__ F f, Guard guard) {
  const int64_t i = int64_t{blockIdx.x} * kEachThreads + threadIdx.x;
  follow_previous_kernel();
  if (i < count) f(i, guard);
}

template <class F>
void for_each(Device& device, int64_t count, const F& f) {
  device.launch(each_kernel<F>, {ceil_div(count, kEachThreads), {kEachThreads}}, count, f, guard_of(device));
}

template <class Index>
Pairs<Index> sort_by_key(Device& device, Pairs<Index> pairs, int64_t count, int64_t limit);

void sum_segments(Device& device, const Segments& sum);
void sample_products(Device& device, const Samples& samples);
void scatter(Device& device, Scatter& plan, bool deterministic);
void gather(Device& device, const ScatterLines& lines);

}  // namespace rl::gpu
