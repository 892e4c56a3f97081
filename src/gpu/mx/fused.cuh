// The schedules of the fused forms. With under three bytes to move for each element, the rows engine's work for each
// thread, and not the memory, would set the pace of a norm. So a block of threads takes many rows: it keeps the weights
// as floats, and reads its next row while it works on this one.
#pragma once

#include <climits>

#include "gpu/map.cuh"
#include "gpu/mx/sink.cuh"
#include "gpu/rows.cuh"

namespace rl::gpu {

constexpr int kResidentRegisters = 64;
constexpr int kResidentDepth = 2;
constexpr int kLeastResidentRows = 2;  // of a block, on average: rms_norm_mx 600 7168

template <class T>
using NormPlan = Plan<In<T>, AnyIn, Counter>;

template <class T>
RL_FN void normalize_rows(const auto& program, const NormPlan<T>& plan) {
  constexpr int N = NormPlan<T>::kPack;
  using Packs = Span<N, kResidentDepth, Access::kAligned, int, false>;
  using Sums = ColumnSums<Packs, 0, false>;
  const auto& [input, weight, counter] = plan.operands;
  const auto rows = static_cast<unsigned>(plan.layout.rows);
  const auto width = static_cast<int>(plan.layout.width());
  __builtin_assume(blockDim.y > kWarp && blockDim.z == 1);
  const auto place = [&](int end) {
    return Place<Packs>{{static_cast<int>(threadIdx.y / kWarp), static_cast<int>(threadIdx.y % kWarp), kWarp, end},
                        false,
                        width,
                        width,
                        0,
                        0,
                        nullptr};
  };
  const Packs span = place(width).span;
  const Piece<Packs, Keeping::kEarly, void> piece(place(width));
  // Packs past the end stay zero, so the sum need not look for it.
  Team<false, false> team;
  const Sums no_sums({});
  Row<Packs, Keeping::kEarly, void, decltype(team), Sums> endless(place(INT_MAX), team, no_sums);

  const auto held = [](auto lanes_of_pack) {
    Several<Lanes<N>, kResidentDepth> lanes;
    repeat<kResidentDepth>([&](int k) { lanes[k] = lanes_of_pack(k); });
    return [lanes](const Packs&) { return [lanes](int k) { return lanes[k]; }; };
  };
  Several<Pack<T>, kResidentDepth> next{};
  const std::byte* from = input.data + blockIdx.x * input.strides[1] + span.column(0) * sizeof(T);
  const auto read_next = [&](bool exists) {
    repeat<kResidentDepth>([&](int k) {
      next[k] = Pack<T>::read(from + span.offset(k) * sizeof(T), exists && span.count(k) > 0, next[k]);
    });
    from += gridDim.x * input.strides[1];
  };

  read_next(true);
  const AnyPacks<Packs> weights(span, {weight.data, weight}, 1.f);
  const auto w = held([&](int k) { return weights(k) + program.norm.weight_offset; });
  auto norm = program.norm;
  norm.weight_offset = -0.f;  // which the compiler need not add
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < rows; index += gridDim.x) {
    const auto x = held([&](int k) { return next[k].lanes(); });
    read_next(index + gridDim.x < rows);
    __syncwarp();  // or the compiler puts the read off until after the sum
    store_mx<T>(piece, program.sink, {counter.data + index * counter.strides[1], counter},
                norm.template formula<T>(endless, x), x, w);
  }
}

// FP4 has the least time for arithmetic, so its usual forms get loops in which the compiler knows them.
template <rl_mx_format kFormat, unsigned kBlockSize, class Program>
RL_FN Program with_known_format(Program program) {
  constexpr mx::Element kElement = mx::element_of(kFormat);
  constexpr int kSizeLog2 = std::countr_zero(kBlockSize);
  program.sink.codec.format = kFormat;
  program.sink.codec.element = kElement;
  program.sink.blocks.size = kBlockSize;
  program.sink.size_log2 = kSizeLog2;
  return program;
}

template <class T, class Program>
__global__ __maxnreg__(kResidentRegisters) void resident_norm_kernel(const __grid_constant__ Program program,
                                                                     const __grid_constant__ NormPlan<T> plan) {
  const mx::Sink& sink = program.sink;
  follow_previous_kernel();
  if (sizeof(T) == 2 && sink.codec.format == RL_MX_FP4_E2M1 && sink.blocks.size == 32) {
    normalize_rows<T>(with_known_format<RL_MX_FP4_E2M1, 32>(program), plan);
  } else if (sizeof(T) == 2 && sink.codec.format == RL_MX_NVFP4) {
    const float tensor_scale = *sink.codec.tensor_scale;
    Program known = with_known_format<RL_MX_NVFP4, 16>(program);
    known.sink.codec.tensor_scale = &tensor_scale;
    normalize_rows<T>(known, plan);
  } else {
    normalize_rows<T>(program, plan);
  }
}

// The team is that of the rows engine, so the sums have the same bits. Returns whether the plan suits.
template <class T, class Program>
bool run_resident_norm(Device& device, const Program& program, const NormPlan<T>& plan) {
  const Layout& layout = plan.layout;
  const Properties& properties = device.properties();
  if (layout.rank != 2 || !aligned_weight(layout, std::span(plan.operands, 1), plan.kPack, true)) return false;
  const RowsSchedule schedule = schedule_rows(layout, kNeeds<Program, NormPlan<T>>, properties, 1);
  if (schedule.depth != kResidentDepth || schedule.team <= kWarp) return false;
  const int64_t blocks = properties.processors * (kRegisterFile / kResidentRegisters / schedule.team);
  if (layout.rows <= kLeastResidentRows * blocks) return false;
  device.log("mx resident norm, ", blocks, " blocks of ", schedule.team);
  device.launch(resident_norm_kernel<T, Program>, {blocks, dim3(1, schedule.team)}, program, plan);
  return true;
}

template <class Program, class Plan>
void run_rows_into_sink(Device& device, const Program& program, const Plan& given) {
  const Plan plan = for_rounding(given, program.sink);
  if constexpr (Plan::kInputs == 1)
    if (run_resident_norm(device, program, plan)) return;
  // A warp must hold all the lanes of a block.
  run_rows(device, program, plan, std::min(kWarp * Plan::kPack / program.sink.blocks.size, tuning::kAcrossRows));
}

void run_map_into_sink(Device& device, const auto& program, const auto& plan) {
  run_map(device, program, with_room_for_blocks(for_rounding(plan, program.sink), program.sink));
}

}  // namespace rl::gpu
