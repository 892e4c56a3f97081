// Sums of gathered rows. A block takes a chunk of entries and a tile of columns, and its teams take equal stretches of
// the chunk, so the lengths of the rows do not matter. A row that crosses chunks is finished by a second kernel.
#include "gpu/sparse/elements.cuh"
#include "gpu/sparse/engines.cuh"
#include "gpu/sparse/share.cuh"
#include "gpu/sparse/tuning.cuh"

namespace rl::gpu {
namespace {

constexpr int kMostThreads = 256;
constexpr int kJoinThreads = 128;
constexpr int kDepth = 4;              // rows that a thread has on their way
constexpr int kStaged = 4;             // entries that a thread fetches at once
constexpr int64_t kNoRow = INT64_MIN;  // no offset, even with negative strides

struct Schedule {
  TeamTiling tiling;
  int stretch;  // the entries of a team
  Divisor by_stretch;
  int chunk_entries;
  int64_t chunks;
  unsigned filling_blocks;  // come first in the grid
  unsigned row_blocks;      // that cover the rows once
  int64_t filled_tiles;     // by one block
  bool reads_once;          // no row of the dense matrix is worth keeping in L2
  bool stages_products;     // for a single column, whose speed is set by how much room is left for L1
  int join_lanes;
  Guard guard;
  // For each chunk: the offset of the first row that ends in it, the sum up to that end, and that after the last end.
  int64_t* head_rows;
  float* heads;
  float* tails;

  template <class Sum>
  RL_FN Sum& part(float* parts, int64_t chunk, int64_t share) const {
    return reinterpret_cast<Sum*>(__builtin_assume_aligned(parts, 16))[chunk * tiling.shares() + share];
  }
};

// Rows of the result.
template <class Share>
class Results {
 public:
  RL_FN Results(const Segments& sum, const TeamTiling& tiling, int64_t share)
      : out_(sum.out, tiling, share), has_base_(sum.base != nullptr), to_base_(sum.base - sum.out.data) {}

  RL_FN typename Share::Raw base(int64_t row) const {
    return has_base_ ? out_.read(row + to_base_) : typename Share::Raw{};
  }
  RL_FN void prefetch_base(int64_t row) const { out_.prefetch(row + to_base_); }
  RL_FN void write(typename Share::Raw values, int64_t row) const { out_.write(values, row); }
  RL_FN void finish(typename Share::Sum total, int64_t row) const {
    if (has_base_) total = total + base(row).lanes();
    write(Share::Raw::of(total), row);
  }

 private:
  Share out_;
  bool has_base_;
  int64_t to_base_;
};

// Each thread looks at a row, and checks its pointers on the way.
template <class Share>
RL_FN void fill_empty_rows(const Segments& sum, const Schedule& schedule) {
  const TeamTiling& tiling = schedule.tiling;
  const int lane = threadIdx.x % kWarp;
  const int64_t row = int64_t{blockIdx.x % schedule.row_blocks} * blockDim.x + threadIdx.x;
  bool is_empty = row < sum.filled_rows;
  if (is_empty && sum.pointers) {
    sum.pointers.check(row, sum.entries, schedule.guard);
    is_empty = sum.pointers[row] == sum.pointers[row + 1];
  } else if (is_empty) {
    const int64_t after = sum.keys.first_above(row, 0, sum.entries);
    is_empty = after == 0 || sum.keys[after - 1] != row;
  }
  const unsigned empty = __ballot_sync(~0U, is_empty);
  if (empty == 0) return;
  __shared__ uint8_t empty_lanes[kMostThreads];
  uint8_t* listed = empty_lanes + threadIdx.x - lane;
  if (is_empty) listed[__popc(empty & ((1U << lane) - 1))] = lane;
  __syncwarp();
  const int count = __popc(empty);
  const int64_t first_tile = blockIdx.x / schedule.row_blocks * schedule.filled_tiles;
  const int64_t end_share = min(first_tile + schedule.filled_tiles, tiling.tiles) << tiling.team_bits;
  const int teams = kWarp >> tiling.team_bits;
  for (int64_t share = (first_tile << tiling.team_bits) + lane % tiling.team(); share < end_share;
       share += tiling.team()) {
    const Results<Share> results(sum, tiling, share);
    for (int first = lane >> tiling.team_bits; first < count; first += kStaged * teams) {
      const auto each_empty = [&](auto f) {
        RL_UNROLL
        for (int i = 0, at = first; i < kStaged; ++i, at += teams)
          if (at < count) f(i, (row - lane + listed[at]) * sum.out.row_stride);
      };
      typename Share::Raw values[kStaged];
      each_empty([&](int i, int64_t offset) { values[i] = results.base(offset); });
      each_empty([&](int i, int64_t offset) { results.write(values[i], offset); });
    }
  }
}

// As RowPointers::row_of, by a whole warp in a fifth of the steps.
RL_FN int64_t row_of_together(const RowPointers& pointers, int64_t entry) {
  int64_t low = 0;
  for (int64_t count = pointers.rows; count > 1;) {
    const int64_t step = (count + kWarp - 1) / kWarp;
    const int64_t ahead = (threadIdx.x % kWarp + 1) * step;
    const int64_t passed = __popc(__ballot_sync(~0U, ahead < count && pointers[low + ahead] <= entry)) * step;
    low += passed;
    count = min(step, count - passed);
  }
  return low;
}

// A chunk's entries in shared memory. Each stretch is followed by a gap, which spreads the teams over the banks.
struct Chunk {
  int64_t* ends;     // the row's offset in the result if this is its last entry, else kNoRow
  float* weights;    // or the whole products
  int64_t* sources;  // offsets in the dense matrix, unless products are staged

