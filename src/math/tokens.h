// The contract between operators that work on several rows of a token at once and the engines of every back end.
//
//   run_tokens(device, program, tokens, width)  calls program(team, token), and program.scalars(token) if there is one
//   run_scalars(device, program, tokens)        calls only the latter
//   project(device, Projection, Normalize, Mixing)  returns whether it has also done the Mixing, which it may leave
//   project_backward(device, Projection, Pullback)  returns the PartialSums of the gradient of fn * weight
//   column_multiple(device)                     rows start at, and are padded with zeros to, multiples of this
//   clear(device, data, bytes)
//
// One thread runs scalars(). A team is the threads that share a token's columns:
//
//   team.each(f)                 calls f(at) for each group of columns; at.read(row) and at.write(lanes, row) take
//   typed
//                                pointers, and at.read_any(row, dtype) and at.write_any(lanes, row, dtype) untyped ones
//   team.dots(Count<k>, f, sink) calls f(at, add) likewise, where add(index, a, b) adds the products of two Lanes to
//   one
//                                of k sums; then calls sink(index, total) once for each
//
// A program that calls dots() has a member kSums. The order of its sums depends on the width alone.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/integers.h"
#include "math/lanes.h"

namespace rl {

constexpr int kMaxStreams = 8;
constexpr int kMaxOutputs = 80;

// A view of [tokens, rows, columns], with steps in bytes. The data of an absent one is null.
struct TokenView {
  std::byte* data = nullptr;
  int64_t token_step = 0;
  int64_t row_step = 0;
  int64_t column_step = 0;

  RL_ANYWHERE explicit operator bool() const { return data != nullptr; }
  template <class T = void>
  RL_ANYWHERE T* row(int64_t token, int64_t index = 0) const {
    return reinterpret_cast<T*>(data + token * token_step + index * row_step);
  }
  RL_ANYWHERE float& at(int64_t token, int64_t index, int64_t column) const {
    return *reinterpret_cast<float*>(row<std::byte>(token, index) + column * column_step);
  }
  RL_ANYWHERE float& at(int64_t token, int64_t column) const { return at(token, 0, column); }
};

// An index for a read that is only wanted below `count`. Reads without a branch around them are in flight together.
RL_FN int clamped(int index, int count) { return index < count ? index : count - 1; }

template <int kCount>
struct Count {};

template <class Program>
concept HasScalars = requires(Program program) {
  program.scalars(int64_t{});
};
template <class Program>
concept HasSums = Program::kSums;

// The operands of (x . (fn * weight)^T) * rsqrt(mean(x^2) + eps).
struct Projection {
  TokenView residual;  // [tokens, streams, width]
  TokenView fn;        // [outputs, streams, width]
  TokenView weight;    // [1, streams, width], or absent
  rl_dtype dtype;
  rl_dtype weight_dtype;
  int64_t tokens;
  int64_t width;  // padded
  int streams;
  int outputs;
  float share;  // 1 / K
};

// Writes one result from a token's sums. The column after the last output holds the norm's factor.
struct Normalize {
  TokenView saved;
  TokenView output;
  int outputs;
  float share;
  float eps;

  RL_FN float factor_of(float squares) const { return inverse_sqrt(squares * share + eps); }

  RL_FN void operator()(int64_t token, int column, float sum, float squares) const {
    const float factor = factor_of(squares);
    if (saved) saved.at(token, column) = column < outputs ? sum * factor : factor;
    if (output && column < outputs) output.at(token, column) = sum * factor;
  }
};

RL_FN float logistic(float z) { return 1 / (1 + expf(-z)); }

// output = the sum, in order and by fma, of each stream times gate(fma(the projection's output of that index, scale,
// base)).
struct Mixing {
  TokenView scale;
  TokenView base;
  TokenView output;  // [tokens, 1, width], or absent
  float eps;

  RL_FN float gate(float logit) const { return logistic(logit) + eps; }
};

// residual_grad = (factors . fn) * weight + pull * x + gate[stream] * mixed_grad. Each token has a row of `table`.
struct Pullback {
  static constexpr int kGates = 0;
  static constexpr int kPull = kMaxStreams;
  static constexpr int kFactors = 16;  // padded with zeros to a multiple of 8

  float* table;
  int pitch;
  TokenView mixed_grad;  // [tokens, 1, width], or absent
  TokenView residual_grad;
  bool needs_sums;  // of factors^T . x over the tokens

  RL_ANYWHERE float* of(int64_t token) const { return table + token * pitch; }
};

// Packed [parts, outputs, streams, width].
struct PartialSums {
  float* data;
  int64_t parts;
};

}  // namespace rl
