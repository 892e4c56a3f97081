// Data, definitions in double precision and checks that the native tests share.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <ridgeline/ridgeline.hpp>
#include <vector>

using Floats = std::vector<float>;
using Doubles = std::vector<double>;
using ridgeline::Tensor;

constexpr float kEps = 1e-6f;

inline Floats random_floats(size_t count, unsigned seed = 1) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  Floats values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

inline Doubles exact_rms_norm(const Floats& x, size_t width) {
  Doubles y(x.begin(), x.end());
  for (size_t start = 0; start < y.size(); start += width) {
    double squares = 0;
    for (size_t i = 0; i < width; ++i) squares += y[start + i] * y[start + i];
    for (size_t i = 0; i < width; ++i) y[start + i] /= std::sqrt(squares / width + kEps);
  }
  return y;
}

inline testing::AssertionResult close_to(const Floats& found, const Doubles& exact) {
  if (found.size() != exact.size()) return testing::AssertionFailure() << "the sizes differ";
  double error = 0;
  double signal = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    error += (found[i] - exact[i]) * (found[i] - exact[i]);
    signal += exact[i] * exact[i];
  }
  const double relative = std::sqrt(error / signal);
  if (relative < 3e-7) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the relative error is " << relative;
}

// Whether `call` throws an Error with this status, and with each of `words` in its message.
testing::AssertionResult fails_with(rl_status status, std::initializer_list<const char*> words, auto call) {
  try {
    call();
  } catch (const ridgeline::Error& error) {
    bool fits = error.status() == status;
    for (const char* word : words) fits &= std::string(error.what()).find(word) != std::string::npos;
    return testing::AssertionResult(fits) << "status " << error.status() << ": " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}
