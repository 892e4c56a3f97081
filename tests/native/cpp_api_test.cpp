// What the C++ header adds to the C API.
#include "support.h"

struct BFloat16 {
  uint16_t bits;
};
template <>
struct ridgeline::DtypeOf<BFloat16> : std::integral_constant<rl_dtype, RL_BFLOAT16> {};

namespace {

TEST(CppTensor, IsPackedUnlessItHasStrides) {
  const int64_t data[24] = {};
  const std::vector<size_t> shape = {2, 3, 4};
  const Tensor packed(data, shape);
  EXPECT_EQ(packed.dtype, RL_INT64);
  EXPECT_EQ(std::vector(packed.shape, packed.shape + packed.rank), shape);
  EXPECT_EQ(std::vector(packed.strides, packed.strides + 3), (std::vector<ptrdiff_t>{12, 4, 1}));
  const Tensor strided = Tensor(data + 5, {2, 3}, {0, -2}).on(ridgeline::cuda(3));
  EXPECT_EQ(std::vector(strided.strides, strided.strides + 2), (std::vector<ptrdiff_t>{0, -2}));
  EXPECT_EQ(strided.device.type, RL_CUDA);
  EXPECT_EQ(strided.device.index, 3);
  EXPECT_EQ(Tensor(data, {}).rank, 0);
  EXPECT_EQ(Tensor(data, {0, 3}).rank, 2);
}

TEST(CppTensor, RefusesAMalformedView) {
  const float x = 0;
  EXPECT_TRUE(fails_with(RL_ERROR_ARGUMENT, {"9", "8"}, [&] { Tensor(&x, {1, 1, 1, 1, 1, 1, 1, 1, 1}); }));
  EXPECT_TRUE(fails_with(RL_ERROR_ARGUMENT, {"rank is 2", "strides is 1"}, [&] { Tensor(&x, {1, 1}, {1}); }));
}

TEST(CppOperator, TakesOptionalTensorsOfAnyDtype) {
  const Floats x = random_floats(10);
  Floats y(10, NAN);
  const Tensor input(x.data(), {2, 5});
  const Tensor output(y.data(), {2, 5});
  Doubles exact = exact_rms_norm(x, 5);
  ridgeline::rms_norm(input, std::nullopt, 1, kEps, 0, false, output);
  EXPECT_TRUE(close_to(y, exact));

  const BFloat16 two{0x4000};
  const std::optional<Tensor> weight = Tensor(&two, {5}, {0});
  ridgeline::rms_norm({.threads = 1}, input, weight, 1, kEps, 0, false, output);
  for (double& value : exact) value *= 2;
  EXPECT_TRUE(close_to(y, exact));
}

TEST(CppOperator, TakesUntypedMemory) {
  uint16_t halves[] = {0x3c00, 0x4000};  // 1 and 2
  const float bias[] = {1, -4};
  const Tensor both(RL_FLOAT16, halves, {2});
  ridgeline::bias_add(both, Tensor(bias, {2}), 0, RL_IDENTITY, both);
  EXPECT_EQ(halves[0], 0x4000);
  EXPECT_EQ(halves[1], 0xc000);
}

TEST(CppOperator, ThrowsTheStatusAndTheMessage) {
  Floats x(6);
  const Tensor input(x.data(), {2, 3});
  EXPECT_TRUE(fails_with(RL_ERROR_INDEX, {"softmax: ", "dim -3"}, [&] { ridgeline::softmax(input, -3, input); }));
  EXPECT_TRUE(fails_with(RL_ERROR_ARGUMENT, {"silu: ", "output"}, [&] { ridgeline::silu(input, std::nullopt); }));
}

}  // namespace
