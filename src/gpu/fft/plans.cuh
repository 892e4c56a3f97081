// Plans that own device memory, and so must outlive the kernels and the graphs that use them.
#pragma once

#include "core/plan_cache.h"
#include "gpu/device.cuh"

namespace rl::gpu {

// Lets this thread allocate and free device memory while a graph is being captured.
class BesideCapture {
 public:
  BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideCapture(const BesideCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// The current GPU's plan for a key, made by Plan(arguments...) if there is none. A graph that captures the call holds
// the plan for as long as it exists; kernels need not, because freeing device memory waits for them.
template <class Plan, class Key>
std::shared_ptr<Plan> cached_plan(const Device& device, const Key& key, const auto&... arguments) {
  constexpr size_t kMostPlans = 256;
  constexpr size_t kMostBytes = 256 << 20;
  using Cache = PlanCache<Key, Plan>;
  using Held = std::shared_ptr<Plan>;
  // Never destroyed: CUDA may be gone by then.
  static auto& caches = *new std::map<int, Cache>;
  static std::mutex mutex;
  int index = 0;
  check(cudaGetDevice(&index));
  std::unique_lock lock(mutex);
  Cache& cache = caches.try_emplace(index, kMostPlans, kMostBytes).first->second;
  lock.unlock();

  cudaStreamCaptureStatus capture;
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(device.stream(), &capture, nullptr, &graph));
  const bool capturing = capture == cudaStreamCaptureStatusActive;
  const BesideCapture beside_capture;
  const Held plan = cache.get(
      key, [&] { return std::make_shared<Plan>(arguments...); }, !capturing);
  if (capturing) {
    cudaUserObject_t hold;
    const auto release = [](void* held) { delete static_cast<Held*>(held); };
    check(cudaUserObjectCreate(&hold, new Held(plan), release, 1, cudaUserObjectNoDestructorSync));
    check(cudaGraphRetainUserObject(graph, hold, 1, cudaGraphUserObjectMove));
  }
  return plan;
}

}  // namespace rl::gpu
