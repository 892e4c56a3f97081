// One warp's share of a projection: the product of a tile of tokens and the weights, over a chunk of the width.
//
// Every schedule sums over a chunk, then over the chunks of a slice, then over the slices, in order. Those sizes do not
// depend on the token count, so a token has the same bits in any batch.
#pragma once

#include "gpu/fragments.cuh"
#include "gpu/tokens.cuh"

namespace rl::gpu {

constexpr int kStepColumns = 32;
constexpr int kChunkRuns = 4;  // a run is one or two steps along one stream
constexpr int kMostSliceChunks = 8;
constexpr int kUsualSlices = 16;  // the largest cluster

// The most steps of a run for which the registers hold a chunk's weights; floats need them in three parts.
template <class T>
constexpr int kLongRun = sizeof(T) == 2 ? 2 : 1;

struct Slicing {
  int chunks;  // of each slice
  int slices;
};

RL_FN int warp_lane() { return threadIdx.x % kWarp; }

// Runs go round the streams, so that with 4 streams a chunk has the same columns of each.
template <int kRuns, int kRunSteps>
struct Runs {
  static constexpr int kColumns = kRunSteps * kStepColumns;
  static constexpr int kSteps = kRuns * kRunSteps;

  const Projection& p;
  int stream;
  int column;

  // From run number `first`, of runs that are `spacing` columns long.
  RL_FN Runs(const Projection& projection, int first, int spacing = kColumns)
      : p(projection), stream(first % p.streams), column(first / p.streams * spacing) {}

  // Calls f(run, address, columns left in the stream) at `offset` columns into each run of one token of a view.
  RL_FN void each(const TokenView& view, int64_t token, int offset, int element_size, auto f) const {
    const int64_t round_step = kColumns * element_size - (p.streams - 1) * view.row_step;
    int row = recomputed(stream);
    int left = recomputed(static_cast<int>(p.width) - column - offset);
    const std::byte* at = view.row<std::byte>(token, row) + (column + offset) * element_size;
    RL_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      f(run, at, left);
      const bool wraps = ++row == p.streams;
      at += wraps ? round_step : view.row_step;
      if (wraps) row = 0, left -= kColumns;
    }
  }

  // Calls f(step, address of this thread's 8 elements, whether they exist).
  RL_FN void each_step(const TokenView& view, int64_t token, int element_size, auto f) const {
    each(view, token, warp_lane() % 4 * 8, element_size, [&](int run, const std::byte* at, int left) {
      RL_UNROLL
      for (int i = 0; i < kRunSteps; ++i)
        f(run * kRunSteps + i, at + i * kStepColumns * element_size, left > i * kStepColumns);
    });
  }

  // L2 is coherent, so this may run ahead of the previous kernel's end.
  RL_FN void prefetch(const TokenView& view, int64_t token, int element_size, bool wanted) const {
    each_step(view, token, element_size, [&](int /*step*/, const std::byte* at, bool inside) {
      if (inside && wanted) prefetch_to_l2(at);
    });
  }
};

template <int kRunSteps>
using Chunk = Runs<kChunkRuns, kRunSteps>;

// A thread's part of fn * weight for one step and kTiles * 8 outputs.
template <int kTiles>
struct StepWeights {
  Split pairs[kTiles][4];
};

// Calls meanwhile() once the loads are under way.
template <int kTiles, int kSteps>
RL_FN void read_weights(const auto& runs, int first_output, StepWeights<kTiles> (&weights)[kSteps], auto meanwhile) {
  const Projection& p = runs.p;
  Pack<float, 8> rows[kSteps][kTiles];
  const int output = first_output + warp_lane() / 4;
  runs.each_step(p.fn, output, sizeof(float), [&](int step, const std::byte* at, bool inside) {
    RL_UNROLL
    for (int j = 0; j < kTiles; ++j)
      rows[step][j] = Pack<float, 8>::read(at + 8 * j * p.fn.token_step, inside && output + 8 * j < p.outputs);
  });
  meanwhile();
  if (p.weight) {
    runs.each_step(p.weight, 0, p.weight_dtype == RL_FLOAT32 ? 4 : 2, [&](int step, const std::byte* at, bool inside) {
      const auto weight = Columns{0}.read_any(inside ? at : p.weight.data, p.weight_dtype);
      RL_UNROLL
      for (auto& row : rows[step]) row = Pack<float, 8>::of(row.lanes() * weight);
    });
  }
  RL_UNROLL
  for (int i = 0; i < kSteps * kTiles * 4; ++i)
    weights[i / 4 / kTiles].pairs[i / 4 % kTiles][i % 4] = Split::of(rows[i / 4 / kTiles][i / 4 % kTiles], i % 4);
}

