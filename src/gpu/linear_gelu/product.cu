// Picks the kernel for a product.
#include "gpu/linear_gelu/product.cuh"
#include "ops/copy.h"

extern template void rl::copy(rl::gpu::Device&, const Tensor&, const Tensor&);

namespace rl::gpu {
namespace {

// Up to here a product is over sooner than the copies that would align its operands.
constexpr int64_t kShallow = 256;
constexpr int64_t kFewResults = 1 << 19;

// The operand itself if the copy engine can read it, or else a copy whose rows start on cache lines.
Matrix aligned(Device& device, const Tensor& operand) {
  if (suits_copy_engine(operand)) return matrix_of(operand);
  const size_t shape[] = {operand.shape[0], static_cast<size_t>(round_up(operand.size(1), 64))};
  const Tensor padded = device.temporary(operand.dtype, {shape, 2}).narrow(1, 0, operand.size(1));
  copy(device, operand, padded);
  return matrix_of(padded);
}

// That kernel reads the input again for every 16 columns. Beyond `few` rows, that pays only while the tiles of a deep
// product would leave most of the GPU idle.
bool suits_few_rows(const Product& p, int few, int processors) {
  constexpr int64_t kDeep = 1024;
  constexpr int64_t kLinesPerProcessor = 64;
  const int64_t rows = p.rows.most;
  const int64_t lines = ceil_div(rows, 32) * ceil_div(p.columns, 16) * (16 + std::min<int64_t>(rows, 32));
  return rows <= few ||
         (p.input.aligned && p.weight.aligned && p.depth.most >= kDeep && lines <= kLinesPerProcessor * processors);
}

}  // namespace

void run_product(Device& device, const Product& product) {
  const int64_t rows = product.rows.most;
  const int64_t depth = product.depth.most;
  const Tensor input = product.input_tensor();
  const Tensor weight = product.weight_tensor();
  const bool can_pipeline = device.properties().has_sm90a && input.dtype != RL_FLOAT32 && depth > 0 &&
                            std::max({rows, product.columns, depth}) < INT32_MAX / 2;
  const bool reads_turned_weight = can_pipeline && !product.weight.aligned && suits_copy_engine(weight);
  if (!reads_turned_weight && suits_few_rows(product, can_pipeline ? 16 : 64, device.properties().processors))
    return run_few_rows(device, product);

  const bool is_small = depth <= kShallow && rows * product.columns <= kFewResults;
  if (!can_pipeline || (is_small && !(suits_copy_engine(input) && suits_copy_engine(weight))))
    return run_tiles(device, product);
  Product readable = product;
  readable.input = aligned(device, input);
  readable.weight = aligned(device, weight);
  run_pipelined(device, readable);
}

}  // namespace rl::gpu
