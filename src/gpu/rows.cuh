// The rows engine of the GPU: a team of threads takes a row, in a warp, a block or a cluster.
#pragma once

#include "gpu/bind.cuh"
#include "gpu/column_sums.cuh"
#include "gpu/row.cuh"
#include "gpu/schedule.cuh"
#include "gpu/tuning.cuh"

namespace rl::gpu {

struct RowsJob {
  int lanes;  // of a span: a power of two
  int team;
  int rows_ahead;
  int32_t* error_flag;
  Partials partials;
};

template <class Plan>
constexpr int kSumsOf = Plan::template kCount<Role::kColumnSum>;

// These kernels have fewer blocks than rows.
template <class Program, class Plan>
constexpr bool kLoops = kSumsOf<Plan> > 0 || MayStop<Program>;

// The bound caps registers at 64, so that 1024 threads stay resident.
template <class Span, bool kStreamed, class Program, class Plan>
__global__ __launch_bounds__(1024) void rows_kernel(const __grid_constant__ Program program,
                                                    const __grid_constant__ RowsJob job,
                                                    const __grid_constant__ Plan plan) {
  constexpr bool kEarly = Span::kAligned && Span::kDepth == 2 && !kLoops<Program, Plan>;
  constexpr Keeping kKeeping = kStreamed ? Keeping::kStreamed : kEarly ? Keeping::kEarly : Keeping::kHeld;
  const Layout& layout = plan.layout;
  const int lanes = Span::kDepth > 2 ? kWarp : job.lanes;
  const auto span_of = [&](int y, int64_t width) {
    const unsigned thread = blockIdx.y * blockDim.y + y;
    return Span(thread / kWarp, thread & (lanes - 1), lanes, width);
  };
  Team<!Span::kAligned> team;
  ColumnSums<Span, kSumsOf<Plan>, kStreamed> sums(job.partials);
  const unsigned adjacent = Span::kAligned ? 1 : blockDim.x;
  const unsigned rows_of_block = adjacent * blockDim.z;
  int64_t first = int64_t{blockIdx.x} * rows_of_block;
  if constexpr (kLoops<Program, Plan>) follow_previous_kernel();
  do {
    const int64_t index = first + threadIdx.z * adjacent + (Span::kAligned ? 0 : threadIdx.x);
    const bool real = index < layout.rows;
    const int64_t width = real ? layout.width() : 0;
    const BoundRow bound(plan, real ? index : 0);
    Row<Span, kKeeping, decltype(sums)> row(
        {span_of(threadIdx.y, width), real && blockIdx.y == 0 && threadIdx.y == 0, width, layout.width(),
         job.team * Span::kDepth * Span::N, job.rows_ahead, job.error_flag},
        team, sums);
    if constexpr (!kLoops<Program, Plan>) follow_previous_kernel();
    bound.run(program, row);
    if (row.stopped()) return;
    sums.next_row();
    first += int64_t{gridDim.x} * rows_of_block;
  } while (kLoops<Program, Plan> && first < layout.rows);
  sums.flush([&](int y) { return span_of(y, layout.width()); });
}

template <int kDepth, bool kStreamed, Access kAccess, class Program, class Plan>
void launch_rows(Device& device, const Program& program, const Plan& plan, const RowsSchedule& schedule) {
  using Packs = Span<Plan::kPack, kDepth, kAccess>;
  constexpr int kSums = kSumsOf<Plan>;
  const auto kernel = rows_kernel<Packs, kStreamed, Program, Plan>;
  const Layout& layout = plan.layout;
  const dim3 block = schedule.block;
  const int threads = block.x * block.y * block.z;
  const size_t shared =
      Mailboxes(block, schedule.cluster).bytes() + ColumnSums<Packs, kSums, kStreamed>::kBytesPerThread * threads;
  Launch shape{ceil_div(layout.rows, block.x * block.z), block, schedule.cluster, true, shared};
  RowsJob job{std::min(schedule.team, kWarp), schedule.team, 0, device.context().error_flag, {}};

  int64_t resident = std::max(device.properties().processors * (1024 / threads) / schedule.cluster, 1);
  if constexpr (kSums > 0) {
    if (schedule.cluster > 1 && shape.blocks > 1)
      resident =
          std::clamp<int64_t>(device.resident_clusters(reinterpret_cast<const void*>(kernel), shape), 1, resident);
    shape.blocks = std::min(shape.blocks, resident);
    job.partials = {nullptr, round_up(layout.width(), Plan::kPack), kSums};
    job.partials.data = device.allocate<float>(shape.blocks * kSums * job.partials.pitch);
  }
  if constexpr (MayStop<Program>)
    if (program.may_stop) shape.blocks = std::min(shape.blocks, resident * tuning().stop_waves);
  const int percent = kSums > 0 ? tuning().sum_prefetch : tuning().wide_prefetch;
  if (block.x == 1 && layout.rows > resident * block.z) job.rows_ahead = resident * block.z * percent / 100;

  device.log("rows ", kAccess == Access::kAligned ? "aligned" : "general", kStreamed ? " streamed, " : " held, ",
             shape.blocks, " clusters of ", schedule.cluster, " blocks of ", block.x, " x ", block.y, " x ", block.z,
             ", ", kDepth, " packs a thread");
  device.launch(kernel, shape, program, job, plan);
  if constexpr (kSums > 0) finish_column_sums(device, job.partials, shape.blocks, layout.width(), plan.operands);
}

template <class Program, class Plan>
void run_rows(Device& device, const Program& program, const Plan& plan) {
  if (plan.idle()) return;
  constexpr bool kSums = kSumsOf < Plan >> 0;
  const RowsSchedule schedule =
      schedule_rows(plan.layout, {Plan::kPack, SinglePass<Program>, kSums}, device.properties());
  const bool aligned = schedule.block.x == 1 && is_aligned(plan.layout, plan.operands, Plan::kPack);
  const auto launch = [&]<int kDepth, bool kStreamed>() {
    // Rows that are streamed only for being huge are too rare for a kernel of their own.
    if constexpr (!kStreamed || SinglePass<Program>)
      if (aligned) return launch_rows<kDepth, kStreamed, Access::kAligned>(device, program, plan, schedule);
    launch_rows<kDepth, kStreamed, Access::kGeneral>(device, program, plan, schedule);
  };
  if (schedule.streamed) return launch.template operator()<4, true>();
  if constexpr (!kSums && !SinglePass<Program>)
    if (schedule.depth == 4) return launch.template operator()<4, false>();
  launch.template operator()<2, false>();
}

}  // namespace rl::gpu