  RL_ANYWHERE static int slots(const Schedule& schedule) { return slot(schedule, schedule.chunk_entries); }  // even
  RL_ANYWHERE static int slot(const Schedule& schedule, int entry) {
    return entry + schedule.by_stretch.divide(static_cast<uint32_t>(entry));
  }
  static size_t bytes(const Schedule& schedule) {
    return slots(schedule) * ((schedule.stages_products ? 1 : 2) * sizeof(int64_t) + sizeof(float));
  }
};

// Safe before the previous kernel has ended. It turns all but the first wait of stage() into hits in L2.
RL_FN void prefetch_entries(const Segments& sum, const Schedule& schedule, unsigned block, int64_t first) {
  constexpr int kStep = 16;
  if (!sum.pointers) return;
  const int at = threadIdx.x * kStep;
  if (at < schedule.chunk_entries && first + at < sum.entries) {
    prefetch_to_l2(sum.columns.at(first + at));
    prefetch_to_l2(sum.weights.at(first + at));
  }
  const int64_t row = (int64_t{block} * blockDim.x + threadIdx.x) * kStep;
  if (row < sum.pointers.rows) prefetch_to_l2(sum.pointers.at(row));
}

// The last chunk is padded with copies of the last entry. They follow the last end, and so are in no row.
template <class Share>
RL_FN void fetch_entries(const Segments& sum, const Schedule& schedule, Chunk chunk, int64_t first, int thread,
                         int threads) {
  const int last = min(sum.entries - 1 - first, int64_t{schedule.chunk_entries});
  for (int start = thread; start < schedule.chunk_entries; start += kStaged * threads) {
    int64_t columns[kStaged], keys[kStaged], next_keys[kStaged];
    uint32_t weights[kStaged];
    const auto place = [&](int i) { return min(start + i * threads, last); };
    RL_UNROLL
    for (int i = 0; i < kStaged; ++i)
      weights[i] = sum.weights ? read_bits(sum.weights.from(first), place(i)) : __float_as_uint(sum.scale);
    read_indices(sum.columns.from(first), place, columns);
    if (sum.keys) {
      read_indices(sum.keys.from(first), place, keys);
      read_indices(
          sum.keys.from(first), [&](int i) { return min(place(i) + 1, last); }, next_keys);
    }
    RL_UNROLL
    for (int64_t& column : columns) {
      const bool is_valid = sum.dense_rows == 0 || schedule.guard.admit(column, sum.dense_rows, Checked::kColumn);
      column = is_valid ? column * sum.dense.row_stride : 0;
    }
    using T = typename Share::Element;
    const bool multiplies = !Share::kIsPacked && schedule.stages_products;
    Pack<T> factors[kStaged];
    RL_UNROLL
    for (int i = 0; i < kStaged; ++i)
      if constexpr (!Share::kIsPacked) factors[i] = Pack<T>::gather(sum.dense.data + columns[i], 0, multiplies ? 1 : 0);
    RL_UNROLL
    for (int i = 0, at = start; i < kStaged; ++i, at += threads) {
      if (at >= schedule.chunk_entries) break;
      const int slot = Chunk::slot(schedule, at);
      const bool ends_row = sum.keys && (keys[i] != next_keys[i] || at == last);
      const float weight = float_of_bits(weights[i], sum.weights ? sum.weights.dtype : RL_FLOAT32);
      chunk.ends[slot] = ends_row ? keys[i] * sum.out.row_stride : kNoRow;
      chunk.weights[slot] = multiplies ? weight * factors[i].lanes()[0] : weight;
      if (!multiplies) chunk.sources[slot] = columns[i];
    }
  }
}

// Looks at each of the chunk's rows, or searches for each entry's if nearly all are empty.
RL_FN void mark_ends(const Segments& sum, const Schedule& schedule, Chunk chunk, int64_t first, int count,
                     int64_t first_row, int64_t last_row) {
  const bool by_entry = last_row - first_row > 8 * count;
  const int steps = by_entry ? count : max(last_row - first_row + 1, int64_t{0});
  for (int i = threadIdx.x; i < steps; i += blockDim.x) {
    const int64_t row = by_entry ? sum.pointers.first_above(first + i, first_row + 1, last_row + 1) - 1 : first_row + i;
    const int64_t begin = sum.pointers[row];
    const int64_t end = sum.pointers[row + 1];
    if (begin < end && end > first && end <= first + count && (!by_entry || end == first + i + 1))
      chunk.ends[Chunk::slot(schedule, end - 1 - first)] = row * sum.out.row_stride;
  }
}

template <class Share>
RL_FN void stage(const Segments& sum, const Schedule& schedule, Chunk chunk, int64_t first) {
  __shared__ int64_t outer_rows[2];
  const int count = min(sum.entries - first, int64_t{schedule.chunk_entries});
  const int searching = sum.pointers ? 2 * kWarp : 0;
  if (threadIdx.x < searching) {
    const int side = threadIdx.x / kWarp;
    const int64_t row = row_of_together(sum.pointers, first + side * (count - 1));
    if (threadIdx.x % kWarp == 0) outer_rows[side] = row;
  } else {
    fetch_entries<Share>(sum, schedule, chunk, first, threadIdx.x - searching, blockDim.x - searching);
  }
  __syncthreads();
  if (!sum.pointers) return;
  mark_ends(sum, schedule, chunk, first, count, outer_rows[0], outer_rows[1]);
  __syncthreads();
}

// The sum since the last end of a row, and whether there was one.
template <class Sum>
struct Carry {
  Sum sum;
  bool has_end;

