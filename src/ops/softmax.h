// Softmax and its logarithm.
#pragma once

#include "core/checks.h"
#include "math/lanes.h"
#include "math/program.h"
#include "ridgeline/softmax.h"

namespace rl {

struct Softmax {
  static constexpr bool kAnyStatistics = true;

  bool logarithm;

  RL_FN void operator()(auto& row, auto input, auto output) const {
    const auto x = row.load(input);
    const auto e = row.exp_sum(x);
    const auto peak = e.peak;
    const auto factor = logarithm ? logf(e.total) : inverse(e.total);
    const auto formula = [&](auto x, auto term) { return logarithm ? x - peak - factor : term * factor; };
    row.store(output, formula, x, e.terms);
  }
};

struct SoftmaxBackward {
  static constexpr bool kAnyStatistics = true;

  bool logarithm;

  RL_FN void operator()(auto& row, auto output_grad, auto output, auto input_grad) const {
    const auto g = row.load(output_grad);
    const auto y = row.load(output);
    const auto total = row.sum([&](auto g, auto y) { return logarithm ? g : g * y; }, g, y);
    const auto formula = [&](auto g, auto y) { return logarithm ? fma(exp(y), 0.f - total, g) : (g - total) * y; };
    row.store(input_grad, formula, g, y);
  }
};

// Calls body<Input, Output>(), where the output has the input's type or is float.
void with_softmax_types(const Tensor& input, const Tensor& output, auto body) {
  check_float(input);
  check_shape(output, input.sizes());
  if (output.dtype != RL_FLOAT32) check_same_dtype(output, input);
  with_float_type(input.dtype, [&]<class T>() {
    if (output.dtype == RL_FLOAT32) return body.template operator()<T, float>();
    body.template operator()<T, T>();
  });
}

void softmax_forward(auto& device, bool logarithm, Tensor& input, int dim, Tensor& output) {
  check_tensors({input.required("input")}, {output.required("output")});
  dim = check_dim(dim, input);
  with_softmax_types(input, output, [&]<class Input, class Output>() {
    run_rows(device, Softmax{logarithm}, along(dim, In<Input>{input}, Out<Output>{output}));
  });
}

void softmax_gradient(auto& device, bool logarithm, Tensor& output_grad, Tensor& output, int dim, Tensor& input_grad) {
  check_tensors({output_grad.required("output_grad"), output.required("output")}, {input_grad.required("input_grad")});
  check_like(output_grad, output);
  dim = check_dim(dim, output);
  with_softmax_types(input_grad, output, [&]<class Input, class Output>() {
    run_rows(device, SoftmaxBackward{logarithm},
             along(dim, In<Output>{output_grad}, In<Output>{output}, Out<Input>{input_grad}));
  });
}

void softmax(auto& device, Tensor input, int32_t dim, Tensor output) {
  softmax_forward(device, false, input, dim, output);
}

void softmax_backward(auto& device, Tensor output_grad, Tensor output, int32_t dim, Tensor input_grad) {
  softmax_gradient(device, false, output_grad, output, dim, input_grad);
}

void log_softmax(auto& device, Tensor input, int32_t dim, Tensor output) {
  softmax_forward(device, true, input, dim, output);
}

void log_softmax_backward(auto& device, Tensor output_grad, Tensor output, int32_t dim, Tensor input_grad) {
  softmax_gradient(device, true, output_grad, output, dim, input_grad);
}

}  // namespace rl
