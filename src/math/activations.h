// Each activation is x * gate(x), so a gate and its derivative define it.
#pragma once

#include "math/lanes.h"
#include "math/program.h"

namespace rl {

// Returns gate(x) and x * gate'(x); the compiler drops the second where it is not used.
template <class Lanes>
RL_FN Several<Lanes, 2> gate_of(rl_activation activation, Lanes x) {
  if (activation == RL_SILU) {
    const Lanes gate = sigmoid(x);
    return several(gate, x * gate * (1.f - gate));
  }
  if (activation == RL_GELU_TANH) {  // (1 + tanh(u)) / 2 is sigmoid(2u)
    constexpr float kLinear = 1.59576912f;
    constexpr float kCubic = 0.0713548163f;
    const Lanes square = x * x;
    const Lanes gate = sigmoid(x * fma(square, kCubic, kLinear));
    return several(gate, x * gate * (1.f - gate) * fma(square, 3 * kCubic, kLinear));
  }
  if (activation == RL_GELU) return several(normal_cdf(x), x * 0.398942280f * exp(x * x * -0.5f));
  return several(Lanes(1.f), Lanes(0.f));
}

template <class Lanes>
RL_FN Lanes activate(rl_activation activation, Lanes x) {
  return x * gate_of(activation, x)[0];
}

// The activation and its derivative.
template <class Lanes>
RL_FN Several<Lanes, 2> activate_with_slope(rl_activation activation, Lanes x) {
  const auto gate = gate_of(activation, x);
  return several(x * gate[0], gate[0] + gate[1]);
}

}  // namespace rl
