// The product of a residual and a few float32 rows, on tensor cores.
//
// Each warp has a chunk of the width, and the warps of a block make a slice. Sums go over a chunk, then over the warps,
// then over the slices, in order, and those sizes do not depend on the token count: a token has the same bits in any
// batch. The slices meet in a cluster, or in global memory and a second launch.
#include "gpu/norm_fn/chunk_product.cuh"

namespace rl::gpu {
namespace {

constexpr int kMostWarps = 8;
constexpr int kUsualSlices = 16;  // the largest cluster
constexpr int kMixedStreams = 4;
constexpr int kStages = 3;
constexpr int kShortRounds = 2;
// Up to here the weights are the traffic, and narrow groups spread them over more of the chip (32 x 7168).
constexpr int kFewTokens = 2 * kTileTokens;
// Up to here short chunks fill 8 slices, and give a shorter wait (13 x 1280).
constexpr int kMostShortSteps = kUsualSlices / 2 * (kMostWarps - 1) * 4;

// The shared memory of a block that makes kTiles * 8 outputs. A token's sums are those outputs, then its squares.
template <int kTiles>
struct Shared {
  static constexpr int kSquares = kTiles * 8;
  static constexpr int kPitch = kSquares + 4;
  static constexpr int kQuads = kPitch / 4;

  struct OfWarp {
    float sums[kTileTokens][kPitch];
  };

  // Two of each, which alternate between tiles.
  uint64_t sums_arrived[2];
  uint64_t gates_arrived[2];
  float4 gates[2][kTileTokens];
  float mail[2][2 * kTileTokens][kPitch];  // [owned token * slices + slice]

  // The warps' sums follow, and then the stages.
  RL_FN OfWarp& of_warp(int warp) { return reinterpret_cast<OfWarp*>(this + 1)[warp]; }
  RL_ANYWHERE static int bytes(int warps) { return sizeof(Shared) + warps * sizeof(OfWarp); }
};

struct Job {
  Projection p;
  Normalize normalize;
  Mixing mixing;
  float* partials;  // [tokens, slices, groups, pitch], or null in a cluster
  int groups;       // of outputs, along x
  int workers;      // the warps that have a chunk; one more may follow, which finishes tiles while they go on
  bool is_short;
};

// The threads that finish a tile.
struct Crew {
  int thread;
  int size;
};

// Adds up the sums of one tile. In a cluster, its token t belongs to block t % slices. Every block hears from every
// other in each round, so none can run two rounds ahead and overwrite mail.
template <int kTiles>
class TileSums {
  using Memory = Shared<kTiles>;

 public:
  RL_FN explicit TileSums(const Job& job) : job_(job), group_(blockIdx.x % job.groups) {
    if (job.partials != nullptr) return;
    if (threadIdx.x < 2) {
      init_mail_barrier(memory().sums_arrived + threadIdx.x);
      init_mail_barrier(memory().gates_arrived + threadIdx.x);
    }
    announce_to_cluster();
  }

  RL_FN int first_output() const { return group_ * Memory::kSquares; }
  RL_FN bool mixes() const { return job_.mixing.output && group_ == 0; }

  RL_FN void deposit(const auto& of_warp) const {
    const int lane = threadIdx.x % kWarp;
    RL_UNROLL
    for (int half = 0; half < 2; ++half) {
      float* sums = memory().of_warp(threadIdx.x / kWarp).sums[half * 8 + lane / 4];
      sums[Memory::kSquares + lane % 4] = of_warp.squares[half];
      RL_UNROLL
      for (int j = 0; j < kTiles; ++j)
        reinterpret_cast<float2*>(sums)[j * 4 + lane % 4] = {of_warp.outputs[j][2 * half],
                                                             of_warp.outputs[j][2 * half + 1]};
    }
  }

  RL_FN void write_partials(Crew crew, int64_t token) const {
    sum_warps(crew, [&](int t, int quad, float4 sum) {
      const int64_t row = ((token + t) * gridDim.y + blockIdx.y) * job_.groups + group_;
      if (token + t < job_.p.tokens) reinterpret_cast<float4*>(job_.partials)[row * Memory::kQuads + quad] = sum;
    });
  }

