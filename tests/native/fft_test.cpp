// Fourier transforms through the C++ API. The Python tests cover lengths, layouts and gradients.
#include <algorithm>
#include <numbers>

#include "core/plan_cache.h"
#include "support.h"

namespace {

Doubles exact_fft(const Floats& pairs) {
  const size_t n = pairs.size() / 2;
  Doubles spectrum;
  for (size_t k = 0; k < n; ++k) {
    std::complex<double> sum;
    for (size_t j = 0; j < n; ++j)
      sum += std::complex<double>(pairs[2 * j], pairs[2 * j + 1]) *
             std::polar(1., -2 * std::numbers::pi * (j * k % n) / n);
    spectrum.insert(spectrum.end(), {sum.real(), sum.imag()});
  }
  return spectrum;
}

TEST(Fft, TransformsInterleavedPairsInPlace) {
  Floats pairs = random_floats(2 * 101);
  const Doubles exact = exact_fft(pairs);
  const Tensor line(RL_COMPLEX64, pairs.data(), {101});
  ridgeline::fft(line, -1, RL_FFT_BACKWARD, line);
  EXPECT_TRUE(close_to(pairs, exact));
}

TEST(Fft, TakesNegativeStridesAndHalfSpectra) {
  const Floats x = random_floats(6 * 10);
  std::vector<std::complex<float>> half(6 * 6);
  Floats y(x.size(), NAN);
  const Tensor spectrum(half.data(), {6, 6});
  ridgeline::rfftn(Tensor(&x.back(), {6, 10}, {-10, -1}), 0b11, -1, 10, RL_FFT_ORTHO, spectrum);
  ridgeline::irfftn(spectrum, 0b11, -1, RL_FFT_ORTHO, Tensor(y.data(), {6, 10}));
  EXPECT_TRUE(close_to(y, Doubles(x.rbegin(), x.rend())));
}

TEST(Fft, RefusesBadArguments) {
  const Floats x(16);
  Floats pairs(20, 7);
  const Tensor real(x.data(), {2, 8});
  const Tensor half(RL_COMPLEX64, pairs.data(), {2, 5});
  EXPECT_TRUE(fails_with(RL_ERROR_ARGUMENT, {"rfft: ", "n is 0"}, [&] { ridgeline::rfft(real, 1, 0, 0, half); }));
  EXPECT_TRUE(fails_with(RL_ERROR_ARGUMENT, {"output", "[2, 4]"}, [&] { ridgeline::rfft(real, 1, 6, 0, half); }));
  EXPECT_TRUE(fails_with(RL_ERROR_ARGUMENT, {"norm 3"}, [&] { ridgeline::rfft(real, 1, 8, 3, half); }));
  EXPECT_TRUE(fails_with(RL_ERROR_ARGUMENT, {"input", "complex64"}, [&] { ridgeline::rfft(half, 1, 8, 0, half); }));
  EXPECT_TRUE(fails_with(RL_ERROR_INDEX, {"dim 2"}, [&] { ridgeline::fft(real, 2, 0, half); }));
  EXPECT_TRUE(fails_with(RL_ERROR_INDEX, {"dims 6"}, [&] { ridgeline::fftn(real, 0b110, 0, half); }));
  EXPECT_TRUE(fails_with(RL_ERROR_ARGUMENT, {"dims is 0"}, [&] { ridgeline::fftn(real, 0, 0, half); }));
  EXPECT_EQ(pairs, Floats(20, 7));
}

struct Plan {
  size_t size;
  size_t bytes() const { return size; }
};

TEST(PlanCache, KeepsWithinItsBoundsWhatWasUsedLastOrIsHeld) {
  rl::PlanCache<int, Plan> cache(3, 100);
  const auto get = [&](int key, size_t size) {
    return cache.get(key, [&] { return std::make_shared<Plan>(Plan{size}); });
  };
  const std::shared_ptr<Plan> held = get(0, 10);
  const std::weak_ptr<Plan> first = get(1, 10);
  const std::weak_ptr<Plan> second = get(2, 10);
  get(1, 10);
  get(3, 10);
  EXPECT_TRUE(second.expired());
  EXPECT_FALSE(first.expired());
  get(4, 90);
  EXPECT_TRUE(first.expired());
  EXPECT_EQ(get(0, 10), held);
}

}  // namespace
