#include "cpu/device.h"

#include <sys/mman.h>

#include <atomic>
#include <bit>
#include <exception>
#include <fstream>
#include <string>
#include <utility>

#include "core/integers.h"
#include "ops/entry.h"

RL_EXPORT const char rl_entry_backend_name[] = RL_BACKEND_NAME;

namespace rl::cpu {
namespace {

constexpr size_t kLargeBuffer = size_t{2} << 20;

struct Job {
  int64_t count;
  int64_t parts;
  rl_task task;
  void* state;
  std::atomic<bool> failed = false;
  std::exception_ptr error = nullptr;

  // No exception may cross the caller's pool.
  static void run_parts(int64_t first, int64_t last, void* self) {
    Job& job = *static_cast<Job*>(self);
    try {
      job.task(job.count * first / job.parts, job.count * last / job.parts, job.state);
    } catch (...) {
      if (!job.failed.exchange(true)) job.error = std::current_exception();
    }
    Scratch::of_this_thread().release_large_buffers();
  }
};

struct Cache {
  int64_t bytes;
  int sharers;
};
constexpr Cache kUsualCache{64 << 20, 16};

// From the kernel, since sysconf gives the total of all the separate caches in an AMD processor.
Cache last_level_cache() {
  const std::string folder = "/sys/devices/system/cpu/cpu0/cache/index3/";
  int64_t kibibytes = 0;
  std::string processors;
  std::ifstream(folder + "size") >> kibibytes;
  std::ifstream(folder + "shared_cpu_map") >> processors;
  int sharers = 0;
  for (const char digit : processors)
    sharers += std::popcount(std::strtoul(std::string(1, digit).c_str(), nullptr, 16));
  return kibibytes > 0 && sharers > 0 ? Cache{kibibytes << 10, sharers} : kUsualCache;
}

}  // namespace

Scratch& Scratch::of_this_thread() {
  thread_local Scratch scratch;
  return scratch;
}

void Scratch::grow(int slot, size_t bytes) {
  bytes = round_up(static_cast<int64_t>(bytes), 4096);
  buffers_[slot] = {};
  auto* data = static_cast<std::byte*>(std::aligned_alloc(64, bytes));
  if (data == nullptr) throw std::bad_alloc();
  buffers_[slot] = {std::unique_ptr<std::byte, Free>(data), bytes};
  has_large_ |= bytes > kLargeBuffer;
}

void Scratch::release_large_buffers() {
  if (!std::exchange(has_large_, false)) return;
  for (Buffer& buffer : buffers_)
    if (buffer.bytes > kLargeBuffer) buffer = {};
}

bool prefer_huge_pages(Extent memory) {
  constexpr int64_t kHugePage = 2 << 20;
  if (memory.end - memory.first < 2 * kHugePage) return false;
  const int64_t first = round_up(reinterpret_cast<intptr_t>(memory.first), kHugePage);
  const int64_t end = reinterpret_cast<intptr_t>(memory.end) / kHugePage * kHugePage;
  unsigned char resident = 1;
  mincore(reinterpret_cast<void*>(end - kHugePage), 1, &resident);  // the end, which is what malloc gives back first
  if ((resident & 1) != 0) return false;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
  return true;
}

int64_t cache_bytes(int threads) {
  static const Cache cache = last_level_cache();
  return cache.bytes * ceil_div(threads, cache.sharers);
}

void Device::run(int64_t count, int64_t parts, rl_task task, void* state) const {
  Job job{count, parts, task, state};
  if (parts == 1) {
    Job::run_parts(0, 1, &job);
  } else if (parts > 1 && context().parallel_for(context().user, parts, Job::run_parts, &job) != 0) {
    fail(RL_ERROR_DEVICE, "the thread pool failed");
  }
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace rl::cpu