  RL_FN void send(Crew crew, unsigned round) const {
    const int side = round % 2;
    if (crew.thread == 0) {
      expect_mail(memory().sums_arrived + side, owned() * gridDim.y * sizeof(Memory::mail[0][0]));
      if (mixes()) expect_mail(memory().gates_arrived + side, sizeof(Memory::gates[0]));
    }
    sum_warps(crew, [&](int t, int quad, float4 sum) {
      const int first = over_slices(t) * gridDim.y;
      send_mail(sum, reinterpret_cast<float4*>(memory().mail[side][first + blockIdx.y]) + quad,
                memory().sums_arrived + side, t - first);
    });
  }

  // Writes the owned tokens' results, and sends their gates to every block.
  RL_FN void finish(Crew crew, int64_t token, unsigned round) const {
    const int side = round % 2;
    const int slices = gridDim.y;
    const Mixing& mixing = job_.mixing;
    const int stream = threadIdx.x % kMixedStreams;
    const float scale = mixes() ? mixing.scale.at(0, 0) : 0;
    const float base = mixes() ? mixing.base.at(0, stream) : 0;
    wait_for_mail(memory().sums_arrived + side, round / 2 % 2);
    const auto total = [&](int index, int column) {
      const float* first = memory().mail[side][index * slices] + column;
      float sum = 0;
      RL_UNROLL
      for (int slice = 0; slice < kUsualSlices; ++slice) sum += slice < slices ? first[slice * Memory::kPitch] : 0;
      return sum;
    };
#pragma unroll 1
    for (int item = crew.thread / kMixedStreams; mixes() && item < owned() * slices;
         item += crew.size / kMixedStreams) {
      const int index = over_slices(item);
      const float y = total(index, stream) * job_.normalize.factor_of(total(index, Memory::kSquares));
      send_mail(mixing.gate(fmaf(y, scale, base)), &memory().gates[side][index * slices + blockIdx.y].x + stream,
                memory().gates_arrived + side, item - index * slices);
    }
#pragma unroll 1
    for (int item = crew.size - 1 - crew.thread; item < owned() * Memory::kPitch; item += crew.size) {
      const int index = item / Memory::kPitch;
      const int column = item % Memory::kPitch;
      const int64_t t = token + index * slices + blockIdx.y;
      const bool is_output = column < Memory::kSquares && first_output() + column < job_.p.outputs;
      if (t < job_.p.tokens && (is_output || (column == Memory::kSquares && group_ == 0)))
        job_.normalize(t, is_output ? first_output() + column : job_.p.outputs, total(index, column),
                       total(index, Memory::kSquares));
    }
  }

  RL_FN const float4* gates(unsigned round) const {
    wait_for_mail(memory().gates_arrived + round % 2, round / 2 % 2);
    return memory().gates[round % 2];
  }

 private:
  RL_FN static Memory& memory() { return *reinterpret_cast<Memory*>(dynamic_shared()); }
  // Exact for these small numbers.
  RL_FN static int over_slices(int count) { return static_cast<int>((count + 0.5f) * fast_reciprocal(gridDim.y)); }
  RL_FN static int owned() { return over_slices(kTileTokens - 1 - blockIdx.y) + 1; }

