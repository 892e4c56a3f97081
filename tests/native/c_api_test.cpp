// Values on each CPU back end, and the refusals that only a C caller can provoke.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>
#include <thread>

#include "c_caller.h"
#include "support.h"

namespace {

std::vector<std::string> cpu_backends() {
  std::vector<std::string> names;
  std::istringstream list(rl_cpu_backends());
  for (std::string name; std::getline(list, name, ',');) names.push_back(name);
  return names;
}

Doubles exact_softmax(const Floats& x, size_t width) {
  Doubles y(x.begin(), x.end());
  for (size_t start = 0; start < y.size(); start += width) {
    double total = 0;
    for (size_t i = 0; i < width; ++i) total += y[start + i] = std::exp(y[start + i]);
    for (size_t i = 0; i < width; ++i) y[start + i] /= total;
  }
  return y;
}

class Backend : public testing::TestWithParam<std::string> {
  void SetUp() override { ASSERT_EQ(rl_select_cpu_backend(GetParam().c_str()), RL_OK) << rl_last_error(); }
  void TearDown() override { rl_select_cpu_backend(cpu_backends().front().c_str()); }
};

INSTANTIATE_TEST_SUITE_P(Each, Backend, testing::ValuesIn(cpu_backends()), [](auto named) { return named.param; });

TEST_P(Backend, ReportsItsName) {
  const char* name = nullptr;
  ASSERT_EQ(rl_backend_name(RL_CPU, &name), RL_OK);
  EXPECT_EQ(name, GetParam());
}

TEST_P(Backend, RmsNorm) {
  Floats x = random_floats(67 * 1031);
  Floats y(x.size(), NAN);
  ASSERT_EQ(c_rms_norm(x.data(), 67, 1031, kEps, y.data()), RL_OK) << rl_last_error();
  EXPECT_TRUE(close_to(y, exact_rms_norm(x, 1031)));
}

TEST_P(Backend, NegativeInputStrides) {
  Floats x = random_floats(9 * 77);
  Floats y(x.size(), NAN);
  ASSERT_EQ(c_reversed_softmax(x.data(), 9, 77, y.data()), RL_OK) << rl_last_error();
  std::ranges::reverse(x);
  EXPECT_TRUE(close_to(y, exact_softmax(x, 77)));
}

TEST_P(Backend, NegativeOutputStrides) {
  const Floats x = random_floats(40 * 50);
  Floats y(x.size(), NAN);
  ridgeline::softmax(Tensor(x.data(), {50, 40}, {1, 50}), 0, Tensor(&y.back(), {50, 40}, {-1, -50}));
  std::ranges::reverse(y);
  EXPECT_TRUE(close_to(y, exact_softmax(x, 50)));
}

TEST_P(Backend, CrossEntropyAndItsGradient) {
  constexpr size_t kClasses = 37;
  int32_t labels[] = {36, 0};
  Floats logits = random_floats(2 * kClasses);
  Floats loss(1);
  Floats grad(logits.size(), NAN);
  ASSERT_EQ(c_mean_cross_entropy(logits.data(), labels, 2, kClasses, loss.data(), grad.data()), RL_OK);
  Doubles exact = exact_softmax(logits, kClasses);
  EXPECT_TRUE(close_to(loss, {-std::log(exact[36] * exact[kClasses]) / 2}));
  exact[36] -= 1;
  exact[kClasses] -= 1;
  for (double& value : exact) value /= 2;
  EXPECT_TRUE(close_to(grad, exact));
}

TEST_P(Backend, TouchesNothingPastTheLastElement) {
  const size_t page = sysconf(_SC_PAGESIZE);
  auto* pages =
      static_cast<float*>(mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  float* end = pages + page / sizeof(float);
  ASSERT_EQ(mprotect(end, page, PROT_NONE), 0);
  for (size_t width = 1; width <= 70; ++width) {
    const Floats x = random_floats(3 * width);
    float* first = std::copy_backward(x.begin(), x.end(), end);
    ASSERT_EQ(c_rms_norm(first, 3, width, kEps, first), RL_OK);
    EXPECT_TRUE(close_to(Floats(first, end), exact_rms_norm(x, width))) << width;
  }
  munmap(pages, 2 * page);
}

class Refusal : public testing::Test {
 protected:
  void expect(rl_status found, rl_status status, std::initializer_list<const char*> words) {
    EXPECT_TRUE(fails_with(status, words, [&] { ridgeline::check(found); }));
    EXPECT_EQ(y, Floats(6, 7.f));
  }
  void expect_silu(std::initializer_list<const char*> words) {
    expect(rl_silu(nullptr, &input, &output), RL_ERROR_ARGUMENT, words);
  }

  Floats x = random_floats(6);
  Floats y = Floats(6, 7.f);
  Tensor input{x.data(), {2, 3}};
  Tensor output{y.data(), {2, 3}};
};

TEST_F(Refusal, NullTensors) {
  expect(rl_silu(nullptr, nullptr, &output), RL_ERROR_ARGUMENT, {"silu: ", "input", "null"});
  expect(rl_silu(nullptr, nullptr, nullptr), RL_ERROR_ARGUMENT, {"silu: ", "null"});
}

TEST_F(Refusal, NullData) {
  input.data = nullptr;
  expect_silu({"input", "no data"});
}

TEST_F(Refusal, RankOutOfRange) {
  input.rank = 9;
  expect_silu({"input", "9"});
  input.rank = -1;
  expect_silu({"input", "-1"});
}

TEST_F(Refusal, NegativeSize) {
  input.shape[0] = static_cast<size_t>(-2);
  expect_silu({"input"});
}

TEST_F(Refusal, UnknownDtype) {
  input.dtype = 99;
  expect_silu({"input", "99"});
}

TEST_F(Refusal, UnknownDevice) {
  input.device.type = 5;
  expect_silu({"device", "5"});
}

TEST_F(Refusal, MixedDevices) {
  output.device = ridgeline::cuda(1);
  expect_silu({"output", "cuda:1"});
}

TEST_F(Refusal, ReversedViewOfTheOutput) {
  input = Tensor(&y.back(), {2, 3}, {-3, -1});
  expect_silu({"output overlaps input"});
}

TEST_F(Refusal, UnknownActivation) {
  const Tensor bias(x.data(), {3});
  expect(rl_bias_add(nullptr, &input, &bias, 1, 42, &output), RL_ERROR_ARGUMENT, {"activation", "42"});
}

TEST_F(Refusal, NegativeThreadCount) {
  const rl_context context{.threads = -3};
  expect(rl_silu(&context, &input, &output), RL_ERROR_ARGUMENT, {"thread", "-3"});
}

TEST_F(Refusal, LabelOutOfRange) {
  int32_t labels[] = {0, 3};
  float loss = 7;
  expect(c_mean_cross_entropy(x.data(), labels, 2, 3, &loss, y.data()), RL_ERROR_INDEX, {"target 3", "[0, 3)"});
  EXPECT_EQ(loss, 7);
}

TEST_F(Refusal, UnknownBackend) { expect(rl_select_cpu_backend("mmx"), RL_ERROR_ARGUMENT, {"mmx", rl_cpu_backends()}); }

TEST_F(Refusal, EachThreadHasItsOwnMessage) {
  const rl_status status = rl_softmax(nullptr, &input, 2, &output);
  std::thread([] { rl_gelu(nullptr, nullptr, false, nullptr); }).join();
  expect(status, RL_ERROR_INDEX, {"softmax: ", "dim 2"});
}

}  // namespace
