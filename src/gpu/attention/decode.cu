// Decoding with TMA. Each warp streams tiles of keys and values through a ring of its own and waits for no other,
// until the blocks of a cluster merge their results through each other's shared memory.
#include "gpu/attention/packed_rows.cuh"
#include "gpu/attention/panels.cuh"

namespace rl::gpu::attention {
namespace {

struct DecodePlan {
  sm90::TensorMap key;
  sm90::TensorMap value;
  Attention p;
  Splits splits;  // one, if the blocks of a unit are a cluster
  int32_t* error_flag;
};

template <int kHead, int kWarps, int kKeys, int kStages>
struct DecodeMemory {
  using Tile = Panels<kKeys, kHead>;
  using Results = WarpResults<kWarps, kHead>;

  union {
    Tile tiles[kWarps][kStages][2];
    Results results;
  };
  sm90::Barrier full[kWarps][kStages];
};

template <class T, int kHead, int kWarps, int kKeys, int kStages>
__global__ void __launch_bounds__(kWarps* kWarp) decode_kernel(const __grid_constant__ DecodePlan plan) {
  if constexpr (!sm90::kSm90a) return;
  using Memory = DecodeMemory<kHead, kWarps, kKeys, kStages>;
  constexpr int kSteps = kHead / 16, kStride = kWarps * kKeys;
  extern __shared__ __align__(sm90::kSwizzleAlignment) std::byte panel_memory[];
  Memory& memory = *reinterpret_cast<Memory*>(panel_memory);
  const Attention& p = plan.p;
  const int warp = sm90::warp_index();
  const PackedRows rows(p, blockIdx.x, 0, kWarpRows);
  const int key_head = rows.first_head / p.group;
  Place<false> place = rows.place(0);
  if (sm90::elected()) {
    sm90::prefetch(plan.key), sm90::prefetch(plan.value);
    for (sm90::Barrier& full : memory.full[warp]) full.init(1);
    sm90::publish_shared_writes();
  }
  __syncwarp();
  follow_previous_kernel(false);
  if (rows.leads_sequence()) check_length(p, rows.batch, plan.error_flag);
  const Band band = p.band_for(shuffle(p.band_of(rows.batch).keys, 0));
  const Interval keys = share_of(band.keys_of({0, p.queries}), kDropoutBlock, kStride, blockIdx.y, gridDim.y);

  // The queries first, or they would wait behind the whole ring.
  uint32_t queries[kSteps][4];
  RL_UNROLL
  for (int half = 0; half < 2; ++half) {
    const T* from = p.query.row<T>(rows.batch, place.head[half], place.row[half]) + lane_column();
    RL_UNROLL
    for (int column = 0; column < kHead; column += 8)
      queries[column / 16][column / 8 % 2 * 2 + half] =
          load_element_if<4>(lane_row(half) < rows.count && column < p.query.width, from + column);
  }
  const auto fetch = [&](int stage, int first) {
    if (first >= keys.end || !sm90::elected()) return;
    auto& [key_tile, value_tile] = memory.tiles[warp][stage];
    sm90::Barrier& full = memory.full[warp][stage];
    full.arrive_expecting(2 * sizeof(key_tile));
    key_tile.load(plan.key, rows.batch, key_head, first, full, true);
    value_tile.load(plan.value, rows.batch, key_head, first, full, true);
  };
  RL_UNROLL
  for (int stage = 0; stage < kStages; ++stage) fetch(stage, keys.first + warp * kKeys + stage * kStride);

  RunningSoftmax softmax;
  float sums[kHead / 2] = {};
  sm90::Cursor<kStages> at;
  for (int first = keys.first + warp * kKeys; first < keys.end; first += kStride, at.advance()) {
    auto& [key_tile, value_tile] = memory.tiles[warp][at.stage];
    memory.full[warp][at.stage].wait(at.parity);
    if (band.keys < first + kKeys) value_tile.clear_from_row(band.keys - first);
    float scores[kKeys / 2] = {}, factors[2];
    uint32_t words[4], weights[kKeys / 16][4];
    RL_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      RL_UNROLL
      for (int key = 0; key < kKeys; key += 16) {
        load_fragments(words, key_tile.square(key, step));
        multiply_add<T>(four_of(scores, key / 2), queries[step], words[0], words[2]);
        multiply_add<T>(four_of(scores, key / 2 + 4), queries[step], words[1], words[3]);
      }
    }
    place.first_column = first;
    scale_and_cap<T>(p, scores, [](int, float) {});
    place.hide(p, band, band.covers({0, p.queries}, {first, first + kKeys}), scores);
    if (softmax.weigh<false>(scores, kLog2e, factors)) scale_rows(sums, factors);
    if (p.seed != nullptr) drop(scores, place.kept<kKeys / 2>(p));
    narrow_rows<T>(scores, weights);
    RL_UNROLL
    for (int key = 0; key < kKeys; key += 16) {
      RL_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        load_fragments<true>(words, value_tile.square(key, step));
        multiply_add<T>(four_of(sums, 8 * step), weights[key / 16], words[0], words[1]);
        multiply_add<T>(four_of(sums, 8 * step + 4), weights[key / 16], words[2], words[3]);
      }
    }
    __syncwarp();
    fetch(at.stage, first + kStages * kStride);
  }

