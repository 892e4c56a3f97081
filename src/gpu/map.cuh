// The map engine of the GPU: each group of lanes takes one span of a row.
#pragma once

#include "gpu/bind.cuh"
#include "gpu/piece.cuh"
#include "gpu/schedule.cuh"
#include "gpu/tuning.cuh"

namespace rl::gpu {

template <class Plan>
struct MapJob {
  unsigned first_block;

  int64_t pieces;  // of a row
  Divisor by_pieces;
  Plan plan;
};

template <class Span, class Plan>
struct MapBlocks {
  static constexpr bool kHeavy = Span::kMoves == Access::kAligned && (Span::kDepth > 1 || Plan::kWeights > 1);
  static constexpr bool kGrows = Span::kMoves == Access::kAligned && !kHeavy && (Plan::kInputs > 1);
  static constexpr int kMostThreads = kGrows ? tuning::kLongMapThreads : tuning::kMapThreads;

  static int threads(const Layout& layout, auto kernel) {
    if (!kGrows || layout.rows * layout.width() / Plan::kPack < tuning::kLongMapPacks)
      return kHeavy ? tuning::kHeavyMapThreads : tuning::kMapThreads;
    int resident = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, kMostThreads, 0));
    return resident > 1 ? kMostThreads : kMostThreads / 2;
  }
};

template <class Span, class Weight, class Program, class Plan, int kJobs>
__global__ __launch_bounds__((MapBlocks<Span, Plan>::kMostThreads)) void map_kernel(
    const __grid_constant__ Program program, int32_t* error_flag, bool across,
    const __grid_constant__ Several<MapJob<Plan>, kJobs> jobs) {
  static_assert(kJobs <= 2);
  using Index = std::conditional_t<Span::kAligned, uint32_t, int64_t>;
  const MapJob<Plan>& job = jobs[kJobs > 1 && blockIdx.x >= jobs[kJobs - 1].first_block];
  const Layout& layout = job.plan.layout;
  const Index block = blockIdx.x - (kJobs > 1 ? job.first_block : 0);
  const Index unit = across ? block : block * blockDim.z + threadIdx.z;
  const Index band = job.by_pieces.divide(unit);
  const Index piece = unit - band * static_cast<Index>(job.pieces);
  const Index row = across ? band * blockDim.z + threadIdx.z : band;
  const bool real = row < static_cast<Index>(layout.rows);
  const int64_t width = real ? layout.width() : 0;
  const BoundRow bound(job.plan, real ? row : 0);
  Piece<Span, Keeping::kEarly, Weight> verbs({Span(piece, threadIdx.y, blockDim.y, width),
                                              real && piece == 0 && threadIdx.y == 0, width, 0, 0, 0, error_flag});
  follow_previous_kernel();
  bound.run(program, verbs);
}

template <int kDepth, Access kAccess, class Weight, class Program, class Plan, int kJobs>
void launch_map(Device& device, const Program& program, Several<MapJob<Plan>, kJobs>& jobs) {
  constexpr bool kTiled = kAccess == Access::kTiled;
  constexpr int kAlongRow = kTiled ? 1 : kDepth;
  const Layout& first = jobs.items[0].plan.layout;
  using Packs = Span<Plan::kPack, kDepth, kAccess>;
  const auto kernel = map_kernel<Packs, Weight, Program, Plan, kJobs>;
  const dim3 block = map_block(first, Plan::kPack, kAlongRow, kTiled, MapBlocks<Packs, Plan>::threads(first, kernel));
  int64_t blocks = 0;
  for (MapJob<Plan>& job : jobs.items) {
    job.first_block = blocks;
    if (job.plan.idle()) continue;
    const int64_t rows = job.plan.layout.rows;
    job.pieces = ceil_div(job.plan.layout.width(), block.y * kAlongRow * Plan::kPack);
    job.by_pieces = Divisor(job.pieces);
    blocks += first.across ? ceil_div(rows, block.z) * job.pieces : ceil_div(rows * job.pieces, block.z);
  }
  device.log("map ", name_of(kAccess), first.across ? " across, " : ", ", blocks, " blocks of ", block.y, " x ",
             block.z, ", ", kDepth, " packs a thread");
  device.launch(kernel, {blocks, block}, program, device.context().error_flag, first.across, jobs);
}

template <class Plan, int kJobs>
std::optional<rl_dtype> aligned_weight(const Several<MapJob<Plan>, kJobs>& jobs) {
  std::optional<rl_dtype> weight;
  for (const MapJob<Plan>& job : jobs.items) {
    if (job.plan.idle()) continue;
    weight = aligned_weight(job.plan.layout, job.plan.operands, Plan::kPack, false);
    if (!weight) break;
  }
  return weight;
}

// One pack a thread is fastest, unless random numbers take so long that it leaves too few bytes in flight.
template <class Weight, class Program, class Plan, int kJobs>
void launch_aligned_map(Device& device, const Program& program, Several<MapJob<Plan>, kJobs>& jobs) {
  if constexpr (Plan::template kCount<Role::kCounter> != 0) {
    const Layout& layout = jobs.items[0].plan.layout;
    if (layout.rows * layout.width() / Plan::kPack >= tuning::kDeepMapPacks)
      return launch_map<4, Access::kAligned, Weight>(device, program, jobs);
  }
  launch_map<1, Access::kAligned, Weight>(device, program, jobs);
}

template <class Program, class Plan, int kJobs>
void run_jobs(Device& device, const Program& program, Several<MapJob<Plan>, kJobs>& jobs) {
  if constexpr (kJobs == 1 && Plan::kInputs + Plan::kOutputs == Plan::kOperands) {
    Plan& only = jobs.items[0].plan;
    if (make_tiled(only.layout, only.operands, Plan::kPack))
      return launch_map<Plan::kPack, Access::kTiled, void>(device, program, jobs);
  }
  if constexpr (Plan::kInputs > 0) {
    const std::optional<rl_dtype> weight = aligned_weight(jobs);
    if (weight == RL_FLOAT32) return launch_aligned_map<WideWeight<Plan>>(device, program, jobs);
    if (weight) return launch_aligned_map<typename Plan::Element>(device, program, jobs);
  }
  launch_map<2, Access::kGeneral, void>(device, program, jobs);
}

template <class Program, class Plan, class... More>
void run_map(Device& device, const Program& program, const Plan& plan, const More&... more) {
  if (plan.idle() && (more.idle() && ...)) return;
  Several<MapJob<Plan>, 1 + sizeof...(More)> jobs{{{.plan = plan}, {.plan = more}...}};
  run_jobs(device, program, jobs);
}

}  // namespace rl::gpu
