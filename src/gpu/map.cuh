// The map engine of the GPU: each group of lanes takes one span of a row.
#pragma once

#include "gpu/bind.cuh"
#include "gpu/piece.cuh"
#include "gpu/schedule.cuh"

namespace rl::gpu {

template <class Plan>
struct MapJob {
  int64_t first_block;
  int64_t pieces;  // of a row
  Divisor by_pieces;
  Plan plan;
};

template <class Span, class Program, class Plan, int kJobs>
__global__ __launch_bounds__(256) void map_kernel(const __grid_constant__ Program program, int32_t* error_flag,
                                                  const __grid_constant__ Several<MapJob<Plan>, kJobs> jobs) {
  static_assert(kJobs <= 2);
  const MapJob<Plan>& job = jobs[kJobs > 1 && blockIdx.x >= jobs[kJobs - 1].first_block];
  const Layout& layout = job.plan.layout;
  const int64_t unit = (blockIdx.x - (kJobs > 1 ? job.first_block : 0)) * blockDim.z + threadIdx.z;
  const int64_t band = job.by_pieces.divide(unit);
  const int64_t piece = unit - band * job.pieces;
  const int64_t row = band * blockDim.x + threadIdx.x;
  const bool real = row < layout.rows;
  const int64_t width = real ? layout.width() : 0;
  const BoundRow bound(job.plan, real ? row : 0);
  Piece<Span, Span::kAligned ? Keeping::kEarly : Keeping::kHeld> verbs({Span(piece, threadIdx.y, blockDim.y, width),
                                                                        real && piece == 0 && threadIdx.y == 0, width,
                                                                        0, 0, 0, error_flag});
  follow_previous_kernel();
  bound.run(program, verbs);
}

template <int kDepth, Access kAccess, class Program, class Plan, int kJobs>
void launch_map(Device& device, const Program& program, Several<MapJob<Plan>, kJobs>& jobs) {
  constexpr bool kTiled = kAccess == Access::kTiled;
  constexpr int kAlongRow = kTiled ? 1 : kDepth;
  const dim3 block = map_block(jobs.items[0].plan.layout, Plan::kPack, kAlongRow, kTiled);
  int64_t blocks = 0;
  for (MapJob<Plan>& job : jobs.items) {
    job.first_block = blocks;
    if (job.plan.idle()) continue;
    job.pieces = ceil_div(job.plan.layout.width(), block.y * kAlongRow * Plan::kPack);
    job.by_pieces = Divisor(job.pieces);
    blocks += ceil_div(ceil_div(job.plan.layout.rows, block.x) * job.pieces, block.z);
  }
  device.log("map ",
             kTiled                        ? "tiled"
             : kAccess == Access::kAligned ? "aligned"
                                           : "general",
             ", ", blocks, " blocks of ", block.x, " x ", block.y, " x ", block.z, ", ", kDepth, " packs a thread");
  device.launch(map_kernel<Span<Plan::kPack, kDepth, kAccess>, Program, Plan, kJobs>, {blocks, block}, program,
                device.context().error_flag, jobs);
}

template <class Program, class Plan, class... More>
void run_map(Device& device, const Program& program, const Plan& plan, const More&... more) {
  if (plan.idle() && (more.idle() && ...)) return;
  Several<MapJob<Plan>, 1 + sizeof...(More)> jobs{{{.plan = plan}, {.plan = more}...}};
  constexpr int kInputs = Plan::template kCount<Role::kIn>;
  if constexpr (sizeof...(More) == 0 && kInputs + Plan::template kCount<Role::kOut> == Plan::kOperands) {
    Plan& only = jobs.items[0].plan;
    if (make_tiled(only.layout, only.operands, Plan::kPack))
      return launch_map<Plan::kPack, Access::kTiled>(device, program, jobs);
  }
  const auto aligned = [](const Plan& each) {
    return each.idle() || is_aligned(each.layout, each.operands, Plan::kPack);
  };
  // Either way a thread has at least 32 bytes in flight.
  if (aligned(plan) && (aligned(more) && ...))
    return launch_map<(kInputs > 1 ? 1 : 2), Access::kAligned>(device, program, jobs);
  launch_map<2, Access::kGeneral>(device, program, jobs);
}

}  // namespace rl::gpu
