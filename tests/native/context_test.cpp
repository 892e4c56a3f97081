// What a context lends, and the library's own pool.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "support.h"

namespace {

// A sum over rows, which needs scratch memory and enough work for several threads.
class BiasGradient {
 public:
  Floats run(const ridgeline::Context& context) const {
    Floats sums(kWidth, NAN);
    ridgeline::bias_add_backward(context, Tensor(grad_.data(), {kRows, kWidth}), std::nullopt, std::nullopt, 1,
                                 RL_IDENTITY, std::nullopt, Tensor(sums.data(), {kWidth}));
    return sums;
  }

  Doubles exact() const {
    Doubles sums(kWidth);
    for (size_t i = 0; i < grad_.size(); ++i) sums[i % kWidth] += grad_[i];
    return sums;
  }

 private:
  static constexpr size_t kRows = 512;
  static constexpr size_t kWidth = 300;
  Floats grad_ = random_floats(kRows * kWidth);
};

struct Allocator {
  std::vector<std::unique_ptr<void, decltype(&std::free)>> blocks;

  static void* allocate(void* self, size_t bytes) {
    void* block = std::aligned_alloc(256, (bytes + 255) / 256 * 256);
    return static_cast<Allocator*>(self)->blocks.emplace_back(block, &std::free).get();
  }
};

const BiasGradient kProblem;

TEST(Scratch, ComesFromTheHeapByDefault) { EXPECT_TRUE(close_to(kProblem.run({}), kProblem.exact())); }

TEST(Scratch, ComesFromADirtyUnalignedWorkspaceFirst) {
  const std::vector<uint8_t> dirty(1 << 20, 0xff);
  std::vector<uint8_t> memory = dirty;
  Allocator allocator;
  const ridgeline::Context context{.workspace = &memory[1],
                                   .workspace_bytes = memory.size() - 1,
                                   .allocate = Allocator::allocate,
                                   .user = &allocator};
  EXPECT_EQ(kProblem.run(context), kProblem.run({}));
  EXPECT_TRUE(memory != dirty);
  EXPECT_TRUE(allocator.blocks.empty());
}

TEST(Scratch, ComesFromTheAllocatorWhenTheWorkspaceIsTooSmall) {
  const std::vector<uint8_t> dirty(1 << 20, 0xff);
  std::vector<uint8_t> memory = dirty;
  Allocator allocator;
  const ridgeline::Context context{
      .workspace = memory.data(), .workspace_bytes = 300, .allocate = Allocator::allocate, .user = &allocator};
  EXPECT_EQ(kProblem.run(context), kProblem.run({}));
  EXPECT_TRUE(memory == dirty);
  EXPECT_FALSE(allocator.blocks.empty());
}

TEST(Scratch, AFailedAllocationIsReported) {
  const ridgeline::Context context{.allocate = [](void*, size_t) -> void* { return nullptr; }};
  EXPECT_TRUE(fails_with(RL_ERROR_MEMORY, {"bias_add_backward: ", "bytes"}, [&] { kProblem.run(context); }));
}

TEST(LentPool, RunsTheWorkInAnyOrder) {
  int64_t widest = 0;
  const auto backwards = [](void* user, int64_t count, rl_task task, void* state) {
    *static_cast<int64_t*>(user) = std::max(*static_cast<int64_t*>(user), count);
    for (int64_t i = count; i > 0; --i) task(i - 1, i, state);
    return 0;
  };
  EXPECT_EQ(kProblem.run({.parallel_for = backwards, .threads = 3, .user = &widest}), kProblem.run({.threads = 1}));
  EXPECT_EQ(widest, 3);
}

TEST(LentPool, ItsFailureIsReported) {
  const ridgeline::Context context{.parallel_for = [](void*, int64_t, rl_task, void*) { return 1; }, .threads = 2};
  EXPECT_TRUE(fails_with(RL_ERROR_DEVICE, {"thread pool"}, [&] { kProblem.run(context); }));
}

TEST(DefaultPool, ServesManyCallersAtOnce) {
  const Floats expected = kProblem.run({.threads = 1});
  std::atomic<int> right = 0;
  std::vector<std::thread> callers;
  for (int threads = 1; threads <= 6; ++threads) {
    callers.emplace_back([&, threads] {
      for (int call = 0; call < 50; ++call) right += kProblem.run({.threads = threads}) == expected;
    });
  }
  for (std::thread& caller : callers) caller.join();
  EXPECT_EQ(right, 6 * 50);
}

TEST(DefaultPool, WorksInAChildForkedWhileItIsBusy) {
  const Floats expected = kProblem.run({.threads = 4});
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) kProblem.run({.threads = 4});
  });
  for (int child = 0; child < 5; ++child) {
    const pid_t pid = fork();
    if (pid == 0) {
      alarm(20);
      _exit(kProblem.run({.threads = 4}) == expected ? 0 : 1);
    }
    int status = -1;
    ASSERT_EQ(waitpid(pid, &status, 0), pid);
    EXPECT_EQ(status, 0);
  }
}

}  // namespace