  // Only now may the next kernel start, which measures faster than at once.
  follow_previous_kernel();
  softmax.finish();
  __syncthreads();
  memory.results.put(rows, softmax, sums);
  const int blocks = gridDim.y / plan.splits.count;
  const bool clustered = blocks > 1;
  clustered ? sm90::sync_cluster() : __syncthreads();
  Memory::Results::merge(p, rows, plan.splits, blockIdx.y, clustered ? blockIdx.y : 0, blocks,
                         [&](int rank) { return sm90::in_block(rank, &memory.results); });
  // A block's memory must outlast the others' reads.
  if (clustered) announce_to_cluster(), wait_for_cluster();
}

constexpr int kLeastKeysOfSplit = 256;
constexpr int kLargestCluster = 8;  // a second kernel merges 16 sooner: attention 1 32 8 1 8192 128

template <class T, int kHead, int kWarps, int kKeys, int kStages>
void launch(Device& device, const Attention& p) {
  using Memory = DecodeMemory<kHead, kWarps, kKeys, kStages>;
  const int64_t units = PackedRows::units(p);
  const int processors = device.properties().processors;
  const int seen = p.band_for(p.keys).keys_of({0, p.queries}).size();
  // One block on each multiprocessor fills the memory's queues. Uneven or left-over work needs smaller pieces.
  const bool evens_out = (p.lengths && units > p.key_heads) || units > 2 * processors;
  const int wanted = (evens_out ? 4 : 1) * processors / units;
  const int count = std::max(std::min(wanted, seen / kLeastKeysOfSplit), 1);
  const bool clustered = count <= std::min(kLargestCluster, device.properties().largest_cluster);
  const DecodePlan plan{map_of_heads(p.key, p.dtype, p.batches, p.key_heads, p.keys, kKeys),
                        map_of_heads(p.value, p.dtype, p.batches, p.key_heads, p.keys, kKeys), p,
                        Splits::allocate(device, p, clustered ? 1 : count), device.context().error_flag};
  device.log("TMA decoding, head ", kHead, ", ", count, " splits of the keys", clustered ? " in a cluster" : "");
  device.launch(decode_kernel<T, kHead, kWarps, kKeys, kStages>,
                {units, {kWarps * kWarp}, count, clustered, sizeof(Memory)}, plan);
  plan.splits.merge(device, p);
}

}  // namespace

void decode_with_tma(Device& device, const Attention& p) {
  with_half_type(p.dtype, [&]<class T>() {
    if (p.widest() <= 64) return launch<T, 64, 4, 32, 3>(device, p);
    if (p.widest() <= 128) return launch<T, 128, 4, 16, 3>(device, p);
    launch<T, 256, 4, 16, 3>(device, p);
  });
}

}  // namespace rl::gpu::attention
