// The forward pass in float32 on warpgroups: a float is the sum of three bf16, and six of their nine products matter.
#include <utility>

#include "gpu/attention/warpgroup_forward.cuh"

namespace rl::gpu::attention {
namespace {

constexpr int kParts = 3;
constexpr int kThreads = 256;
constexpr int kColumns = 8;  // of a thread

struct Cut {
  Heads from;
  Heads to;
  int heads;
  int length;
  int64_t rows;
};
struct Cuts {
  Cut of[3];
};

template <int kHead>
__global__ void __launch_bounds__(kThreads) cut_kernel(const __grid_constant__ Cuts cuts) {
  constexpr int kRowThreads = kHead / kColumns;
  const Cut& cut = cuts.of[blockIdx.y];
  const int64_t index = int64_t{blockIdx.x} * (kThreads / kRowThreads) + threadIdx.x / kRowThreads;
  const int column = threadIdx.x % kRowThreads * kColumns;
  const int row = index % cut.length, sequence = index / cut.length;
  const int batch = sequence / cut.heads, head = sequence % cut.heads;
  follow_previous_kernel();
  if (index >= cut.rows) return;
  const float* from = cut.from.row<float>(batch, head, row) + column;
  const Pack<float> halves[2] = {Pack<float>::read(from, column < cut.from.width),
                                 Pack<float>::read(from + 4, column + 4 < cut.from.width)};
  Pack<bf16> parts[kParts];
  RL_UNROLL
  for (int i = 0; i < kColumns / 2; ++i) {
    const Split split = Split::of(halves[i / 2].lanes()[i % 2 * 2], halves[i / 2].lanes()[i % 2 * 2 + 1]);
    parts[0].word[i] = split.high, parts[1].word[i] = split.low, parts[2].word[i] = split.rest;
  }
  RL_UNROLL
  for (int i = 0; i < kParts; ++i) parts[i].write(cut.to.row<bf16>(batch, head, row) + i * kHead + column);
}

template <ForwardTiles kTiles>
void launch(Device& device, Attention p) {
  const auto replace = [&](Heads& operand, int heads, int length) -> Cut {
    constexpr int64_t kRowBytes = kParts * kTiles.head * sizeof(bf16);
    const int64_t rows = int64_t{p.batches} * heads * length;
    const Heads parts{device.allocate<std::byte>(rows * kRowBytes),
                      kRowBytes * length * heads,
                      kRowBytes * length,
                      kRowBytes,
                      sizeof(bf16),
                      kParts * kTiles.head};
    return {std::exchange(operand, parts), parts, heads, length, rows};
  };
  const Cuts cuts{{replace(p.query, p.heads, p.queries), replace(p.key, p.key_heads, p.keys),
                   replace(p.value, p.key_heads, p.keys)}};
  const int64_t threads = std::max(cuts.of[0].rows, cuts.of[1].rows) * (kTiles.head / kColumns);
  device.launch(cut_kernel<kTiles.head>, {ceil_div(threads, kThreads), {kThreads}, 3}, cuts);
  launch_forward<bf16, kTiles>(device, p);
}

}  // namespace

void forward_in_three_parts(Device& device, const Attention& p) {
  if (p.widest() <= 64) return launch<ForwardTiles{.head = 64, .keys = 64, .parts = kParts}>(device, p);
  launch<ForwardTiles{.head = 128, .keys = 32, .holds_queries = false, .parts = kParts}>(device, p);
}

}  // namespace rl::gpu::attention