// A thread's sums over a chunk. In memory, a token's row holds its outputs and then its squares, four times.
template <int kTiles>
struct ChunkSums {
  static constexpr int kSquares = kTiles * 8;
  static constexpr int kPitch = kSquares + 4;
  static constexpr int kQuads = kPitch / 4;

  float outputs[kTiles][4];  // as in multiply_add
  float squares[2];

  // Into the row of token 8 * half + lane / 4.
  RL_FN void write(int half, float* row) const {
    row[kSquares + warp_lane() % 4] = squares[half];
    RL_UNROLL
    for (int j = 0; j < kTiles; ++j)
      reinterpret_cast<float2*>(row)[j * 4 + warp_lane() % 4] = {outputs[j][2 * half], outputs[j][2 * half + 1]};
  }
};

// The sum of a slice's chunks, which lie `pitch` apart.
RL_FN float4 sum_chunks(int chunks, const float4* first, int pitch) {
  float4 parts[kMostSliceChunks];
  RL_UNROLL
  for (int i = 0; i < kMostSliceChunks; ++i) parts[i] = first[clamped(i, chunks) * pitch];
  float4 sum = parts[0];
  RL_UNROLL
  for (int i = 1; i < kMostSliceChunks; ++i)
    if (i < chunks) sum = {sum.x + parts[i].x, sum.y + parts[i].y, sum.z + parts[i].z, sum.w + parts[i].w};
  return sum;
}

// The sum of one column over 8 or 16 slices.
template <int kPitch>
RL_FN float sum_slices(int slices, const float* first) {
  float parts[kUsualSlices];
  RL_UNROLL
  for (int i = 0; i < kUsualSlices; ++i)
    parts[i] = i < kUsualSlices / 2 || slices == kUsualSlices ? first[i * kPitch] : 0;
  float sum = 0;
  RL_UNROLL
  for (const float part : parts) sum += part;
  return sum;
}

// A warp writes a group of a token's results. Each lane brings the total of its column of the token's row.
RL_FN void write_results(const Normalize& normalize, int64_t token, int first_output, int group_outputs, float total) {
  const float squares = shuffle(total, group_outputs);
  const int column = warp_lane() < group_outputs ? first_output + warp_lane() : normalize.outputs;
  if (warp_lane() < group_outputs ? column < normalize.outputs : warp_lane() == group_outputs && first_output == 0)
    normalize(token, column, total, squares);
}

// A tile of the residual over one chunk, in a warp's shared memory.
//
// Adjacent lanes fetch adjacent pieces of 16 bytes. In memory a run has one or two planes, each with a piece for each
// lane of both halves of the tile; the second swaps even and odd tokens, to keep the fetch off the first one's banks.
template <class T, int kRunSteps>
class ChunkTile {
  using Packed = Pack<T, 8>;
  static constexpr int kSteps = Chunk<kRunSteps>::kSteps;
  static constexpr int kPackPieces = Packed::kBytes / 16;
  static constexpr int kPlanes = kRunSteps * kPackPieces;
  static constexpr int kPlanePieces = 2 * kWarp;

 public:
  static constexpr int kBytes = kChunkRuns * kPlanes * kPlanePieces * 16;

  RL_FN ChunkTile(const Chunk<kRunSteps>& chunk, std::byte* memory)
      : chunk_(chunk), pieces_(reinterpret_cast<uint4*>(memory)) {}

  // Calls after_run() behind the copies of each run. The warp must meet between waiting for them and reading.
  RL_FN void fetch(int64_t token, auto after_run) const {
    const Projection& p = chunk_.p;
    constexpr int kTokenLanes = 4 * kPlanes;
    constexpr int kTokensAtOnce = kWarp / kTokenLanes;
    const int piece = warp_lane() % kTokenLanes;
    const int t = warp_lane() / kTokenLanes;
    const int plane = kPackPieces == 2 ? piece % 2 : piece / 4;
    uint4* to = pieces_ + place(plane, t * 4 + piece / kPackPieces % 4);
    const int tokens = static_cast<int>(p.tokens - token < kTileTokens ? p.tokens - token : kTileTokens) - t;
    chunk_.each(p.residual, token + t, piece * (8 / kPackPieces), sizeof(T),
                [&](int run, const std::byte* at, int left) {
                  RL_UNROLL
                  for (int i = 0; i < kTileTokens; i += kTokensAtOnce)
                    start_copy(to + run * kPlanes * kPlanePieces + i * 4, at + i * p.residual.token_step,
                               left > 0 && i < tokens);
                  after_run();
                });
  }