  // Gives sink(token of the tile, quad, sums) the slice's sums, four at a time.
  RL_FN void sum_warps(Crew crew, auto sink) const {
#pragma unroll 1
    for (int item = crew.thread; item < kTileTokens * Memory::kQuads; item += crew.size) {
      float4 sum = {};
      RL_UNROLL
      for (int warp = 0; warp < kMostWarps; ++warp) {
        const auto* quads = reinterpret_cast<const float4*>(memory().of_warp(warp).sums);
        const float4 part = warp < job_.workers ? quads[item] : float4{};
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      sink(item / Memory::kQuads, item % Memory::kQuads, sum);
    }
  }

  const Job& job_;
  int group_;
};

// A tile is mixed one round late, while the next one's sums travel.
template <class T, int kTiles, int kSteps>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1) project_kernel(const __grid_constant__ Job job) {
  using Product = ChunkProduct<T, kTiles, kSteps>;
  const int warps = job.workers;
  const int warp = shuffle(threadIdx.x / kWarp, 0);  // tells the compiler that it is uniform
  const bool works = warp < warps;
  const TileSums<kTiles> sums(job);
  Product product(job.p, blockIdx.y * warps + warp, sums.first_output());
  const auto token_of = [first = blockIdx.x / job.groups, stride = gridDim.x / job.groups](unsigned round) {
    return int64_t{first + round * stride} * kTileTokens;
  };
  const auto stage = [&](unsigned round) {
    return dynamic_shared() + Shared<kTiles>::bytes(warps) + (round % kStages * warps + warp) * Product::kStageBytes;
  };
  const auto mix = [&](unsigned round) {
    if (sums.mixes()) product.mix(stage(round), token_of(round), sums.gates(round), job.mixing.output);
  };

  if (works) product.prefetch(token_of(0));
  follow_previous_kernel(job.is_short);
  if (works) {
#pragma unroll 1
    for (unsigned round = 0; round + 1 < kStages; ++round) product.fetch(stage(round), token_of(round));
    product.read_weights();
  }
  if (job.partials == nullptr) wait_for_cluster();
  unsigned round = 0;
#pragma unroll 1
  for (; token_of(round) < job.p.tokens; ++round) {
    typename Product::Sums of_warp;
    if (works) {
      wait_for_copy_groups<kStages - 2>();
      of_warp = product.multiply(stage(round));
    }
    __syncthreads();  // the previous tile is finished
    if (works) sums.deposit(of_warp);
    __syncthreads();
    const bool all_finish = blockDim.x == warps * kWarp || token_of(round + 1) >= job.p.tokens;
    const int idle = all_finish ? 0 : warps * kWarp;
    const Crew crew{static_cast<int>(threadIdx.x) - idle, static_cast<int>(blockDim.x) - idle};
    if (crew.thread >= 0) job.partials != nullptr ? sums.write_partials(crew, token_of(round)) : sums.send(crew, round);
    if (works) {
      if (round > 0) mix(round - 1);
      product.fetch(stage(round + kStages - 1), token_of(round + kStages - 1));
    }
    if (crew.thread >= 0 && job.partials == nullptr) sums.finish(crew, token_of(round), round);
  }
  if (works) mix(round - 1);
}

// A warp takes one group of a token's outputs.
__global__ void finish_kernel(const __grid_constant__ Job job, int slices, int group_outputs) {
  follow_previous_kernel();
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (token >= job.p.tokens) return;
  const int pitch = group_outputs + 4;
  const float* from = job.partials + (token * slices * job.groups + blockIdx.y) * pitch + threadIdx.x;
  float sum = 0;
  for (int left = slices; left > 0; left -= kUsualSlices, from += kUsualSlices * job.groups * pitch) {
    float parts[kUsualSlices];
    RL_UNROLL
    for (int i = 0; i < kUsualSlices; ++i)
      parts[i] = i < left && threadIdx.x < pitch ? from[i * job.groups * pitch] : 0;
    RL_UNROLL
    for (const float part : parts) sum += part;
  }
  const float squares = shuffle(sum, group_outputs);
  const int output = blockIdx.y * group_outputs + threadIdx.x;
  if (threadIdx.x < group_outputs && output < job.p.outputs) job.normalize(token, output, sum, squares);
  if (threadIdx.x == group_outputs && blockIdx.y == 0) job.normalize(token, job.p.outputs, sum, squares);
}

template <class T, int kTiles, int kSteps>
bool launch_projection(Device& device, Job job, int warps, int64_t slices) {
  using Memory = Shared<kTiles>;
  const Projection& p = job.p;
  const Properties& gpu = device.properties();
  const auto kernel = project_kernel<T, kTiles, kSteps>;
  const int64_t tiles = ceil_div(p.tokens, kTileTokens);
  const auto shared_bytes = [&](int64_t rounds) -> size_t {
    return Memory::bytes(warps) +
           std::min<int64_t>(rounds, kStages) * warps * ChunkProduct<T, kTiles, kSteps>::kStageBytes;
  };
  job.groups = static_cast<int>(ceil_div(p.outputs, Memory::kSquares));
  job.workers = warps;
  Launch shape{job.groups, static_cast<unsigned>(std::min(warps + (tiles > 1), kMostWarps) * kWarp),
               static_cast<int>(slices), slices <= gpu.largest_cluster, shared_bytes(tiles)};

  int64_t resident = 1;
  if (tiles > 1 && shape.clustered) {
    resident = device.resident_clusters(reinterpret_cast<const void*>(kernel), shape);
  } else if (tiles > 1) {
    int per_processor = 0;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.most_shared_bytes));
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_processor, kernel, shape.block.x, shape.shared_bytes));
    resident = gpu.processors * per_processor / slices;
  }
  const int64_t rounds = ceil_div(tiles, std::max<int64_t>(resident / job.groups, 1));
  shape.blocks = ceil_div(tiles, rounds) * job.groups;
  shape.shared_bytes = shared_bytes(rounds);
  job.is_short = rounds <= kShortRounds;
  // In a single round, mixing is better left to the launch that the other outputs need anyway.
  if (!shape.clustered || p.streams != kMixedStreams || (rounds == 1 && p.outputs > p.streams)) job.mixing.output = {};
  device.log("projection by ", shape.blocks, " x ", slices, " blocks of ", warps, " warps",
             shape.clustered ? " in clusters" : "", job.mixing.output ? ", mixing" : "");
  if (!shape.clustered) job.partials = device.allocate<float>(p.tokens * slices * job.groups * Memory::kPitch);
  device.launch(kernel, shape, job);
  if (!shape.clustered) {
    constexpr int kTokens = 8;
    device.launch(finish_kernel, {ceil_div(p.tokens, kTokens), {kWarp, kTokens}, job.groups}, job, slices,
                  Memory::kSquares);
  }
  return static_cast<bool>(job.mixing.output);
}

