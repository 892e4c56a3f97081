// The projection of a few tiles of tokens, for which reading the weights is most of the work.
//
// A cluster's blocks would each read a whole slice of them. Here a block reads one chunk's, and its warps take a tile
// each. The chunks' sums meet in global memory, behind a barrier of the whole grid.
#include <cooperative_groups.h>

#include "gpu/norm_fn/chunk_product.cuh"

namespace rl::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kTiles = 3;
using Sums = ChunkSums<kTiles>;

struct Job {
  Projection p;
  Normalize normalize;
  Slicing slicing;
  float* partials;  // [tokens, chunks, pitch]
};

// One chunk's weights, in the order in which the lanes read them.
template <class T>
struct SharedWeights {
  static constexpr int kParts = std::is_same_v<T, float> ? 3 : 2;
  uint4 words[Chunk<kLongRun<T>>::kSteps][kTiles][kParts][kWarp];

  RL_FN void put(int step, const StepWeights<kTiles>& weights) {
    each_part([&](int j, int part, uint32_t Split::*of) {
      const Split* w = weights.pairs[j];
      words[step][j][part][warp_lane()] = {w[0].*of, w[1].*of, w[2].*of, w[3].*of};
    });
  }

  RL_FN StepWeights<kTiles> get(int step) const {
    StepWeights<kTiles> weights = {};
    each_part([&](int j, int part, uint32_t Split::*of) {
      const uint4 four = words[step][j][part][warp_lane()];
      Split* w = weights.pairs[j];
      w[0].*of = four.x, w[1].*of = four.y, w[2].*of = four.z, w[3].*of = four.w;
    });
    return weights;
  }

  RL_FN static void each_part(auto f) {
    RL_UNROLL
    for (int j = 0; j < kTiles; ++j) {
      f(j, 0, &Split::high);
      f(j, 1, &Split::low);
      if constexpr (kParts == 3) f(j, 2, &Split::rest);
    }
  }
};

// Each half of a block takes a token at a time.
RL_FN void finish(const Job& job) {
  constexpr int kThreads = kWarps * kWarp / 2;
  __shared__ float4 of_slices[2][kUsualSlices * Sums::kQuads];
  const int half = threadIdx.x / kThreads;
  const int item = threadIdx.x % kThreads;
  const int slice = item / Sums::kQuads;
  const auto [chunks, slices] = job.slicing;
  const int blocks = gridDim.x * gridDim.y;
  for (int first = blockIdx.y * gridDim.x + blockIdx.x; first < job.p.tokens; first += 2 * blocks) {
    const int token = first + half * blocks;
    if (token < job.p.tokens && slice < slices) {
      const auto* quads = reinterpret_cast<const float4*>(job.partials) + item % Sums::kQuads +
                          (token * slices + slice) * chunks * Sums::kQuads;
      of_slices[half][item] = sum_chunks(chunks, quads, Sums::kQuads);
    }
    __syncthreads();
    if (token < job.p.tokens && item < kWarp) {
      const float total = sum_slices<Sums::kPitch>(slices, &of_slices[half][0].x + clamped(item, Sums::kPitch));
      write_results(job.normalize, token, 0, Sums::kSquares, total);
    }
    __syncthreads();
  }
}

// Each run of a tile is a group of copies, so that the product starts on the first while the others arrive.
RL_FN void wait_for_run(int run) {
  static_assert(kChunkRuns == 4);
  if (run == 0) wait_for_copy_groups<3>();
  if (run == 1) wait_for_copy_groups<2>();
  if (run == 2) wait_for_copy_groups<1>();
  if (run == 3) wait_for_copy_groups<0>();
  __syncwarp();
}

// Chunks go along x. The tiles go along y and then over the warps, each of which first reads a step of the weights.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarp, 1) spread_kernel(const __grid_constant__ Job job) {
  constexpr int kRunSteps = kLongRun<T>;
  using Tile = ChunkTile<T, kRunSteps>;
  const int warp = threadIdx.x / kWarp;
  auto& weights = *reinterpret_cast<SharedWeights<T>*>(dynamic_shared());
  const Chunk<kRunSteps> chunk(job.p, blockIdx.x * kChunkRuns);
  Runs<1, 1> own_step(job.p, blockIdx.x * kChunkRuns + warp / kRunSteps, chunk.kColumns);
  own_step.column += warp % kRunSteps * kStepColumns;
  const Tile tile(chunk, dynamic_shared() + sizeof(weights) + warp * Tile::kBytes);
  const int token = (warp * gridDim.y + blockIdx.y) * kTileTokens;
  const auto fetch = [&] {
    if (token < job.p.tokens) tile.fetch(token, [] { end_copy_group(); });
  };

  follow_previous_kernel();
  if (warp < chunk.kSteps) {
    StepWeights<kTiles> own[1];
    read_weights(own_step, 0, own, fetch);
    weights.put(warp, own[0]);
  } else {
    fetch();
  }
  __syncthreads();
  if (token < job.p.tokens) {
    const Sums sums = tile.template multiply<kTiles>([&](int step) {
      if (step % kRunSteps == 0) wait_for_run(step / kRunSteps);
      return weights.get(step);
    });
    RL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int t = token + half * 8 + warp_lane() / 4;
      if (t < job.p.tokens) sums.write(half, job.partials + (t * gridDim.x + blockIdx.x) * Sums::kPitch);
    }
  }
  cooperative_groups::this_grid().sync();
  finish(job);
}

}  // namespace

bool project_spread(Device& device, const Projection& p, const Normalize& normalize, Slicing slicing) {
  const int chunks = slicing.chunks * slicing.slices;
  const int64_t tiles = ceil_div(p.tokens, kTileTokens);
  const int64_t height = std::min<int64_t>(device.properties().processors / chunks, tiles);
  // One tile, or one tile of outputs, is as quick in clusters (1 x 7168).
  if (tiles == 1 || p.outputs <= 8) return false;
  if (tiles > height * kWarps || p.outputs > Sums::kSquares || slicing.slices > kUsualSlices) return false;
  const Job job{p, normalize, slicing, device.allocate<float>(p.tokens * chunks * Sums::kPitch)};
  device.log("projection spread over ", chunks, " x ", height, " blocks");
  with_float_type(p.dtype, [&]<class T>() {
    const size_t bytes = sizeof(SharedWeights<T>) + ceil_div(tiles, height) * ChunkTile<T, kLongRun<T>>::kBytes;
    device.launch(spread_kernel<T>,
                  {.blocks = chunks,
                   .block = kWarps * kWarp,
                   .height = static_cast<int>(height),
                   .shared_bytes = bytes,
                   .cooperative = true},
                  job);
  });
  return true;
}

}  // namespace rl::gpu
