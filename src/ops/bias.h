// A bias along one dimension, with an activation after it.
#pragma once

#include <cstdlib>

#include "core/checks.h"
#include "math/activations.h"
#include "ridgeline/activations.h"

namespace rl {

struct BiasAdd {
  rl_activation activation;

  RL_FN void operator()(auto& row, auto input, auto bias, auto output) const {
    const auto formula = [&](auto x, auto b) { return activate(activation, x + b); };
    row.store(output, formula, row.load(input), row.load(bias, 0.f));
  }
};

// A last operand receives the bias's gradient, summed before any rounding, over all rows or along each.
struct BiasAddBackward {
  rl_activation activation;

  RL_FN void operator()(auto& row, auto output_grad, auto input, auto bias, auto input_grad, auto... sums) const {
    const auto formula = [&](auto g, auto x, auto b) { return g * activate_with_slope(activation, x + b)[1]; };
    const auto gradient = row.derive(formula, row.load(output_grad), row.load(input), row.load(bias, 0.f));
    (add_up(row, sums, gradient), ...);
    row.store(input_grad, Same{}, gradient);
  }

  RL_FN void add_up(auto& row, Ref<ColumnSum> sums, const auto& terms) const { row.accumulate(sums, Same{}, terms); }
  RL_FN void add_up(auto& row, Ref<PerRow> sums, const auto& terms) const { row.set(sums, row.sum(Same{}, terms)); }
};

struct SumColumns {
  RL_FN void operator()(auto& row, auto input, auto sums) const { row.accumulate(sums, Same{}, row.load(input)); }
};

struct SumRows {
  static constexpr bool kSinglePass = true;

  RL_FN void operator()(auto& row, auto input, auto sums) const { row.set(sums, row.sum(Same{}, row.load(input))); }
};

// Returns the dimension counted from the front.
inline int check_bias(const Tensor& input, int dim, rl_activation activation, Tensors biases) {
  check_float(input);
  require(input.rank > 0, input.name, " has shape [], but needs a dimension for the bias");
  require(activation >= RL_IDENTITY && activation <= RL_GELU_TANH, "activation ", activation, " is unknown");
  dim = check_dim(dim, input);
  for (const Tensor* bias : biases) check_parameter(*bias, {input.shape + dim, 1});
  return dim;
}

// The view in which the dimensions after `dim` are one, if they are long rows that lie closer in memory than `dim`.
inline std::optional<Tensor> as_planes(const Tensor& tensor, int dim) {
  constexpr int64_t kLongRow = 64;
  if (dim + 1 == tensor.rank) return std::nullopt;
  std::optional<Tensor> planes = tensor.flatten_last(tensor.rank - 1 - dim);
  if (!planes || planes->size(-1) < kLongRow || std::abs(planes->stride(-1)) > std::abs(tensor.stride(dim))) return {};
  return planes;
}

// One float for each of the rows of `planes`.
Tensor plane_sums(auto& device, const Tensor& planes) {
  return device.temporary(RL_FLOAT32, planes.narrow(-1, 0, 1).sizes());
}

// Sums `terms` over all dimensions but `dim`.
void sum_columns(auto& device, const Tensor& terms, int dim, const Tensor& sums) {
  with_float_type(terms.dtype, [&]<class T>() {
    run_rows(device, SumColumns{}, along(dim, In<T>{terms}, ColumnSum{sums.placed_at(dim, terms.rank)}));
  });
}

// The same, in two steps if the terms lie in planes.
void sum_to_vector(auto& device, const Tensor& terms, int dim, const Tensor& sums) {
  const auto planes = as_planes(terms, dim);
  if (!planes) return sum_columns(device, terms, dim, sums);
  const Tensor partial = plane_sums(device, *planes);
  with_float_type(terms.dtype,
                  [&]<class T>() { run_rows(device, SumRows{}, along(-1, In<T>{*planes}, PerRow{partial})); });
  sum_columns(device, partial, dim, sums);
}

void bias_add(auto& device, Tensor input, Tensor bias, int32_t dim, rl_activation activation, Tensor output) {
  check_tensors({input.required("input"), bias.required("bias")}, {output.required("output")});
  dim = check_bias(input, dim, activation, {&bias});
  check_like(output, input);
  const Tensor placed = bias.placed_at(dim, input.rank);
  with_float_type(input.dtype, [&]<class T>() {
    run_map(device, BiasAdd{activation}, elementwise(In<T>{input}, AnyIn{placed}, Out<T>{output}));
  });
}

void bias_add_backward(auto& device, Tensor output_grad, Tensor input, Tensor bias, int32_t dim,
                       rl_activation activation, Tensor input_grad, Tensor bias_grad) {
  check_tensors({output_grad.required("output_grad"), input.optional("input"), bias.optional("bias")},
                {input_grad.optional("input_grad"), bias_grad.optional("bias_grad")});
  dim = check_bias(output_grad, dim, activation, {&bias, &bias_grad});
  const bool activated = activation != RL_IDENTITY;
  for (const Tensor* tensor : {&input, &input_grad})
    require(tensor->present == activated, tensor->name, activated ? " must not be null" : " must be null",
            " with activation ", activation);
  require(activated || !bias, "bias must be null with activation ", activation);
  check_like(input, output_grad);
  check_like(input_grad, output_grad);

  if (!activated) {
    if (bias_grad) sum_to_vector(device, output_grad, dim, bias_grad);
    return;
  }
  const BiasAddBackward program{activation};
  const Tensor placed = bias.placed_at(dim, input.rank);
  const auto g = as_planes(output_grad, dim);
  const auto x = as_planes(input, dim);
  const auto dx = as_planes(input_grad, dim);
  with_float_type(input.dtype, [&]<class T>() {
    if (!bias_grad) {
      run_map(device, program, elementwise(In<T>{output_grad}, In<T>{input}, AnyIn{placed}, Out<T>{input_grad}));
    } else if (g && x && dx) {
      const Tensor partial = plane_sums(device, *x);
      run_rows(device, program,
               along(-1, In<T>{*g}, In<T>{*x}, AnyIn{bias.placed_at(dim, x->rank)}, Out<T>{*dx}, PerRow{partial}));
      sum_columns(device, partial, dim, bias_grad);
    } else {
      run_rows(device, program,
               along(dim, In<T>{output_grad}, In<T>{input}, AnyIn{placed}, Out<T>{input_grad},
                     ColumnSum{bias_grad.placed_at(dim, input.rank)}));
    }
  });
}

}  // namespace rl
