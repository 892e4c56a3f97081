// Dot products of gathered rows. A team takes a few successive entries, which mostly share their left row.
#include "gpu/sparse/engines.cuh"
#include "gpu/sparse/share.cuh"

namespace rl::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kEntries = 4;
constexpr int kTeam = 8;

template <class Share>
__global__ void __launch_bounds__(kThreads)
    samples_kernel(const __grid_constant__ Samples samples, TeamTiling tiling, Guard guard) {
  const int64_t first = ((int64_t{blockIdx.x} * kThreads + threadIdx.x) >> tiling.team_bits) * kEntries;
  const int lane = threadIdx.x & (tiling.team() - 1);
  follow_previous_kernel();
  int64_t lefts[kEntries], rights[kEntries];
  RL_UNROLL
  for (int i = 0; i < kEntries; ++i) {
    const int64_t entry = min(first + i, samples.entries - 1);
    lefts[i] = samples.rows[entry] * samples.left.row_stride;
    rights[i] = samples.columns[entry];
  }
  RL_UNROLL
  for (int64_t& right : rights)
    right = guard.admit(right, samples.right_rows, Checked::kColumn) ? right * samples.right.row_stride : 0;

  float dots[kEntries] = {};
  for (int64_t share = lane; share < tiling.shares(); share += tiling.team()) {
    const Share left(samples.left, tiling, share), right(samples.right, tiling, share);
    if (left.is_empty()) break;
    typename Share::Raw of_left[kEntries], of_right[kEntries];
    RL_UNROLL
    for (int i = 0; i < kEntries; ++i) of_left[i] = left.read(lefts[i]), of_right[i] = right.read(rights[i]);
    RL_UNROLL
    for (int i = 0; i < kEntries; ++i) {
      const auto a = of_left[i].lanes(), b = of_right[i].lanes();
      float dot = 0;
      RL_UNROLL
      for (int k = 0; k < Share::kCount; ++k) dot = fmaf(a[k], b[k], dot);
      dots[i] += dot;
    }
  }
  RL_UNROLL
  for (int i = 0; i < kEntries; ++i) {
    for (int distance = 1; distance < tiling.team(); distance *= 2) dots[i] += shuffle_xor(dots[i], distance);
    if (lane == 0 && first + i < samples.entries) write_number(dots[i], samples.out.at(first + i), samples.out.dtype);
  }
}

}  // namespace

void sample_products(Device& device, const Samples& samples) {
  const bool packed = moves_in_packs(samples.dtype, samples.width, {samples.left, samples.right},
                                     samples.left.row_stride | samples.right.row_stride);
  with_share(samples.dtype, packed, [&]<class Share>() {
    // Few entries of long rows need whole warps to fill the GPU.
    const TeamTiling tiling =
        Share::tiling(samples.width, packed && samples.width <= 32 * Share::kCount ? kTeam : kWarp);
    const int64_t threads = ceil_div(samples.entries, kEntries) * tiling.team();
    device.log("samples, ", packed ? "packed" : "by element", ", teams of ", tiling.team());
    device.launch(samples_kernel<Share>, {ceil_div(threads, kThreads), {kThreads}}, samples, tiling, guard_of(device));
  });
}

}  // namespace rl::gpu
