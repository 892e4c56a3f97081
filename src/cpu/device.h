// A call on the CPU: its threads, and their scratch memory.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "core/call.h"

namespace rl::cpu {

// Buffers of one thread that outlive a call, so that small calls allocate nothing.
class Scratch {
 public:
  static constexpr int kSlots = 24;

  // The calling thread's. What a task takes from it is valid until that task ends.
  static Scratch& of_this_thread();

  // 64-byte aligned. Taking a slot again may move it and lose its contents.
  std::byte* take(int slot, size_t bytes) {
    if (buffers_[slot].bytes < bytes) grow(slot, bytes);
    return buffers_[slot].data.get();
  }
  template <class T>
  T* take(int slot, int64_t count) {
    return reinterpret_cast<T*>(take(slot, count * sizeof(T)));
  }

  void release_large_buffers();

 private:
  struct Free {
    void operator()(std::byte* data) const { std::free(data); }
  };
  struct Buffer {
    std::unique_ptr<std::byte, Free> data;
    size_t bytes = 0;
  };

  void grow(int slot, size_t bytes);

  Buffer buffers_[kSlots];
  bool has_large_ = false;
};

constexpr int kCacheLine = 64;

// For memory that is about to be written in full. If it is large and was never touched, its page faults would take
// many times longer than the operator, and huge pages need few. Returns whether that is so.
bool prefer_huge_pages(Extent memory);

// The last-level cache that so many threads have between them.
int64_t cache_bytes(int threads);

class Device : public Call {
 public:
  using Call::Call;

  // The threads that `elements` of light work can keep busy.
  int threads_for(int64_t elements) const {
    constexpr int64_t kGrain = 16384;  // about 3 us of work, the cost of starting and joining a thread
    return static_cast<int>(std::clamp<int64_t>(elements / kGrain, 1, context().threads));
  }

  // Calls body(begin, end) on disjoint ranges that cover [0, count). The first exception is thrown again here.
  template <class Body>
  void parallel_for(int64_t count, int64_t elements_in_all, Body body) const {
    const auto task = [](int64_t begin, int64_t end, void* state) { (*static_cast<Body*>(state))(begin, end); };
    run(count, std::min<int64_t>(count, threads_for(elements_in_all)), task, &body);
  }

 private:
  void run(int64_t count, int64_t parts, rl_task task, void* state) const;
};

}  // namespace rl::cpu
