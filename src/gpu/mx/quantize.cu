// Chooses among the MX kernels.
#include "gpu/map.cuh"
#include "gpu/mx/quantize.cuh"
#include "gpu/mx/runs.cuh"
#include "gpu/mx/sink.cuh"
#include "gpu/mx/slabs.cuh"

namespace rl::gpu {
namespace {

// Each with the H100 case that set it.
constexpr int kPieceColumns = 128;      // 16384x7168, axis 0
constexpr int kLeastSlabThreads = 96;   // 8192x4096x2, axis 1: small blocks overlap their phases best
constexpr int kUsualSlabThreads = 256;  // 512x4096x33, axis 1: up to here, fuller warps are worth larger blocks

// Whether every run of `run` elements is whole, and aligned on both sides.
template <class T>
bool runs_align(const mx::Blocks& blocks, mx::Slabs<T> floats, int run) {
  const int64_t pitch = blocks.outer > 1 ? floats.pitch * int64_t{sizeof(T)} : 0;
  return (reinterpret_cast<intptr_t>(floats.data) | pitch) % 16 == 0 &&
         (reinterpret_cast<intptr_t>(blocks.data) | blocks.length * blocks.inner) % run == 0;
}

template <class T>
std::optional<RunsJob> as_runs(const mx::Codec& codec, const mx::Blocks& blocks, mx::Slabs<T> floats, int run) {
  const auto size = static_cast<unsigned>(blocks.size);
  if (blocks.inner != 1 || !std::has_single_bit(size) || !runs_align(blocks, floats, run)) return std::nullopt;
  const int64_t padded_length = blocks.count * size;
  return RunsJob{codec, blocks, padded_length, Divisor(padded_length), std::countr_zero(size)};
}

// The fewest slabs to a block that keep nearly all of a multiprocessor's lanes busy, or else those that come closest.
int slabs_of_block(int threads_of_slab) {
  constexpr int kResident = 2 * kMostSlabThreads;
  const auto busy = [&](int slabs) {
    return kResident / round_up(slabs * threads_of_slab, kWarp) * slabs * threads_of_slab;
  };
  int best = kLeastSlabThreads / threads_of_slab + 1;
  for (int slabs = best + 1; slabs * threads_of_slab <= kUsualSlabThreads; ++slabs)
    if (busy(slabs) > busy(best) && (busy(best) < kResident * 15 / 16 || slabs * threads_of_slab <= 4 * kWarp))
      best = slabs;
  return best;
}

// Calls launch<kScales, kAligned>(job, shape).
template <class T>
void as_slabs(Device& device, const mx::Codec& codec, const mx::Blocks& blocks, mx::Slabs<T> floats, auto launch) {
  const int groups = ceil_div(blocks.size, kGroupRows);
  const int scales = groups * kGroupRows / blocks.size;
  const unsigned widest = kMostSlabThreads / groups;
  const bool whole = blocks.inner <= widest;
  const int columns = whole ? blocks.inner : std::min<int>(std::bit_floor(widest), kPieceColumns);
  const dim3 block(columns, slabs_of_block(columns * groups), groups);
  const int64_t slabs = ceil_div(blocks.count, scales);
  const int64_t pieces = ceil_div(blocks.inner, columns);
  const bool aligned = runs_align(blocks, floats, kSlabPack) && (whole || blocks.inner % kSlabPack == 0);
  const bool staged = whole && columns % 32 != 0 && blocks.length % (groups * kGroupRows) == 0 &&
                      runs_align(blocks, floats, sizeof(uint4));
  const auto inverse_columns = static_cast<uint32_t>(ceil_div(1 << 22, columns));
  const SlabsJob job{codec, blocks, slabs, pieces, Divisor(slabs), Divisor(pieces), inverse_columns, staged};
  Launch shape{ceil_div(blocks.outer * slabs, block.y) * pieces, block};
  shape.shared_bytes = SlabMemory(block).bytes(block, scales * kSlabPack * sizeof(T));
  device.log("mx slabs ", aligned ? "aligned, " : "general, ", shape.blocks, " blocks of ", block.x, " x ", block.y,
             " x ", block.z);
  const auto with_scales = [&]<int kScales>() {
    if (aligned) return launch.template operator()<kScales, true>(job, shape);
    launch.template operator()<kScales, false>(job, shape);
  };
  if (scales == 2) return with_scales.template operator()<2>();
  with_scales.template operator()<1>();
}

// For rows that start or end anywhere.
struct QuantizeRows {
  mx::Sink sink;

