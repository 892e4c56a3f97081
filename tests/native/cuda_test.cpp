// What only a C or C++ caller does on a GPU: its own stream, workspace and error flag.
#include <cuda_runtime_api.h>

#include <regex>

#include "support.h"

namespace {

class Cuda : public testing::Test {
 protected:
  void SetUp() override {
    int devices = 0;
    if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) GTEST_SKIP() << "no GPU";
    ASSERT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
    context.stream = stream;
  }

  void TearDown() override {
    for (void* block : blocks_) cudaFree(block);
    if (stream != nullptr) cudaStreamDestroy(stream);
  }

  template <class T>
  Tensor upload(const std::vector<T>& values, ridgeline::List<size_t> shape) {
    void*& block = blocks_.emplace_back();
    EXPECT_EQ(cudaMalloc(&block, values.size() * sizeof(T)), cudaSuccess);
    EXPECT_EQ(cudaMemcpy(block, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice), cudaSuccess);
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    return Tensor(static_cast<T*>(block), shape).on(ridgeline::cuda());
  }

  template <class T = float>
  std::vector<T> download(const Tensor& tensor, size_t count) {
    std::vector<T> values(count);
    EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
    EXPECT_EQ(cudaMemcpy(values.data(), tensor.data, count * sizeof(T), cudaMemcpyDeviceToHost), cudaSuccess);
    return values;
  }

  cudaStream_t stream = nullptr;
  ridgeline::Context context{};

 private:
  std::vector<void*> blocks_;
};

// A launch on any other stream would escape the capture, and write the output before the graph runs.
TEST_F(Cuda, LaunchesOnTheLentStream) {
  const Floats x = random_floats(33 * 1031);
  const Floats zeros(x.size());
  const Tensor input = upload(x, {33, 1031});
  const Tensor output = upload(zeros, {33, 1031});
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  ridgeline::rms_norm(context, input, std::nullopt, 1, kEps, 0, false, output);
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  EXPECT_TRUE(download(output, x.size()) == zeros);

  cudaGraphExec_t runnable = nullptr;
  ASSERT_EQ(cudaGraphInstantiateWithFlags(&runnable, graph, 0), cudaSuccess);
  ASSERT_EQ(cudaGraphLaunch(runnable, stream), cudaSuccess);
  EXPECT_TRUE(close_to(download(output, x.size()), exact_rms_norm(x, 1031)));
  cudaGraphExecDestroy(runnable);
  cudaGraphDestroy(graph);
}

TEST_F(Cuda, TakesNegativeStrides) {
  Floats x = random_floats(33 * 1031);
  const Tensor output = upload(Floats(x.size()), {33, 1031});
  const float* last = static_cast<float*>(upload(x, {33, 1031}).data) + x.size() - 1;
  const Tensor reversed = Tensor(last, {33, 1031}, {-1031, -1}).on(ridgeline::cuda());
  ridgeline::rms_norm(context, reversed, std::nullopt, 1, kEps, 0, false, output);
  EXPECT_TRUE(close_to(download(output, x.size()), exact_rms_norm(Floats(x.rbegin(), x.rend()), 1031)));
}

TEST_F(Cuda, TooSmallAWorkspaceNamesTheSizeThatIsNeeded) {
  const Tensor grad = upload(Floats(4096 * 256, 1.f), {4096, 256});
  const Tensor sums = upload(Floats(256, 7.f), {256});
  const auto call = [&] {
    ridgeline::bias_add_backward(context, grad, std::nullopt, std::nullopt, 1, RL_IDENTITY, std::nullopt, sums);
  };
  context.workspace = upload(Floats(1 << 24, NAN), {1 << 24}).data;
  context.workspace_bytes = 16;
  ASSERT_TRUE(fails_with(RL_ERROR_MEMORY, {"bias_add_backward: ", "workspace", "16"}, call));
  EXPECT_EQ(download(sums, 256), Floats(256, 7.f));

  std::cmatch needed;
  ASSERT_TRUE(std::regex_search(rl_last_error(), needed, std::regex("at least (\\d+) bytes")));
  context.workspace_bytes = std::stoull(needed[1]);
  ASSERT_LE(context.workspace_bytes, sizeof(float) << 24);
  call();
  EXPECT_EQ(download(sums, 256), Floats(256, 4096.f));
}

