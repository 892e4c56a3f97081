#include "gpu/topk/selection.cuh"

namespace rl::gpu {
namespace {

constexpr int kThreads = 256;

template <class Bits>
__global__ void place_kernel(const __grid_constant__ Placement job, Divisor by_k, int32_t* error_flag) {
  const int64_t n = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = by_k.divide(n);
  follow_previous_kernel();
  if (row >= job.layout.rows) return;
  const auto at = [&](const Operand& operand, int64_t column) {
    return row_start(job.layout, operand, row) + column * operand.strides[0];
  };
  const int64_t index = *reinterpret_cast<const int64_t*>(at(job.indices, n - row * job.k));
  if (index < 0 || index >= job.width) return report_index(error_flag, "topk_backward: indices", index, job.width);
  *reinterpret_cast<Bits*>(at(job.to, index)) = *reinterpret_cast<const Bits*>(at(job.from, n - row * job.k));
}

}  // namespace

void run_placement(Device& device, const Placement& placement) {
  device.launch(size_of(placement.to.dtype) == 4 ? place_kernel<uint32_t> : place_kernel<uint16_t>,
                {ceil_div(placement.layout.rows * placement.k, kThreads), kThreads}, placement, Divisor(placement.k),
                device.context().error_flag);
}

}  // namespace rl::gpu
