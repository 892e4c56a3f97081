#include "runtime/pool.h"

#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace rl {
namespace {

// Operators come in quick succession, and waking a sleeping thread takes longer than a small one runs.
template <class T>
void wait_for_change(const std::atomic<T>& value, T old) {
  const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (value.load() == old)
    if (std::chrono::steady_clock::now() > patience) value.wait(old);
}

class Pool {
 public:
  void run(int count, rl_task task, void* state) {
    const std::unique_lock lock(owner_, std::try_to_lock);
    if (!lock) return task(0, count, state);
    for (; workers_ + 1 < count; ++workers_) std::thread(&Pool::serve, this).detach();
    task_ = task;
    state_ = state;
    unfinished_ = count;
    unclaimed_ = count;
    unclaimed_.notify_all();
    work();
    for (int left = unfinished_; left != 0; left = unfinished_) wait_for_change(unfinished_, left);
  }

 private:
  void work() {
    for (int left = unclaimed_; left > 0; left = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      task_(left - 1, left, state_);
      if (--unfinished_ == 0) unfinished_.notify_one();
    }
  }

  [[noreturn]] void serve() {
    for (;;) {
      wait_for_change(unclaimed_, 0);
      work();
    }
  }

  std::mutex owner_;
  int workers_ = 0;
  rl_task task_ = nullptr;
  void* state_ = nullptr;
  std::atomic<int> unclaimed_ = 0;
  std::atomic<int> unfinished_ = 0;
};

// Never destroyed, as its threads never end. A forked child has none of them, and starts a pool of its own.
Pool& pool() {
  static Pool* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Pool; });
    return new Pool;
  }();
  return *current;
}

}  // namespace

int default_thread_count() {
  static const int count = [] {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
  }();
  return count;
}

int default_parallel_for(void* /*user*/, int64_t count, rl_task task, void* state) {
  pool().run(static_cast<int>(count), task, state);
  return 0;
}

}  // namespace rl
