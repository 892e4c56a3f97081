// One warp's share of a projection: a chunk of the width, whose weights stay in registers while tiles of tokens pass.
#pragma once

#include "gpu/fragments.cuh"
#include "gpu/tokens.cuh"

namespace rl::gpu {

constexpr int kStepColumns = 32;

// kTiles * 8 outputs over kSteps steps. Steps go round the streams, so that with 4 streams a thread has the same
// columns of each and can mix them. A stage is shared memory for a tile, in which each thread reads only what it
// fetched.
template <class T, int kTiles, int kSteps>
class ChunkProduct {
  using Packed = Pack<T, 8>;
  using Stage = OwnPacks<T, kWarp>;

 public:
  static constexpr int kStageBytes = Stage::bytes(2 * kSteps);

  struct Sums {
    float outputs[kTiles][4];  // as in multiply_add
    float squares[2];
  };

  RL_FN ChunkProduct(const Projection& p, int chunk, int first_output)
      : p_(p),
        first_output_(first_output),
        stream_(chunk * kSteps % p.streams),
        column_(chunk * kSteps / p.streams * kStepColumns + lane() % 4 * 8) {}

  // L2 is coherent, so this may run ahead of the previous kernel's end.
  RL_FN void prefetch(int64_t token) const {
    const bool has_output = lane() < kTiles * 8 && first_output_ + lane() < p_.outputs;
    each_step(p_.fn, first_output_ + lane(), sizeof(float), [&](int /*step*/, const std::byte* at, bool inside) {
      if (inside && has_output) prefetch_to_l2(at);
    });
    const int64_t t = token + lane() / 2;
    each_step(p_.residual, t, sizeof(T), [&](int /*step*/, const std::byte* at, bool inside) {
      if (inside && t < p_.tokens) prefetch_to_l2(at);
    });
  }

  RL_FN void fetch(std::byte* stage, int64_t token) const {
    const int64_t t = token + lane() / 4;
    if (token < p_.tokens) {
      each_step(p_.residual, t, sizeof(T), [&](int step, const std::byte* at, bool inside) {
        Stage(stage, lane()).fill(2 * step, at, inside && t < p_.tokens);
        Stage(stage, lane()).fill(2 * step + 1, at + 8 * p_.residual.token_step, inside && t + 8 < p_.tokens);
      });
    }
    end_copy_group();
  }

  RL_FN void read_weights() {
    Pack<float, 8> rows[kSteps][kTiles];
    const int output = first_output_ + lane() / 4;
    each_step(p_.fn, output, sizeof(float), [&](int step, const std::byte* at, bool inside) {
      RL_UNROLL
      for (int j = 0; j < kTiles; ++j)
        rows[step][j] = Pack<float, 8>::read(at + 8 * j * p_.fn.token_step, inside && output + 8 * j < p_.outputs);
    });
    if (p_.weight) {
      each_step(p_.weight, 0, p_.weight_dtype == RL_FLOAT32 ? 4 : 2, [&](int step, const std::byte* at, bool inside) {
        const auto weight = Columns{0}.read_any(inside ? at : p_.weight.data, p_.weight_dtype);
        RL_UNROLL
        for (auto& row : rows[step]) row = Pack<float, 8>::of(row.lanes() * weight);
      });
    }
    RL_UNROLL
    for (int i = 0; i < kSteps * kTiles * 4; ++i)
      weights_[i / 4 / kTiles][i / 4 % kTiles][i % 4] = Split::of(rows[i / 4 / kTiles][i / 4 % kTiles], i % 4);
  }

  RL_FN Sums multiply(std::byte* stage) const {
    Sums sums = {};
    float small[kTiles][4] = {};
    RL_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Packed x[] = {Stage(stage, lane())[2 * step], Stage(stage, lane())[2 * step + 1]};
      RL_UNROLL
      for (int k = 0; k < 4; k += 2) {
        const Split a[] = {Split::of(x[0], k), Split::of(x[1], k), Split::of(x[0], k + 1), Split::of(x[1], k + 1)};
        RL_UNROLL
        for (int j = 0; j < kTiles; ++j) {
          const Split* w = weights_[step][j] + k;
          const auto add = [&](float(&to)[4], uint32_t Split::*of_x, uint32_t Split::*of_w) {
            multiply_add(to, a[0].*of_x, a[1].*of_x, a[2].*of_x, a[3].*of_x, w[0].*of_w, w[1].*of_w);
          };
          add(sums.outputs[j], &Split::high, &Split::high);
          add(small[j], &Split::high, &Split::low);
          if constexpr (kHasLowPart<T>) add(small[j], &Split::low, &Split::high);
          if constexpr (std::is_same_v<T, float>) {
            add(small[j], &Split::low, &Split::low);
            add(small[j], &Split::high, &Split::rest);
            add(small[j], &Split::rest, &Split::high);
          }
        }
      }
      RL_UNROLL
      for (int i = 0; i < 16; ++i) {
        const float value = x[i % 2].lanes()[i / 2];
        sums.squares[i % 2] = fmaf(value, value, sums.squares[i % 2]);
      }
    }
    RL_UNROLL
    for (int i = 0; i < kTiles * 4; ++i) sums.outputs[i / 4][i % 4] += small[i / 4][i % 4];
    RL_UNROLL
    for (float& squares : sums.squares) squares = butterfly(Add{}, squares, 1, 4);
    return sums;
  }

  // For 4 streams, with a gate for each of each token.
  RL_FN void mix(std::byte* stage, int64_t token, const float4* gates, const TokenView& output) const {
    each_half(token, [&](int half, int64_t t) {
      const float4 four = gates[half * 8 + lane() / 4];
      const float gate[] = {four.x, four.y, four.z, four.w};
      RL_UNROLL
      for (int first = 0; first < kSteps; first += 4) {
        Lanes<8> sum = 0.f;
        RL_UNROLL
        for (int i = 0; i < 4; ++i) sum = fma(Stage(stage, lane())[2 * (first + i) + half].lanes(), gate[i], sum);
        const int column = column_ + first / 4 * kStepColumns;
        if (t < p_.tokens && column < p_.width) Columns{column}.write(sum, output.row<T>(t));
      }
    });
  }

 private:
  RL_FN static int lane() { return threadIdx.x % kWarp; }

  // Calls f(step, address of this thread's 8 elements, whether they exist) along one token of a view.
  RL_FN void each_step(const TokenView& view, int64_t token, int element_size, auto f) const {
    const int64_t round_step = kStepColumns * element_size - (p_.streams - 1) * view.row_step;
    int stream = recomputed(stream_);
    int left = recomputed(static_cast<int>(p_.width) - column_);
    const std::byte* at = view.row<std::byte>(token, stream) + column_ * element_size;
    RL_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      f(step, at, left > 0);
      const bool wraps = ++stream == p_.streams;
      at += wraps ? round_step : view.row_step;
      if (wraps) stream = 0, left -= kStepColumns;
    }
  }
  RL_FN static void each_half(int64_t token, auto f) {
    f(0, token + lane() / 4);
    f(1, token + 8 + lane() / 4);
  }

  const Projection& p_;
  int first_output_;
  int stream_;
  int column_;
  Split weights_[kSteps][kTiles][4];
};

}  // namespace rl::gpu
