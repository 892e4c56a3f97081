// What formulas may do with a back end's Lanes, and the maths built on that.
//
// Lanes holds some adjacent floats of a row, and a float converts to it. It has + - * and, found by argument lookup:
//   fma(a, b, c)   max(a, b)   min(a, b)   abs(x)   reciprocal(x)      min and max may drop a NaN
//   exp(x)                        for x <= 88.5; within 3 ulp near 0; results below 2^-126 may become 0
//   select_less(a, b, yes, no)    a < b ? yes : no
//   rounded_to(x, T{})            to the nearest T
//   swap_pairs(x)   negate_even(x)         on the lanes 2i and 2i + 1
#pragma once

#include <cmath>

#include "core/portable.h"

namespace rl {

// Coefficients go from the highest power down.
template <class Lanes, class... Lower>
RL_FN Lanes polynomial(Lanes x, float highest, Lower... lower) {
  Lanes sum = highest;
  ((sum = fma(sum, x, lower)), ...);
  return sum;
}

// Exactly 0 from -88.5 down. A NaN may become 0, so callers multiply by x.
template <class Lanes>
RL_FN Lanes sigmoid(Lanes x) {
  return reciprocal(1.f + exp(min(0.f - x, 88.5f)));
}

// Within 3 ulp. Near 0, where the quotient would cancel, a minimax polynomial takes over.
template <class Lanes>
RL_FN Lanes tanh(Lanes x) {
  const Lanes square = x * x;
  const Lanes series = polynomial(square, -0.00589511926f, 0.0207959411f, -0.0537838221f, 0.13331924f, -0.33333298f);
  const Lanes decay = exp(abs(x) * -2.f);
  const Lanes size = fma(reciprocal(1.f + decay), decay * -2.f, 1.f);
  return select_less(square, 0.36f, fma(series * square, x, x), select_less(x, 0.f, 0.f - size, size));
}

// The normal distribution function, within 6e-8. The polynomial is a minimax fit of log(2 * tail) that keeps falling.
template <class Lanes>
RL_FN Lanes normal_cdf(Lanes x) {
  const Lanes size = abs(x);
  const Lanes slope =
      polynomial(size, -1.15060594e-08f, 4.07963967e-07f, -5.95609065e-06f, 4.55029085e-05f, -0.000174283601f,
                 -3.06011954e-05f, 0.00484397223f, -0.0363649988f, -0.318303444f, -0.797885022f);
  const Lanes tail = exp(slope * size) * 0.5f;
  return select_less(x, 0.f, tail, 1.f - tail);
}

// Maths on a row's statistics.
RL_FN float inverse_sqrt(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1 / std::sqrt(x);
#endif
}

// Within 1 ulp, for x between 2^-126 and 2^126, or 0.
RL_FN float inverse(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, x);
#else
  return 1 / x;
#endif
}

}  // namespace rl
