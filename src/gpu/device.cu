#include <algorithm>
#include <atomic>
#include <bit>
#include <climits>
#include <mutex>

#include "gpu/device.cuh"
#include "gpu/sm90/warpgroup.cuh"
#include "ops/entry.h"

RL_EXPORT const char rl_entry_backend_name[] = RL_BACKEND_NAME;

namespace rl::gpu {
namespace {

constexpr int kMostDevices = 64;
constexpr int kPortableCluster = 8;
constexpr int kLargestCluster = 16;
constexpr size_t kDefaultSharedBytes = 40 * 1024;  // 48 KB, less room for a kernel's static share

// Compiled like every other kernel, so it tells what they can use.
__global__ void probe_kernel() {}
// No attribute tells sm_90a from sm_90, so this kernel shows it in its bounds.
__global__ void __launch_bounds__(sm90::kSm90a ? sm90::kWarpgroup : kWarp) sm90a_probe_kernel() {}

class Configuration {
 public:
  Configuration(const void* kernel, const Launch& shape, const Properties& properties, cudaStream_t stream) {
    if (shape.blocks > INT_MAX) fail(RL_ERROR_UNSUPPORTED, "needs ", shape.blocks, " blocks, more than a grid holds");
    if (shape.shared_bytes > kDefaultSharedBytes) allow_most_shared(kernel, properties);
    if (shape.clustered && shape.height > kPortableCluster)
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    config_ = {dim3(shape.blocks, shape.height), shape.block, shape.shared_bytes, stream, attributes_, 0};
    if (properties.dependent_launch)
      attributes_[config_.numAttrs++] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                         .val = {.programmaticStreamSerializationAllowed = 1}};
    if (shape.clustered && shape.height > 1)
      attributes_[config_.numAttrs++] = {.id = cudaLaunchAttributeClusterDimension,
                                         .val = {.clusterDim = {1, config_.gridDim.y, 1}}};
    if (shape.cooperative)
      attributes_[config_.numAttrs++] = {.id = cudaLaunchAttributeCooperative, .val = {.cooperative = 1}};
  }
  Configuration(const Configuration&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  // Always the most, so that threads with different needs cannot lower it for each other.
  static void allow_most_shared(const void* kernel, const Properties& properties) {
    cudaFuncAttributes now;
    check(cudaFuncGetAttributes(&now, kernel));
    const int most = properties.most_shared_bytes - static_cast<int>(now.sharedSizeBytes);
    if (now.maxDynamicSharedSizeBytes < most)
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  }

  cudaLaunchAttribute attributes_[3];
  cudaLaunchConfig_t config_;
};

Properties query_properties(int index) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, index));
    return value;
  };
  const auto* probe = reinterpret_cast<const void*>(probe_kernel);
  cudaFuncAttributes compiled;
  if (const cudaError_t status = cudaFuncGetAttributes(&compiled, probe); status != cudaSuccess)
    fail(RL_ERROR_UNSUPPORTED, "this build (", RL_BACKEND_NAME, ") cannot run on a GPU of compute capability ",
         attribute(cudaDevAttrComputeCapabilityMajor), ".", attribute(cudaDevAttrComputeCapabilityMinor), ": ",
         cudaGetErrorString(cudaGetLastError()));
  Properties properties{attribute(cudaDevAttrMultiProcessorCount), attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                        attribute(cudaDevAttrL2CacheSize), 1, compiled.ptxVersion >= 90};
  if (compiled.ptxVersion < 90) return properties;
  check(cudaFuncGetAttributes(&compiled, sm90a_probe_kernel));
  properties.has_sm90a = compiled.maxThreadsPerBlock == sm90::kWarpgroup;
  const Launch filling{1, {1024}, kLargestCluster, true, static_cast<size_t>(properties.most_shared_bytes)};
  int largest = 1;
  check(
      cudaOccupancyMaxPotentialClusterSize(&largest, probe, Configuration(probe, filling, properties, nullptr).get()));
  properties.largest_cluster = std::bit_floor<unsigned>(std::clamp(largest, 1, kLargestCluster));
  return properties;
}

const Properties& properties_of(int index) {
  static Properties all[kMostDevices];
  static std::atomic<bool> known[kMostDevices];
  static std::mutex mutex;
  if (!known[index]) {
    const std::lock_guard lock(mutex);
    if (!known[index]) all[index] = query_properties(index);
    known[index] = true;
  }
  return all[index];
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail(RL_ERROR_DEVICE, "CUDA error: ", cudaGetErrorString(status));
}

Device::Device(const Request& request) : Call(request) {
  const int index = request.device.index;
  require(index >= 0 && index < kMostDevices, "the device index ", index, " is out of range");
  check(cudaGetDevice(&previous_));
  if (previous_ != index) check(cudaSetDevice(index));
  properties_ = &properties_of(index);
}

Device::~Device() {
  if (previous_ != request_.device.index) cudaSetDevice(previous_);
}

void Device::launch_erased(const void* kernel, const Launch& shape, void** arguments) const {
  if (shape.blocks == 0) return;
  check(cudaLaunchKernelExC(Configuration(kernel, shape, properties(), stream()).get(), kernel, arguments));
}

int Device::resident_clusters(const void* kernel, const Launch& shape) const {
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, kernel, Configuration(kernel, shape, properties(), stream()).get()));
  return clusters;
}

}  // namespace rl::gpu