  RL_FN void follow(const Carry& earlier) {
    if (!has_end) *this = {earlier.sum + sum, earlier.has_end};
  }
  RL_FN Carry from(int lane) const { return {shuffle(sum, lane), shuffle(int{has_end}, lane) != 0}; }
};

// Returns the carry of all the teams before this one. The whole block calls it, and each thread lends its own of
// `sums`.
template <class Sum>
RL_FN Carry<Sum> carry_in(Carry<Sum> own, int team, Sum* sums) {
  __shared__ bool have_ends[kMostThreads / kWarp];
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  for (int distance = team; distance < kWarp; distance *= 2) {
    const Carry<Sum> earlier = own.from(lane - distance);
    if (lane >= distance) own.follow(earlier);
  }
  if (lane >= kWarp - team) sums[threadIdx.x] = own.sum;
  if (lane == kWarp - 1) have_ends[warp] = own.has_end;
  Carry<Sum> before = own.from(lane - team);
  if (lane < team) before = {0.f, false};
  __syncthreads();
  for (int other = warp - 1; other >= 0 && !before.has_end; --other)
    before.follow({sums[other * kWarp + (lane | (kWarp - team))], have_ends[other]});
  return before;
}

template <class Share, int kBlocks>
__global__ void __launch_bounds__(kMostThreads, kBlocks)
    sum_kernel(const __grid_constant__ Segments sum, const __grid_constant__ Schedule schedule) {
  using Sum = typename Share::Sum;
  extern __shared__ int64_t staged[];
  if (blockIdx.x < schedule.filling_blocks) {
    follow_previous_kernel();
    return fill_empty_rows<Share>(sum, schedule);
  }

  const TeamTiling& tiling = schedule.tiling;
  const unsigned block = blockIdx.x - schedule.filling_blocks;
  const unsigned tile = block / static_cast<unsigned>(schedule.chunks);
  const unsigned number = block - tile * static_cast<unsigned>(schedule.chunks);
  const int slots = Chunk::slots(schedule);
  const Chunk chunk{staged, reinterpret_cast<float*>(staged + slots), staged + slots + slots / 2};
  const int64_t first = int64_t{number} * schedule.chunk_entries;
  prefetch_entries(sum, schedule, block, first);
  follow_previous_kernel();
  stage<Share>(sum, schedule, chunk, first);

  const int64_t share = (int64_t{tile} << tiling.team_bits) + (threadIdx.x & (tiling.team() - 1));
  const Share dense(sum.dense, tiling, share);
  const Results<Share> results(sum, tiling, share);
  const int first_slot = (threadIdx.x >> tiling.team_bits) * (schedule.stretch + 1);
  const uint64_t policy = cache_policy(schedule.reads_once);
  Sum total = 0.f;
  __shared__ Sum parked[kMostThreads];  // in registers the head would be copied at every entry
  int head_slot = -1;
  for (int slot = first_slot; slot < first_slot + schedule.stretch; slot += kDepth) {
    typename Share::Raw values[kDepth];
    RL_UNROLL
    for (int i = 0; i < kDepth; ++i) values[i] = Share::Raw::of(1.f);
    if (Share::kIsPacked || !schedule.stages_products) {
      RL_UNROLL
      for (int i = 0; i < kDepth; ++i) values[i] = dense.read(chunk.sources[slot + i], policy);
    }
    if (sum.base != nullptr) {
      RL_UNROLL
      for (int i = 0; i < kDepth; ++i)
        if (const int64_t row = chunk.ends[slot + i]; row != kNoRow) results.prefetch_base(row);
    }
    RL_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      total = fma(values[i].lanes(), chunk.weights[slot + i], total);
      const int64_t row = chunk.ends[slot + i];
      if (row == kNoRow) continue;
      if (head_slot >= 0) {
        results.finish(total, row);
      } else {
        parked[threadIdx.x] = total;
        head_slot = slot + i;
      }
      total = 0.f;
    }
  }

