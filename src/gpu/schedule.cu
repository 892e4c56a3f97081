#include <algorithm>
#include <cstring>

#include "gpu/schedule.cuh"
#include "gpu/tuning.cuh"

namespace rl::gpu {

const Tuning& tuning() {
  static Tuning current;
  if (const char* wanted = std::getenv("RL_TUNE")) {
    current = {};
    int at, value, used;
    while (std::sscanf(wanted, "%d=%d%n", &at, &value, &used) == 2)
      reinterpret_cast<int*>(&current)[at] = value, wanted += used;
  }
  return current;
}

namespace {

constexpr int kMostThreads = 1024;
constexpr int kMostAcrossThreads = 512;
constexpr int kStreamedDepth = 4;

RowsSchedule streamed(int threads, int cluster) {
  return {kStreamedDepth, true, threads * cluster, dim3(1, threads), cluster};
}

// Spreads the row over as many blocks as hold `block_packs` each; streams it if the largest cluster cannot hold it.
RowsSchedule held(int64_t packs, int depth, int block_packs, int largest_cluster) {
  const int cluster = std::min<int64_t>(ceil_div(packs, block_packs), largest_cluster);
  const int64_t threads = round_up(ceil_div(packs, cluster * depth), kWarp);
  if (threads > kMostThreads) return streamed(kMostThreads / 2, largest_cluster);
  return {depth, false, static_cast<int>(threads) * cluster, dim3(1, threads), cluster};
}

RowsSchedule by_width(int64_t width, RowsNeeds needs, int largest_cluster) {
  const Tuning& tune = tuning();
  const int64_t packs = std::max<int64_t>(ceil_div(width, needs.pack), 1);
  const bool ragged = width % needs.pack != 0;  // shifting has a cost per thread, so such threads hold more
  if (packs <= 2 * kWarp) {
    const int lanes = ceil_pow2(ceil_div(packs, 2));
    return {2, false, lanes, dim3(1, lanes), 1};
  }
  if (needs.single_pass) {
    constexpr int64_t kPacksOfBlock = 1 << 15;
    const int threads = std::min<int64_t>(ceil_pow2(ceil_div(packs, 2 * kStreamedDepth)), tune.stream_threads);
    return streamed(std::max(threads, kWarp),
                    std::min<int64_t>(ceil_pow2(ceil_div(packs, kPacksOfBlock)), largest_cluster));
  }
  if (needs.sums_columns)
    return held(packs, 2, packs <= tune.widest_in_block ? tune.widest_in_block : 1024, largest_cluster);
  if (tune.force_stream) return streamed(tune.stream_threads, tune.force_stream);
  if (packs > 4 * kWarp && packs <= tune.widest_shallow && !ragged) return held(packs, 2, tune.widest_shallow, 1);
  if (packs <= tune.widest_in_block) return held(packs, 4, tune.widest_in_block, 1);
  return held(packs, 4, ragged ? tune.ragged_block_packs : tune.cluster_block_packs, largest_cluster);
}

// Puts adjacent rows on adjacent lanes, as far as a cluster has room for their teams.
void turn_across(RowsSchedule& schedule, int64_t rows, int largest_cluster) {
  const int team = ceil_pow2(schedule.team);
  const int adjacent =
      std::min<int64_t>({tuning().across_rows, ceil_pow2(rows), largest_cluster * kMostAcrossThreads / team});
  if (adjacent <= 1) return;
  const int threads = std::max(std::min(team, tuning().across_threads / adjacent), team / largest_cluster);
  schedule.block = dim3(adjacent, threads);
  schedule.cluster = ceil_div(schedule.team, threads);
}

}  // namespace

bool is_aligned(const Layout& layout, std::span<const Operand> operands, int pack) {
  return layout.width() % pack == 0 && std::ranges::all_of(operands, [](const Operand& operand) {
           if (!operand.present() || operand.pattern == Pattern::kAligned) return true;
           return operand.role == Role::kAnyIn ? operand.pattern == Pattern::kBroadcast : !is_streamed(operand.role);
         });
}

bool make_tiled(Layout& layout, std::span<Operand> operands, int pack) {
  const auto fits = [&](const Operand& operand) {
    if (operand.pattern == Pattern::kAligned) return true;
    int64_t bits = reinterpret_cast<intptr_t>(operand.data) | operand.strides[0];
    for (int dim = 2; dim < layout.rank; ++dim) bits |= operand.strides[dim];
    return operand.role == Role::kIn && operand.strides[1] == size_of(operand.dtype) && bits % 16 == 0;
  };
  if (!layout.across || layout.sizes[0] % pack != 0 || layout.sizes[1] % pack != 0 ||
      !std::ranges::all_of(operands, fits))
    return false;
  layout.rows /= pack;
  layout.sizes[1] /= pack;
  layout.divisors[1] = Divisor(layout.sizes[1]);
  for (Operand& operand : operands) operand.strides[1] *= pack;
  return true;
}

dim3 map_block(const Layout& layout, int pack, int depth, bool tiled) {
  const Tuning& tune = tuning();
  const int most_rows = tiled ? tune.tile_rows : layout.across ? tune.map_across_rows : 1;
  const int rows = std::min<int64_t>(most_rows, ceil_pow2(layout.rows));
  const int most_lanes = tiled           ? tune.tile_lanes
                         : layout.across ? std::max(tune.map_across_lanes, kWarp / rows)
                                         : kWarp;
  const int lanes = std::min<int64_t>(most_lanes, ceil_pow2(ceil_div(layout.width(), pack * depth)));
  return dim3(rows, lanes, (tiled ? tune.tile_threads : tune.map_threads) / (rows * lanes));
}

RowsSchedule schedule_rows(const Layout& layout, RowsNeeds needs, const Properties& properties) {
  RowsSchedule schedule = by_width(layout.width(), needs, properties.largest_cluster);
  if (needs.sums_columns && schedule.streamed) return schedule;
  if (layout.across) turn_across(schedule, layout.rows, properties.largest_cluster);
  const int threads = needs.sums_columns ? tuning().sum_threads : tuning().row_threads;
  if (schedule.cluster == 1) schedule.block.z = std::max<int>(threads / (schedule.block.x * schedule.block.y), 1);
  return schedule;
}

}  // namespace rl::gpu
