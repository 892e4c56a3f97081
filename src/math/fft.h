// The butterflies of the Fourier transform, for every back end.
//
// Real is a float on a GPU, and on a CPU a vector with a line in each lane. It has + - * and, found by argument lookup,
// fma(a, b, c), fnma(a, b, c) = c - a * b and negated(x).
#pragma once

#include <numeric>
#include <type_traits>
#include <utility>

#include "core/fft_plan.h"

namespace rl::fourier {

RL_FN float fma(float a, float b, float c) {
#ifdef __CUDA_ARCH__
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}
RL_FN float fnma(float a, float b, float c) { return fma(-a, b, c); }
RL_FN float negated(float x) { return -x; }

template <class Real>
RL_FN Complex<Real> operator+(const Complex<Real>& a, const Complex<Real>& b) {
  return {a.re + b.re, a.im + b.im};
}
template <class Real>
RL_FN Complex<Real> operator-(const Complex<Real>& a, const Complex<Real>& b) {
  return {a.re - b.re, a.im - b.im};
}
template <class Real>
RL_FN Complex<Real> operator*(const Complex<Real>& a, float factor) {
  return {a.re * factor, a.im * factor};
}
template <class Real, class Factor>
RL_FN Complex<Real> operator*(const Complex<Real>& a, const Complex<Factor>& b) {
  return {fnma(a.im, b.im, a.re * b.re), fma(a.im, b.re, a.re * b.im)};
}
template <class Real>
RL_FN Complex<Real> conjugate(const Complex<Real>& a) {
  return {a.re, negated(a.im)};
}

// Calls body(i) for each i below kCount, with i as a type.
template <int... kIndices>
RL_FN void each_of(std::integer_sequence<int, kIndices...> /*indices*/, auto body) {
  (body(std::integral_constant<int, kIndices>{}), ...);
}
template <int kCount>
RL_FN void unrolled(auto body) {
  each_of(std::make_integer_sequence<int, kCount>{}, body);
}

// The radices that a kernel has.
template <int... kRadices>
struct Radices {
  static constexpr int kAll[] = {kRadices...};

  static RL_FN void pick(int radix, auto body) {
    (void)((radix == kRadices && (body(std::integral_constant<int, kRadices>{}), true)) || ...);
  }
};

// exp(-2 pi i * numerator / denominator) at compile time.
RL_ANYWHERE constexpr Root constant_root(int numerator, int denominator) {
  const double angle = -6.283185307179586 * (numerator % denominator) / denominator;
  double parts[2] = {0, 0};
  double term = 1;
  for (int power = 0; power < 48; term *= angle / ++power) parts[power % 2] += power % 4 < 2 ? term : -term;
  return {static_cast<float>(parts[0]), static_cast<float>(parts[1])};
}

template <int kNumerator, int kDenominator, class Real>
RL_FN Complex<Real> turned(const Complex<Real>& x) {
  constexpr Root kRoot = constant_root(kNumerator, kDenominator);
  if constexpr (kNumerator == 0)
    return x;
  else if constexpr (4 * kNumerator == kDenominator)
    return {x.im, negated(x.re)};
  else
    return x * Root{kRoot.re, kRoot.im};
}

// The size of the inner butterflies of a radix: coprime to the rest if possible, and the radix itself if it is prime.
RL_ANYWHERE constexpr int inner_radix(int radix) {
  int prime = 2;
  while (radix % prime != 0) ++prime;
  int power = prime;
  while (radix / power % prime == 0) power *= prime;
  return power < radix ? power : radix % 4 == 0 ? 4 : prime;
}

// The terms j and kRadix - j share their cosines and sines.
template <int kRadix, class Real>
RL_FN void odd_prime_butterfly(Complex<Real> (&x)[kRadix]) {
  constexpr int kHalf = kRadix / 2;
  const Complex<Real> first = x[0];
  Complex<Real> sums[kHalf];
  Complex<Real> differences[kHalf];
  unrolled<kHalf>([&](auto j) {
    sums[j] = x[j + 1] + x[kRadix - 1 - j];
    differences[j] = x[j + 1] - x[kRadix - 1 - j];
    x[0] = x[0] + sums[j];
  });
  unrolled<kHalf>([&](auto k) {
    Complex<Real> even = first;
    Complex<Real> odd;
    unrolled<kHalf>([&](auto j) {
      constexpr Root kRoot = constant_root((decltype(j)::value + 1) * (decltype(k)::value + 1), kRadix);
      even = {fma(sums[j].re, kRoot.re, even.re), fma(sums[j].im, kRoot.re, even.im)};
      if constexpr (decltype(j)::value == 0)
        odd = differences[j] * kRoot.im;
      else
        odd = {fma(differences[j].re, kRoot.im, odd.re), fma(differences[j].im, kRoot.im, odd.im)};
    });
    x[k + 1] = {even.re - odd.im, even.im + odd.re};
    x[kRadix - 1 - k] = {even.re + odd.im, even.im - odd.re};
  });
}

// The forward transform of kRadix points.
template <int kRadix, class Real>
RL_FN void butterfly(Complex<Real> (&x)[kRadix]) {
  constexpr int kInner = inner_radix(kRadix);
  constexpr int kOuter = kRadix / kInner;
  if constexpr (kRadix == 2) {
    const Complex<Real> difference = x[0] - x[1];
    x[0] = x[0] + x[1];
    x[1] = difference;
  } else if constexpr (kRadix == 4) {
    const Complex<Real> even_sum = x[0] + x[2];
    const Complex<Real> even = x[0] - x[2];
    const Complex<Real> odd_sum = x[1] + x[3];
    const Complex<Real> odd = x[1] - x[3];
    x[0] = even_sum + odd_sum;
    x[1] = {even.re + odd.im, even.im - odd.re};
    x[2] = even_sum - odd_sum;
    x[3] = {even.re - odd.im, even.im + odd.re};
  } else if constexpr (kOuter == 1) {
    odd_prime_butterfly(x);
  } else {
    // Coprime factors need no twiddles (Good and Thomas).
    constexpr bool kCoprime = std::gcd(kInner, kOuter) == 1;
    Complex<Real> rows[kInner][kOuter];
    unrolled<kOuter>([&](auto b) {
      Complex<Real> column[kInner];
      unrolled<kInner>([&](auto a) { column[a] = x[(kOuter * a + (kCoprime ? kInner : 1) * b) % kRadix]; });
      butterfly(column);
      unrolled<kInner>([&](auto a) {
        rows[a][b] = turned<(kCoprime ? 0 : decltype(a)::value * decltype(b)::value), kRadix>(column[a]);
      });
    });
    unrolled<kInner>([&](auto a) { butterfly(rows[a]); });
    unrolled<kRadix>([&](auto k) { x[k] = rows[k % kInner][kCoprime ? k % kOuter : k / kInner]; });
  }
}

// One set of a table that append_twiddles() made.
template <int kRadix, bool kSparse>
struct alignas(16) Twiddles {
  Root stored[twiddle_slots(kRadix, kSparse)];