// A kernel that followed one of these indices would fault, or at the least show under compute-sanitizer.
class BadIndices : public Cuda {
 protected:
  using Indices = std::vector<int64_t>;
  static constexpr int64_t kFar = int64_t{1} << 40;

  bool sets_flag(auto call) {
    const Tensor flag = upload(std::vector<int32_t>{0}, {});
    context.error_flag = static_cast<int32_t*>(flag.data);
    if (context.workspace == nullptr) {
      context.workspace = upload(Floats(1 << 22, NAN), {1 << 22}).data;
      context.workspace_bytes = sizeof(float) << 22;
    }
    call();
    return download<int32_t>(flag, 1)[0] == 1;
  }
};

TEST_F(BadIndices, SetTheFlagInEveryScatterSchedule) {
  const size_t sizes[][3] = {{9000, 50, 1}, {9000, 90000, 1}, {2100, 600, 128}, {8200, 600, 1024}};
  for (const auto& [rows, targets, width] : sizes) {
    Tensor table = upload(Floats(targets * width), {targets, width});
    Tensor source = upload(Floats(rows * width), {rows, width});
    if (width == 1024) table.dtype = source.dtype = RL_BFLOAT16;  // halves are grouped at a smaller size
    for (const int64_t last : Indices{0, -1, static_cast<int64_t>(targets), kFar}) {
      Indices places(rows, 1);
      places.back() = last;
      const Tensor index = upload(places, {rows});
      for (const bool deterministic : {false, true})
        EXPECT_EQ(sets_flag([&] { ridgeline::index_add(context, table, index, source, 0, 1, deterministic, table); }),
                  last != 0);
      EXPECT_EQ(sets_flag([&] { ridgeline::index_add_backward(context, table, index, 0, 1, source); }), last != 0);
    }
  }
}

TEST_F(BadIndices, SetTheFlagInSpmm) {
  const Tensor values = upload(Floats(3000), {3000});
  const Tensor values_grad = upload(Floats(3000), {3000});
  const Tensor dense = upload(Floats(5 * 8), {5, 8});
  const Tensor dense_grad = upload(Floats(5 * 8), {5, 8});
  const Tensor out = upload(Floats(3 * 8), {3, 8});
  const auto expect_flag = [&](bool expected, const Indices& row_pointers, int64_t column) {
    Indices places(3000, 4);
    places[1500] = column;
    const Tensor pointers = upload(row_pointers, {4});
    const Tensor columns = upload(places, {3000});
    EXPECT_EQ(sets_flag([&] { ridgeline::spmm(context, pointers, columns, values, dense, out); }), expected);
    EXPECT_EQ(sets_flag([&] {
                ridgeline::spmm_backward(context, out, pointers, columns, values, dense, values_grad, dense_grad);
              }),
              expected);
  };
  expect_flag(false, {0, 7, 2000, 3000}, 0);
  for (const int64_t column : Indices{-1, 5, kFar}) expect_flag(true, {0, 7, 2000, 3000}, column);
  for (const Indices& pointers : std::vector<Indices>{{1, 7, 2000, 3000},
                                                      {0, 2000, 7, 3000},
                                                      {0, 7, 2000, 2999},
                                                      {0, 7, 2000, kFar},
                                                      {0, INT64_MAX, INT64_MIN, 3000},
                                                      {-kFar, -kFar, 0, 0}})
    expect_flag(true, pointers, 0);
}

TEST_F(Cuda, AnIndexOutOfRangeSetsTheErrorFlag) {
  const Tensor logits = upload(Floats(2 * 5), {2, 5});
  const Tensor losses = upload(Floats(2), {2});
  const Tensor flag = upload(std::vector<int32_t>{0}, {});
  context.error_flag = static_cast<int32_t*>(flag.data);
  const auto flag_after = [&](int64_t label) {
    const Tensor target = upload(std::vector<int64_t>{0, label}, {2});
    ridgeline::cross_entropy(context, logits, target, std::nullopt, -100, RL_REDUCE_NONE, 0, 0, losses, std::nullopt);
    return download<int32_t>(flag, 1)[0];
  };
  EXPECT_EQ(flag_after(4), 0);
  EXPECT_TRUE(close_to(download(losses, 2), Doubles(2, std::log(5.))));
  EXPECT_EQ(flag_after(5), 1);
}

}  // namespace
