// Attention through the C++ API, on numbers that can be followed by hand.
#include "support.h"

namespace {

// The scores are 0 and log 3, so a query that sees both keys weighs them 1/4 and 3/4.
struct Attention : testing::Test {
  const Floats query = {1, 1};
  const Floats key = {0, std::log(3.f)};
  const Floats value = {4, 8};
  Floats output = Floats(2, NAN);
  Floats lse = Floats(2, NAN);

  static Tensor rows(auto& floats) { return Tensor(floats.data(), {1, 1, 2, 1}); }

  void attend_causally(const Tensor& values) {
    ridgeline::attention(rows(query), rows(key), values, std::nullopt, std::nullopt, std::nullopt, 0, 1, true,
                         RL_TOP_LEFT, 0, 0, rows(output), Tensor(lse.data(), {1, 1, 2}));
  }
};

TEST_F(Attention, RunsForwardAndBackward) {
  attend_causally(rows(value));
  EXPECT_TRUE(close_to(output, {4, 7}));
  EXPECT_TRUE(close_to(lse, {0, std::log(4.0)}));

  const Floats output_grad = {1, 1};
  Floats query_grad(2, NAN);
  Floats key_grad(2, NAN);
  Floats value_grad(2, NAN);
  ridgeline::attention_backward(rows(output_grad), std::nullopt, rows(output), Tensor(lse.data(), {1, 1, 2}),
                                rows(query), rows(key), rows(value), std::nullopt, std::nullopt, std::nullopt, 0, 1,
                                true, RL_TOP_LEFT, 0, 0, false, rows(query_grad), rows(key_grad), rows(value_grad));
  EXPECT_NEAR(query_grad[1], 0.75 * std::log(3.0), 2e-6);
  EXPECT_NEAR(key_grad[0], -0.75, 2e-6);
  EXPECT_NEAR(key_grad[1], 0.75, 2e-6);
  EXPECT_TRUE(close_to(value_grad, {1.25, 0.75}));
}

TEST_F(Attention, RefusesToWriteOverAnInput) {
  EXPECT_TRUE(fails_with(RL_ERROR_ARGUMENT, {"output", "value"}, [&] { attend_causally(rows(output)); }));
  EXPECT_TRUE(std::isnan(lse[0]));
}

}  // namespace
