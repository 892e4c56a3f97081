// The Sinkhorn iteration on one small matrix, and its gradient.
#pragma once

#include <cmath>

#include "math/tokens.h"

namespace rl {

// An n x n matrix, padded so that it stays in registers.
template <int kSide>
struct Square {
  float items[kSide][kSide];

  // Element k of a column or of a row.
  template <bool kColumns>
  RL_FN float& in(int line, int k) {
    return kColumns ? items[k][line] : items[line][k];
  }

  static RL_FN void each(auto f) {
    RL_UNROLL
    for (int k = 0; k < kSide; ++k) f(k);
  }
};

template <int kSide>
struct Sinkhorn {
  using Matrix = Square<kSide>;

  int n;
  int iterations;
  float eps;

  // From logits, in place; the padding becomes zeros. Gives each divisor to record(step, line, divisor).
  RL_FN void forward(Matrix& m, auto record) const {
    softmax(m);
    Matrix::each([&](int i) { Matrix::each([&](int j) { m.items[i][j] += i < n && j < n ? eps : 0; }); });
    divide<true>(m, 0, record);
    for (int64_t step = 1; step < steps(); step += 2) {
      divide<false>(m, step, record);
      divide<true>(m, step + 1, record);
    }
  }

  // Turns the result's gradient into that of the logits. divisor(step, line) is a float& of scratch memory: the
  // divisors are enough to walk back through the matrices.
  RL_FN void backward(Matrix logits, Matrix& grad, auto divisor) const {
    Matrix m = logits;
    forward(m, [&](int64_t step, int line, float value) { divisor(step, line) = value; });
    Matrix::each(
        [&](int i) { Matrix::each([&](int j) { grad.items[i][j] = i < n && j < n ? grad.items[i][j] : 0; }); });
    for (int64_t step = steps() - 1; step > 0; step -= 2) {
      undo<true>(m, grad, [&](int line) { return divisor(step, line); });
      undo<false>(m, grad, [&](int line) { return divisor(step - 1, line); });
    }
    undo<true>(m, grad, [&](int line) { return divisor(0, line); });
    softmax(logits);
    undo<false>(logits, grad, [](int) { return 1.f; });
    Matrix::each([&](int i) { Matrix::each([&](int j) { grad.items[i][j] *= logits.items[i][j]; }); });
  }

  RL_ANYWHERE int64_t steps() const { return 2 * int64_t{iterations} - 1; }

 private:
  RL_FN void softmax(Matrix& m) const {
    Matrix::each([&](int i) {
      float peak = m.items[i][0];
      Matrix::each([&](int j) { peak = j < n && m.items[i][j] > peak ? m.items[i][j] : peak; });
      float total = 0;
      Matrix::each([&](int j) {
        const float term = expf(m.items[i][j] - peak);
        m.items[i][j] = i < n && j < n ? term : 0;
        total += m.items[i][j];
      });
      const float share = inverse(i < n ? total : 1);
      Matrix::each([&](int j) { m.items[i][j] *= share; });
    });
  }

  template <bool kColumns>
  RL_FN void divide(Matrix& m, int64_t step, auto record) const {
    Matrix::each([&](int line) {
      float total = line < n ? eps : 1;
      Matrix::each([&](int k) { total += m.template in<kColumns>(line, k); });
      if (line < n) record(step, line, total);
      const float share = inverse(total);
      Matrix::each([&](int k) { m.template in<kColumns>(line, k) *= share; });
    });
  }

  template <bool kColumns>
  RL_FN void undo(Matrix& m, Matrix& grad, auto divisor_of) const {
    float divisors[kSide];
    Matrix::each([&](int line) { divisors[line] = divisor_of(clamped(line, n)); });
    Matrix::each([&](int line) {
      const float divisor = line < n ? divisors[line] : 1;
      const float share = inverse(divisor);
      float along = 0;
      Matrix::each([&](int k) { along += grad.template in<kColumns>(line, k) * m.template in<kColumns>(line, k); });
      Matrix::each([&](int k) {
        float& g = grad.template in<kColumns>(line, k);
        g = (g - along) * share;
        m.template in<kColumns>(line, k) *= divisor;
      });
    });
  }
};

}  // namespace rl