  // weights_of(step) gives StepWeights<kTiles>, and is called before that step is read.
  template <int kTiles>
  RL_FN ChunkSums<kTiles> multiply(auto weights_of) const {
    ChunkSums<kTiles> sums = {};
    float small[kTiles][4] = {};
    float gram[2][4] = {};  // each half of the tile times itself: a cheaper way to the squares of bf16
    RL_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const StepWeights<kTiles> weights = weights_of(step);
      const Packed x[] = {pack(step, 0), pack(step, 1)};
      RL_UNROLL
      for (int k = 0; k < 4; k += 2) {
        const Split a[] = {Split::of(x[0], k), Split::of(x[1], k), Split::of(x[0], k + 1), Split::of(x[1], k + 1)};
        const auto add = [&](float(&to)[4], uint32_t Split::*of_x, uint32_t b0, uint32_t b1) {
          multiply_add(to, a[0].*of_x, a[1].*of_x, a[2].*of_x, a[3].*of_x, b0, b1);
        };
        RL_UNROLL
        for (int j = 0; j < kTiles; ++j) {
          const Split w0 = weights.pairs[j][k];
          const Split w1 = weights.pairs[j][k + 1];
          add(sums.outputs[j], &Split::high, w0.high, w1.high);
          add(small[j], &Split::high, w0.low, w1.low);
          if constexpr (kHasLowPart<T>) add(small[j], &Split::low, w0.high, w1.high);
          if constexpr (std::is_same_v<T, float>) {
            add(small[j], &Split::low, w0.low, w1.low);
            add(small[j], &Split::high, w0.rest, w1.rest);
            add(small[j], &Split::rest, w0.high, w1.high);
          }
        }
        RL_UNROLL
        for (int half = 0; half < 2 && !kHasLowPart<T>; ++half)
          add(gram[half], &Split::high, a[half].high, a[2 + half].high);
      }
      RL_UNROLL
      for (int i = 0; i < 16 && kHasLowPart<T>; ++i) {
        const float value = x[i % 2].lanes()[i / 2];
        sums.squares[i % 2] = fmaf(value, value, sums.squares[i % 2]);
      }
    }
    RL_UNROLL
    for (int i = 0; i < kTiles * 4; ++i) sums.outputs[i / 4][i % 4] += small[i / 4][i % 4];
    const int token = warp_lane() / 4;
    RL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float diagonal = token % 2 == 0 ? gram[half][2 * half] : gram[half][2 * half + 1];
      sums.squares[half] =
          kHasLowPart<T> ? butterfly(Add{}, sums.squares[half], 1, 4) : shuffle(diagonal, token / 2, 4);
    }
    return sums;
  }

  // For 4 streams, with a gate for each of each token.
  RL_FN void mix(int64_t token, const float4* gates, const TokenView& output) const {
    RL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int64_t t = token + half * 8 + warp_lane() / 4;
      const float4 four = gates[half * 8 + warp_lane() / 4];
      const float gate[] = {four.x, four.y, four.z, four.w};
      RL_UNROLL
      for (int step = 0; step < kRunSteps; ++step) {
        Lanes<8> sum = 0.f;
        RL_UNROLL
        for (int i = 0; i < 4; ++i) sum = fma(pack(i * kRunSteps + step, half).lanes(), gate[i], sum);
        const int column = chunk_.column + step * kStepColumns + warp_lane() % 4 * 8;
        if (t < chunk_.p.tokens && column < chunk_.p.width) Columns{column}.write(sum, output.row<T>(t));
      }
    }
  }

 private:
  RL_FN static int place(int plane, int lane) { return plane * kPlanePieces + (lane ^ plane * 4); }

  RL_FN Packed pack(int step, int half) const {
    const uint4* run = pieces_ + step / kRunSteps * kPlanes * kPlanePieces + half * kWarp;
    Packed x;
    RL_UNROLL
    for (int i = 0; i < kPackPieces; ++i) {
      const uint4 piece = run[place(step % kRunSteps + i, warp_lane())];
      x.word[4 * i] = piece.x, x.word[4 * i + 1] = piece.y, x.word[4 * i + 2] = piece.z, x.word[4 * i + 3] = piece.w;
    }
    return x;
  }

  const Chunk<kRunSteps>& chunk_;
  uint4* pieces_;
};

// The schedule for a few tiles of tokens (spread.cu). Returns false, having done nothing, if the problem is too large.
bool project_spread(Device& device, const Projection& p, const Normalize& normalize, Slicing slicing);

}  // namespace rl::gpu
