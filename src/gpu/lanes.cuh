// The GPU's Lanes (see math/lanes.h): the N adjacent elements that one thread moves at once.
#pragma once

#include "gpu/vendor.cuh"
#include "math/lanes.h"

namespace rl::gpu {

template <int N>
struct Lanes {
  float v[N];

  Lanes() = default;
  RL_FN Lanes(float scalar) {
    RL_UNROLL
    for (float& lane : v) lane = scalar;
  }

  RL_FN static Lanes of(auto lane) {
    Lanes result;
    RL_UNROLL
    for (int i = 0; i < N; ++i) result.v[i] = lane(i);
    return result;
  }

  RL_FN float operator[](int i) const { return v[i]; }

  RL_FN friend Lanes operator+(Lanes a, Lanes b) {
    return of([&](int i) { return a[i] + b[i]; });
  }
  RL_FN friend Lanes operator-(Lanes a, Lanes b) {
    return of([&](int i) { return a[i] - b[i]; });
  }
  RL_FN friend Lanes operator*(Lanes a, Lanes b) {
    return of([&](int i) { return a[i] * b[i]; });
  }
  RL_FN friend Lanes fma(Lanes a, Lanes b, Lanes c) {
    return of([&](int i) { return fmaf(a[i], b[i], c[i]); });
  }
  RL_FN friend Lanes max(Lanes a, Lanes b) {
    return of([&](int i) { return fmaxf(a[i], b[i]); });
  }
  RL_FN friend Lanes min(Lanes a, Lanes b) {
    return of([&](int i) { return fminf(a[i], b[i]); });
  }
  RL_FN friend Lanes abs(Lanes x) {
    return of([&](int i) { return fabsf(x[i]); });
  }
  RL_FN friend Lanes reciprocal(Lanes x) {
    return of([&](int i) { return fast_reciprocal(x[i]); });
  }
  RL_FN friend Lanes exp(Lanes x) {
    return of([&](int i) { return fast_exp2(x[i] * 1.44269504f); });
  }
  RL_FN friend Lanes inverse(Lanes x) {
    return of([&](int i) { return rl::inverse(x[i]); });
  }
  RL_FN friend Lanes logf(Lanes x) {
    return of([&](int i) { return ::logf(x[i]); });
  }
  RL_FN friend Lanes swap_pairs(Lanes x) {
    return of([&](int i) { return x[i ^ 1]; });
  }
  RL_FN friend Lanes negate_even(Lanes x) {
    return of([&](int i) { return i % 2 == 0 ? -x[i] : x[i]; });
  }
  RL_FN friend float first_lane(Lanes x) { return x[0]; }

  RL_FN friend Lanes select_less(Lanes a, Lanes b, Lanes yes, Lanes no) {
    return of([&](int i) { return a[i] < b[i] ? yes[i] : no[i]; });
  }

  RL_FN friend Lanes rounded_to(Lanes x, float) { return x; }
  template <class Half>
  RL_FN friend Lanes rounded_to(Lanes x, Half type) {
    return of([&](int i) { return widen_half(narrow_pair(x[i & ~1], x[i | 1], type), i % 2 == 1, type); });
  }
};

// Combines the first `count` lanes in a binary tree, neighbours first, but keeps kApart interleaved rows apart.
template <int kApart, int N>
RL_FN Lanes<kApart> fold_rows(auto combine, Lanes<N> terms, int count) {
  if (count < N) [[unlikely]]
    terms = Lanes<N>::of([&](int i) { return i < count ? terms[i] : combine.kIdentity; });
  RL_UNROLL
  for (int step = kApart; step < N; step *= 2) {
    RL_UNROLL
    for (int i = 0; i < N; ++i)
      if (i % (2 * step) < kApart) terms.v[i] = combine(terms[i], terms[i + step]);
  }
  return Lanes<kApart>::of([&](int i) { return terms[i]; });
}

template <int N>
RL_FN float fold(auto combine, Lanes<N> terms, int count) {
  return fold_rows<1>(combine, terms, count)[0];
}

}  // namespace rl::gpu
