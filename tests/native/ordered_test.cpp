// cumsum and topk through the C++ API, with what Python cannot pass.
#include "support.h"

namespace {

using Indices = std::vector<int64_t>;

TEST(Cumsum, TakesNegativeStrides) {
  const std::vector<int32_t> x = {1, 2, 3, 4};
  Indices y(4, -1);
  ridgeline::cumsum(Tensor(x.data() + 3, {4}, {-1}), 0, false, false, Tensor(y.data(), {4}));
  EXPECT_EQ(y, (Indices{4, 7, 9, 10}));
  ridgeline::cumsum(Tensor(x.data() + 3, {4}, {-1}), 0, true, true, Tensor(y.data(), {4}));
  EXPECT_EQ(y, (Indices{6, 3, 1, 0}));
}

TEST(Topk, TakesNegativeStridesAndRefusesTooLargeAK) {
  const Floats x = {5, 1, 7, 5};
  const Tensor reversed(x.data() + 3, {4}, {-1});
  Floats values(2, NAN);
  Indices indices(2, -1);
  const auto select = [&](int64_t k) {
    ridgeline::topk(reversed, k, 0, true, true, Tensor(values.data(), {2}), Tensor(indices.data(), {2}));
  };
  EXPECT_TRUE(fails_with(RL_ERROR_ARGUMENT, {"topk: ", "k is 5"}, [&] { select(5); }));
  EXPECT_EQ(indices, (Indices{-1, -1}));
  select(2);
  EXPECT_EQ(values, (Floats{7, 5}));
  EXPECT_EQ(indices, (Indices{1, 0}));
}

TEST(Topk, BackwardRefusesAnIndexOutOfRange) {
  const Floats grad = {1, 2};
  Floats input_grad(3, 9);
  const auto backward = [&](Indices indices) {
    ridgeline::topk_backward(Tensor(grad.data(), {2}), Tensor(indices.data(), {2}), 0, Tensor(input_grad.data(), {3}));
  };
  EXPECT_TRUE(fails_with(RL_ERROR_INDEX, {"topk_backward: ", "3"}, [&] { backward({0, 3}); }));
  EXPECT_EQ(input_grad, Floats(3, 9));
  backward({2, 0});
  EXPECT_EQ(input_grad, (Floats{2, 0, 1}));
}

}  // namespace