  template <class T>
  RL_FN void operator()(auto& row, Ref<In<T>> input, auto counter) const {
    store_mx<T, true>(row, sink, counter, Same{}, row.load(input));
  }
};

template <class T>
void quantize_rows(Device& device, const mx::Sink& sink, mx::Slabs<const T> input) {
  constexpr rl_dtype kDtype = sizeof(T) == 4 ? RL_FLOAT32 : std::is_same_v<T, f16> ? RL_FLOAT16 : RL_BFLOAT16;
  const size_t shape[] = {static_cast<size_t>(sink.blocks.outer), static_cast<size_t>(sink.blocks.length)};
  Tensor rows = Tensor::packed(const_cast<T*>(input.data), kDtype, {RL_CUDA, 0}, {shape, 2});
  rows.strides[0] = input.pitch;
  Several<MapJob<Plan<In<T>, Counter>>, 1> jobs{{{.plan = along(-1, In<T>{rows}, Counter{sink.counter(rows)})}}};
  launch_map<2, Access::kGeneral, void>(device, QuantizeRows{sink}, jobs);
}

constexpr int kAmaxThreads = 512;
constexpr int kAmaxPacks = 4;

// Each block writes the largest magnitude of its share, or, if it is alone, the tensor scale.
template <class T>
__global__ __launch_bounds__(kAmaxThreads) void find_amax(const T* input, int64_t count, float* results) {
  constexpr int N = 16 / sizeof(T);
  const int64_t head = ::min(count, static_cast<int64_t>(-reinterpret_cast<uintptr_t>(input) % 16 / sizeof(T)));
  const int64_t end = count - (count - head) % N;
  int32_t amax = 0;
  follow_previous_kernel();
  if (blockIdx.x == 0 && threadIdx.x < 2) {
    const auto* edge = reinterpret_cast<const std::byte*>(input + (threadIdx.x == 0 ? 0 : end));
    amax = amax_of(Pack<T>::gather(edge, sizeof(T), threadIdx.x == 0 ? head : count - end));
  }
  // From the end, so that the start is still in L2 when it is quantized.
  constexpr int kShare = kAmaxThreads * kAmaxPacks * N;
  for (int64_t at = end - int64_t{blockIdx.x} * kShare - (threadIdx.x + 1) * N; at >= head; at -= gridDim.x * kShare) {
    Pack<T> packs[kAmaxPacks];
    repeat<kAmaxPacks>([&](int k) {
      const int64_t own = at - k * kAmaxThreads * N;
      packs[k] = Pack<T>::read(input + own, own >= head);
    });
    repeat<kAmaxPacks>([&](int k) { amax = ::max(amax, amax_of(packs[k])); });
  }
  constexpr int kWarps = kAmaxThreads / kWarp;
  __shared__ int32_t of_warps[kWarps];
  amax = amax_of_lanes(amax, kWarp);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = amax;
  __syncthreads();
  amax = amax_of_lanes(of_warps[threadIdx.x % kWarps], kWarps);
  if (threadIdx.x == 0) results[blockIdx.x] = gridDim.x == 1 ? mx::tensor_scale_of(amax) : mx::float_of(amax);
}

}  // namespace

template <class T>
void quantize_blocks(Device& device, const mx::Codec& codec, const mx::Blocks& blocks, mx::Slabs<const T> input) {
  if (const auto job = as_runs(codec, blocks, input, kQuantizedRun); job && blocks.size <= kWarp * kQuantizedRun) {
    const int64_t grid = ceil_div(blocks.outer * job->padded_length, kRunThreads * kQuantizedRun);
    device.log("mx runs, ", grid, " blocks");
    return device.launch(quantize_runs<T>, {grid, dim3(kRunThreads)}, *job, input);
  }
  if (blocks.inner == 1 && mx::Sink::takes(blocks.size)) return quantize_rows(device, mx::Sink(codec, blocks), input);
  as_slabs(device, codec, blocks, input, [&]<int kScales, bool kAligned>(const SlabsJob& job, const Launch& shape) {
    device.launch(quantize_slabs<T, kScales, kAligned>, shape, job, input);
  });
}

template <class T>
void dequantize_blocks(Device& device, const mx::Codec& codec, const mx::Blocks& blocks, T* output) {
  const mx::Slabs<T> floats{output, blocks.length * blocks.inner};
  if (const auto job = as_runs(codec, blocks, floats, kDequantizedRun)) {
    const int64_t grid = ceil_div(blocks.outer * job->padded_length, kRunThreads * kDequantizedRuns * kDequantizedRun);
    device.log("mx runs, ", grid, " blocks");
    return device.launch(dequantize_runs<T>, {grid, dim3(kRunThreads)}, *job, output);
  }
  as_slabs(device, codec, blocks, floats, [&]<int kScales, bool kAligned>(const SlabsJob& job, const Launch& shape) {
    device.launch(dequantize_slabs<T, kScales, kAligned>, shape, job, output);
  });
}

template <class T>
void find_tensor_scale(Device& device, const T* input, int64_t count, float* tensor_scale) {
  const int64_t shares = ceil_div(count * sizeof(T), kAmaxThreads * kAmaxPacks * 16);
  const int64_t grid = std::clamp<int64_t>(shares, 1, 3 * device.properties().processors);
  float* results = grid == 1 ? tensor_scale : device.allocate<float>(grid);
  device.launch(find_amax<T>, {grid, dim3(kAmaxThreads)}, input, count, results);
  if (grid > 1) device.launch(find_amax<float>, {1, dim3(kAmaxThreads)}, results, grid, tensor_scale);
}

#define RL_INSTANTIATE(T)                                                                          \
  template void quantize_blocks(Device&, const mx::Codec&, const mx::Blocks&, mx::Slabs<const T>); \
  template void dequantize_blocks(Device&, const mx::Codec&, const mx::Blocks&, T*);               \
  template void find_tensor_scale(Device&, const T*, int64_t, float*)
RL_INSTANTIATE(float);
RL_INSTANTIATE(f16);
RL_INSTANTIATE(bf16);
#undef RL_INSTANTIATE

}  // namespace rl::gpu