  template <class Real>
  RL_FN void apply(Complex<Real> (&x)[kRadix]) const {
    unrolled<kRadix - 1>([&](auto before) {
      constexpr int kPower = decltype(before)::value + 1;
      constexpr int kLow = kPower % kSparseBase;
      constexpr int kHighSlot = kSparseBase - 2 + kPower / kSparseBase;
      if constexpr (!kSparse || kPower < kSparseBase)
        x[kPower] = x[kPower] * stored[kPower - 1];
      else if constexpr (kLow == 0)
        x[kPower] = x[kPower] * stored[kHighSlot];
      else
        x[kPower] = x[kPower] * (stored[kHighSlot] * stored[kLow - 1]);
    });
  }
};

// The middle of a convolution, between two butterflies. `spectrum` is this butterfly's. Rader's point 0 is given to the
// first butterfly of a line: it gains the sum of all others, and is added to each of them.
template <int kRadix, class Real>
RL_FN void convolve(Complex<Real> (&x)[kRadix], const Root* spectrum, int butterflies, bool has_point_zero,
                    Complex<Real>& point_zero) {
  const Complex<Real> sum = x[0];
  unrolled<kRadix>([&](auto r) { x[r] = x[r] * spectrum[r * butterflies]; });
  if (!has_point_zero) return;
  x[0] = x[0] + point_zero;
  point_zero = point_zero + sum;
}

// Turns the frequencies k and length - k of a real signal's pairs into twice those of the signal, given tangle_of(k).
// With that factor's conjugate it is the way back.
template <class Real, class Factor>
RL_FN void untangle(Complex<Real>& low, Complex<Real>& high, const Complex<Factor>& tangle) {
  const Complex<Real> even{low.re + high.re, low.im - high.im};
  const Complex<Real> odd = Complex<Real>{low.re - high.re, low.im + high.im} * tangle;
  low = even + odd;
  high = {even.re - odd.re, odd.im - even.im};
}

// The frequency 0 or n / 2 of a real signal.
template <class Real>
RL_FN Complex<Real> as_edge(const Complex<Real>& x, float edge) {
  return {x.re * edge, 0.f};
}

}  // namespace rl::fourier
