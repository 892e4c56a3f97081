#include "gpu/attention/splits.cuh"

namespace rl::gpu::attention {
namespace {

constexpr int kThreads = 128;
constexpr int kColumns = 4;  // of a thread
constexpr int kMostSharers = 8;

// 2^sharing adjacent lanes divide the splits of the same columns.
__global__ void __launch_bounds__(kThreads) merge_kernel(const Attention p, const Splits splits, int sharing) {
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  const int sharers = 1 << sharing;
  const unsigned packs = p.output.width / kColumns;
  const int row = (thread >> sharing) / packs;
  const int column = (thread >> sharing) % packs * kColumns;
  const int batch = row / p.queries / p.heads, head = row / p.queries % p.heads, query = row % p.queries;
  const int count = batch < p.batches ? splits.count : 0;
  follow_previous_kernel();

  const Partial all = Partial::merged(count, sharers, [&](int index) {
    const int64_t slot = int64_t{row} * count + index;
    return Partial::at(splits.tallies + slot, splits.sums + slot * p.output.width + column);
  });
  if (count > 0 && thread % sharers == 0) Splits{1}.write(p, batch, head, query, 0, column, all);
}

int64_t rows_of(const Attention& p) { return int64_t{p.batches} * p.heads * p.queries; }

}  // namespace

Splits Splits::allocate(Device& device, const Attention& p, int count) {
  if (count == 1) return {1, nullptr, nullptr};
  const int64_t slots = rows_of(p) * count;
  auto* sums = device.allocate<float>(slots * (p.output.width + sizeof(Tally) / sizeof(float)));
  return {count, sums, reinterpret_cast<Tally*>(sums + slots * p.output.width)};
}

void Splits::merge(Device& device, const Attention& p) const {
  if (count == 1) return;
  const auto sharers = std::min<unsigned>(ceil_pow2(ceil_div(count, Partial::kAtOnce)), kMostSharers);
  const int64_t threads = rows_of(p) * (p.output.width / kColumns) * sharers;
  device.launch(merge_kernel, {ceil_div(threads, kThreads), {kThreads}}, p, *this, std::countr_zero(sharers));
}

}  // namespace rl::gpu::attention
