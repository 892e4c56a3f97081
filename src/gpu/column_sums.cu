#include "gpu/column_sums.cuh"
#include "gpu/pack.cuh"

namespace rl::gpu {
namespace {

constexpr int kMostSums = 2;
constexpr int kDepth = 32;  // threads that share a column

struct Target {
  std::byte* data;
  int64_t stride;
  rl_dtype dtype;
  int sum;
};

__global__ void column_sums_kernel(Partials partials, int blocks, int64_t width,
                                   const __grid_constant__ Several<Target, kMostSums> targets) {
  __shared__ float tile[kDepth][kWarp + 1];
  const Target& target = targets[blockIdx.y];
  const int64_t first = int64_t{blockIdx.x} * kWarp;
  const float* column = partials.data + target.sum * partials.pitch + first + threadIdx.x;
  follow_previous_kernel();
  float total = 0;
  if (first + threadIdx.x < width) {
#pragma unroll 8
    for (int block = threadIdx.y; block < blocks; block += kDepth)
      total += column[block * partials.sums * partials.pitch];
  }
  tile[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  total = butterfly(Add{}, tile[threadIdx.x][threadIdx.y], 1, kWarp);
  if (threadIdx.x == 0 && first + threadIdx.y < width)
    write_number(total, target.data + (first + threadIdx.y) * target.stride, target.dtype);
}

}  // namespace

void finish_column_sums(Device& device, Partials partials, int blocks, int64_t width,
                        std::span<const Operand> operands) {
  Several<Target, kMostSums> targets{};
  int count = 0;
  int sum = 0;
  for (const Operand& operand : operands) {
    if (operand.role != Role::kColumnSum) continue;
    if (operand.present()) targets.items[count++] = {operand.data, operand.strides[0], operand.dtype, sum};
    ++sum;
  }
  if (count == 0) return;
  device.launch(column_sums_kernel, {.blocks = ceil_div(width, kWarp), .block = {kWarp, kDepth}, .height = count},
                partials, blocks, width, targets);
}

}  // namespace rl::gpu