template <class T, int kSteps>
bool project_in_chunks(Device& device, const Job& job, int64_t steps) {
  const int64_t chunks = ceil_div(steps, kSteps);
  const int warp_bytes = sizeof(Shared<3>::OfWarp) + kStages * ChunkProduct<T, 3, kSteps>::kStageBytes;
  const int room = std::min((device.properties().most_shared_bytes - Shared<3>::bytes(0)) / warp_bytes, kMostWarps);
  // Clusters of 8 or of 16 leave the fewest multiprocessors idle.
  const int wanted = chunks <= room * kUsualSlices / 2 ? kUsualSlices / 2 : kUsualSlices;
  const int warps = static_cast<int>(std::clamp<int64_t>(ceil_div(chunks, wanted), 1, room));
  const int64_t slices = std::max<int64_t>(ceil_div(chunks, warps), 2);
  if (job.p.outputs <= 8 || job.p.tokens <= kFewTokens)
    return launch_projection<T, 1, kSteps>(device, job, warps, slices);
  return launch_projection<T, 3, kSteps>(device, job, warps, slices);
}

}  // namespace

bool project(Device& device, const Projection& p, const Normalize& normalize, const Mixing& mixing) {
  constexpr int64_t kWidest = 1 << 24;  // keeps the slices within a grid's height
  if (p.width * p.streams > kWidest)
    fail(RL_ERROR_UNSUPPORTED, "the residual has ", p.width * p.streams, " elements a token, and the limit is ",
         kWidest);
  const int64_t steps = ceil_div(p.width, kStepColumns) * p.streams;
  const Job job{p, normalize, mixing};
  bool mixed = false;
  with_float_type(p.dtype, [&]<class T>() {
    constexpr int kLongChunk = sizeof(T) == 2 ? 8 : 4;  // what the registers hold; floats need weights in three parts
    mixed = steps <= kMostShortSteps ? project_in_chunks<T, 4>(device, job, steps)
                                     : project_in_chunks<T, kLongChunk>(device, job, steps);
  });
  return mixed;
}

}  // namespace rl::gpu