  Carry<Sum> own{total, head_slot >= 0};
  const Sum head = parked[threadIdx.x];
  const Carry<Sum> before = carry_in(own, tiling.team(), parked);
  if (own.has_end && (before.has_end || number == 0)) {
    results.finish(before.sum + head, chunk.ends[head_slot]);
  } else if (own.has_end) {
    schedule.part<Sum>(schedule.heads, number, share) = before.sum + head;
    if (share == 0) schedule.head_rows[number] = chunk.ends[head_slot];
  }
  if (threadIdx.x < blockDim.x - tiling.team() || schedule.chunks == 1) return;
  own.follow(before);
  schedule.part<Sum>(schedule.tails, number, share) = own.sum;
  if (share == 0 && !own.has_end) schedule.head_rows[number] = kNoRow;
}

// How many chunks before `chunk` have a tail that belongs to its head.
RL_FN int count_tails(const Schedule& schedule, int chunk) {
  for (int seen = 0;; seen += kDepth * kWarp) {
    int count = INT_MAX;
    RL_UNROLL
    for (int i = kDepth - 1; i >= 0; --i) {
      const int back = seen + i * kWarp + threadIdx.x % kWarp + 1;
      const int64_t row = schedule.head_rows[max(chunk - back, 1)];
      if (back >= chunk || row != kNoRow) count = back;
    }
    count = __reduce_min_sync(~0U, count);
    if (count != INT_MAX) return count;
  }
}

// The sum of the tails from `nearest` to `farthest` chunks back, in steps of `step`.
template <class Share, int kAtOnce>
RL_FN typename Share::Sum sum_tails(const Schedule& schedule, int chunk, int64_t share, int nearest, int farthest,
                                    int step) {
  using Sum = typename Share::Sum;
  using Part = Pack<float, Share::kCount>;
  Sum total = 0.f;
  for (int first = nearest; first <= farthest; first += kAtOnce * step) {
    Part tails[kAtOnce];
    RL_UNROLL
    for (int i = 0, back = first; i < kAtOnce; ++i, back += step)
      tails[i] = Part::read(&schedule.part<Sum>(schedule.tails, chunk - min(back, farthest), share));
    Sum some = 0.f;
    RL_UNROLL
    for (int i = 0, back = first; i < kAtOnce; ++i, back += step)
      if (back <= farthest) some = some + tails[i].lanes();
    total = total + some;
  }
  return total;
}

// A few lanes finish as many shares of the first row that ends in a chunk. If it is long, their whole warp helps.
template <class Share>
__global__ void __launch_bounds__(kJoinThreads, 4)
    join_kernel(const __grid_constant__ Segments sum, const __grid_constant__ Schedule schedule) {
  using Sum = typename Share::Sum;
  using Part = Pack<float, Share::kCount>;
  constexpr int kNear = 4;
  const int lanes = schedule.join_lanes;
  const int lane = threadIdx.x % kWarp;
  const int64_t task = (int64_t{blockIdx.x} * kJoinThreads + threadIdx.x) / lanes;
  const int64_t group = task / (schedule.chunks - 1);
  const int chunk = task - group * (schedule.chunks - 1) + 1;
  const bool has_task = group * lanes < schedule.tiling.shares();
  const int64_t share = (has_task ? group * lanes : 0) + lane % lanes;
  follow_previous_kernel();
  // Most often these two are all the parts, so they are fetched with the rows.
  const Part head = Part::read(&schedule.part<Sum>(schedule.heads, chunk, share));
  const Part tail = Part::read(&schedule.part<Sum>(schedule.tails, chunk - 1, share));
  int64_t rows[kNear + 1];
  RL_UNROLL
  for (int back = 0; back <= kNear; ++back) rows[back] = schedule.head_rows[max(chunk - back, 1)];
  const bool has_row = has_task && rows[0] != kNoRow;
  int near_tails = 0;
  RL_UNROLL
  for (int back = kNear; back >= 1; --back)
    if (back >= chunk || rows[back] != kNoRow) near_tails = back;

  Sum total = tail.lanes() + head.lanes();
  if (has_row) total = total + sum_tails<Share, kNear - 1>(schedule, chunk, share, 2, near_tails, 1);
  unsigned long_rows = __ballot_sync(~0U, has_row && near_tails == 0 && lane % lanes == 0);
  for (; long_rows != 0; long_rows &= long_rows - 1) {
    const int owner = __ffs(long_rows) - 1 + lane % lanes;
    const int its_chunk = shuffle(chunk, owner);
    Sum far = sum_tails<Share, 48 / Share::kCount>(schedule, its_chunk, shuffle(share, owner), lane / lanes + 2,
                                                   count_tails(schedule, its_chunk), kWarp / lanes);
    for (int distance = lanes; distance < kWarp; distance *= 2) far = far + shuffle(far, lane ^ distance);
    if (lane == owner) total = total + far;
  }
  if (has_row) Results<Share>(sum, schedule.tiling, share).finish(total, rows[0]);
}

// The lanes of a team. Narrow tiles stay in L2, which pays as far as rows are gathered more than once.
int choose_team(const Device& device, const Segments& sum) {
  if (sum.dense_rows == 0 || sum.entries <= 2 * sum.dense_rows) return kWarp;
  if (sum.dense_rows * sum.width * size_of(sum.dtype) <= device.properties().l2_bytes / 4) return tuning::kCachedTeam;
  return sum.entries < 8 * sum.dense_rows ? tuning::kLightlyTiledTeam : tuning::kTiledTeam;
}

// Aims at whole waves of blocks, as a last one that is nearly empty would wait for memory on its own.
int choose_stretch(int64_t entries, int64_t tiles, int teams, int64_t resident, int64_t other_blocks) {
  const int64_t longest = std::min(tuning::kLongestChunk / teams, tuning::kLongestStretch) / kDepth * kDepth;
  const int64_t waves = ceil_div(ceil_div(entries, teams * longest) * tiles, resident);
  const int64_t blocks = waves * resident - std::min(other_blocks, resident / 32);
  const int64_t even = ceil_div(entries, teams * std::max<int64_t>(blocks / tiles, 1));
  return static_cast<int>(std::clamp<int64_t>(round_up(even, kDepth), kDepth, longest));
}

template <class Share>
void run(Device& device, const Segments& sum) {
  constexpr int kUsualBlocks = 4;  // on a multiprocessor
  const int widest_team = Share::kIsPacked ? choose_team(device, sum) : kWarp;
  const TeamTiling tiling = Share::tiling(sum.width, widest_team);
  const int threads = tiling.team() <= 2 ? tuning::kNarrowThreads : kMostThreads;
  const int teams = threads / tiling.team();
  const int per_processor = widest_team == tuning::kTiledTeam ? tuning::kTiledBlocks : kUsualBlocks;
  const int64_t resident = device.properties().processors * per_processor * (kMostThreads / threads);
  const int64_t row_blocks = ceil_div(sum.filled_rows, threads);
  // Only copies of the base make filling slow enough to spread it out.
  const int64_t wanted_fillers = sum.base != nullptr ? resident : resident / 8 + 1;
  const int64_t filled_tiles =
      std::clamp<int64_t>(ceil_div(row_blocks * tiling.tiles, wanted_fillers), 1, tiling.tiles);
  const int64_t filling_blocks = row_blocks * ceil_div(tiling.tiles, filled_tiles);
  const int stretch = choose_stretch(sum.entries, tiling.tiles, teams, resident, filling_blocks);

  Schedule schedule{tiling, stretch, Divisor(stretch), teams * stretch};
  schedule.chunks = ceil_div(sum.entries, schedule.chunk_entries);
  schedule.filling_blocks = filling_blocks;
  schedule.row_blocks = row_blocks;
  schedule.filled_tiles = filled_tiles;
  schedule.reads_once = sum.dense_rows == 0;
  schedule.stages_products = sum.width == 1;
  schedule.join_lanes = std::min(tiling.team(), tuning::kJoinLanes);
  schedule.guard = guard_of(device);
  if (schedule.chunks > 1) {
    const int64_t floats = schedule.chunks * tiling.shares() * Share::kCount;
    schedule.heads = device.allocate<float>(2 * (floats + schedule.chunks));
    schedule.tails = schedule.heads + floats;
    schedule.head_rows = reinterpret_cast<int64_t*>(schedule.tails + floats);
  }
  device.log("segments, ", Share::kIsPacked ? "packed" : "by element", ", ", schedule.chunks, " chunks of ", teams,
             " x ", stretch, " entries, ", tiling.tiles, " tiles of ", tiling.team() * Share::kCount);
  const Launch launch{.blocks = filling_blocks + schedule.chunks * tiling.tiles,
                      .block = {static_cast<unsigned>(threads)},
                      .shared_bytes = Chunk::bytes(schedule)};
  auto* kernel = sum_kernel<Share, kUsualBlocks>;
  if constexpr (Share::kIsPacked)
    if (per_processor > kUsualBlocks) kernel = sum_kernel<Share, kUsualBlocks + 1>;
  device.launch(kernel, launch, sum, schedule);
  if (schedule.chunks <= 1) return;
  const int64_t joiners = (schedule.chunks - 1) * tiling.shares();
  device.launch(join_kernel<Share>, {ceil_div(joiners, kJoinThreads), {kJoinThreads}}, sum, schedule);
}

}  // namespace

void sum_segments(Device& device, const Segments& sum) {
  if (sum.width == 0) return;
  const bool packed = moves_in_packs(sum.dtype, sum.width, {sum.dense, sum.out},
                                     sum.dense.row_stride | sum.out.row_stride | reinterpret_cast<intptr_t>(sum.base));
  with_share(sum.dtype, packed, [&]<class Share>() { run<Share>(device, sum); });
}

}  // namespace rl::gpu
