#include "gpu/attention/mask_bits.cuh"

namespace rl::gpu::attention {
namespace {

constexpr int kSide = MaskBits::kSide;
constexpr int kThreads = 4 * kSide;

// A block makes a square, and a thread a word.
__global__ void __launch_bounds__(kThreads) pack_kernel(const Heads mask, const MaskBits bits, int heads,
                                                        int squares_down, int squares_across, int rows, int columns) {
  const int strip = blockIdx.x / squares_across;
  const int row = strip % squares_down * kSide + threadIdx.x / 4;
  const int first = blockIdx.x % squares_across * kSide + lane_column();
  const std::byte* from = mask.row(strip / squares_down / heads, strip / squares_down % heads, row);
  follow_previous_kernel();
  uint32_t word = 0;
  RL_UNROLL
  for (int bit = 0; bit < 32; ++bit) {
    const int column = first + bit / 2 * 8 + bit % 2;
    if (row < rows && column < columns) word |= uint32_t{from[column * mask.column_step] != std::byte{0}} << bit;
  }
  bits.words[int64_t{blockIdx.x} * kThreads + threadIdx.x] = word;
  const bool allows = __syncthreads_or(word != 0);
  if (threadIdx.x == 0) bits.allows[blockIdx.x] = allows;
}

}  // namespace

MaskBits MaskBits::pack(Device& device, const Attention& p, bool keys_down) {
  if (!p.allowed) return {};
  Heads mask = p.allowed;
  if (keys_down) std::swap(mask.row_step, mask.column_step);
  // Along a broadcast side one square stands for all, so that a mask of keys takes memory linear in the length.
  const int rows = mask.row_step == 0 ? kSide : keys_down ? p.keys : p.queries;
  const int columns = mask.column_step == 0 ? kSide : keys_down ? p.queries : p.keys;
  const int down = ceil_div(rows, kSide), across = ceil_div(columns, kSide);
  const int batches = mask.batch_step == 0 ? 1 : p.batches, heads = mask.head_step == 0 ? 1 : p.heads;
  const int64_t of_head = int64_t{down} * across, squares = of_head * heads * batches;
  auto* words = device.allocate<uint32_t>(squares * kThreads + ceil_div(squares, 4));
  const MaskBits bits{words,
                      reinterpret_cast<uint8_t*>(words + squares * kThreads),
                      batches == 1 ? 0 : of_head * heads,
                      heads == 1 ? 0 : of_head,
                      down == 1 ? 0 : across,
                      across == 1 ? 0 : 1};
  device.launch(pack_kernel, {squares, {kThreads}}, mask, bits, heads, down, across, rows, columns);
  return bits;
}

}  // namespace rl::gpu::attention
