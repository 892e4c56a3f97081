// scatter_add and index_add, which is a scatter whose index is broadcast. Their gradients are gathers.
#pragma once

#include <cmath>

#include "core/checks.h"
#include "ops/scatter_steps.h"
#include "ridgeline/sparse.h"

namespace rl {
namespace scattering {

inline Tensor at_least_vector(const Tensor& tensor) { return tensor.rank == 0 ? tensor.unsqueeze(0) : tensor; }

// The operands of either operator, with one rank. `index` broadcasts to `items`, and `table` is no smaller off `dim`.
struct Operands {
  Tensor table;
  Tensor index;
  Tensor items;
  int dim;
  double alpha;
  Checked checked;
};

inline Operands of_scatter_add(const Tensor& table, const Tensor& index, const Tensor& items, int dim) {
  check_index_dtype(index);
  check_same_dtype(items, table);
  Operands given{at_least_vector(table), at_least_vector(index), at_least_vector(items), check_dim(dim, table), 1,
                 Checked::kScatterIndex};
  if (index.empty()) {
    given.items = given.index;
    return given;
  }
  for (const Tensor* other : {&given.table, &given.items}) {
    require(given.index.rank == other->rank, "index of shape ", index.sizes(), " must have the rank of ", other->name,
            " of shape ", other->sizes());
    for (int d = 0; d < other->rank; ++d)
      require(given.index.size(d) <= other->size(d) || (other == &given.table && d == given.dim), "index of shape ",
              index.sizes(), " is larger than ", other->name, " of shape ", other->sizes(), " in dimension ", d);
  }
  std::copy_n(given.index.shape, given.index.rank, given.items.shape);
  return given;
}

inline Operands of_index_add(const Tensor& table, const Tensor& index, const Tensor& items, int dim, double alpha) {
  check_index_dtype(index);
  check_same_dtype(items, table);
  dim = check_dim(dim, table);
  if (index.rank > 1) fail(RL_ERROR_INDEX, "index has shape ", index.sizes(), ", but must be a vector");
  require(is_float(table.dtype) || (alpha == std::trunc(alpha) && std::abs(alpha) <= 0x1p53), "alpha is ", alpha,
          ", but for ", name_of(table.dtype), " data it must be a whole number of at most 2^53");
  Tensor expected = at_least_vector(table);
  expected.shape[dim] = index.numel();
  check_shape(at_least_vector(items), expected.sizes());
  return {
      at_least_vector(table), at_least_vector(index).placed_at(dim, expected.rank), at_least_vector(items), dim, alpha,
      Checked::kAddIndex};
}

void check_targets(auto& device, const Operands& given) {
  const int64_t targets = given.table.size(given.dim);
  if (targets == 0)
    fail(RL_ERROR_INDEX, "any index is out of range for ", given.table.name, " of shape ", given.table.sizes());
  check_indices_ahead(device, given.index, targets);
}

inline ScatterLines lines_of(const Operands& given) {
  Tensor table = given.table;
  std::copy_n(given.items.shape, table.rank, table.shape);
  table.strides[given.dim] = 0;
  const OperandSource sources[] = {
      {given.items, Role::kIn, 0}, {given.index, Role::kIn, 0}, {table, Role::kOut, given.table.stride(given.dim)}};
  Operand operands[3];
  return {.layout = plan_layout(given.dim, 1, sources, operands),
          .items = operands[0],
          .index = operands[1],
          .table = operands[2],
          .targets = given.table.size(given.dim),
          .alpha = static_cast<float>(given.alpha),
          .integer_alpha = is_float(table.dtype) ? 0 : static_cast<int64_t>(given.alpha),
          .checked = given.checked};
}

Tensor apart_from(auto& device, const Tensor& operand, const Tensor& out) {
  if (operand.data != out.data) return operand;
  const Tensor apart = device.temporary(operand.dtype, operand.sizes());
  copy_bits(device, operand, apart);
  return apart;
}

void add(auto& device, Operands given, const Tensor& out, bool deterministic) {
  const Tensor input = given.table;
  require(is_float(input.dtype) || is_index(input.dtype), "input has dtype ", name_of(input.dtype),
          ", but must be float32, float16, bfloat16, int32 or int64");
  if (given.items.empty()) {
    if (input.data != out.data && !out.empty()) copy_bits(device, input, at_least_vector(out));
    return;
  }
  check_targets(device, given);
  given.table = at_least_vector(out);
  given.index = apart_from(device, given.index, out);
  given.items = apart_from(device, given.items, out);
  Scatter plan{lines_of(given), input, given.table, input.bytes()};
  for (int d = 0; d < input.rank; ++d) {
    const bool is_covered = d == given.dim || given.items.size(d) == input.size(d);
    if (!is_covered || (input.size(d) > 1 && input.stride(d) != given.table.stride(d))) start_in_place(device, plan);
  }
  scatter(device, plan, deterministic);
}

void pull_back(auto& device, const Operands& given) {
  check_float(given.table);
  if (given.items.empty()) return;
  check_disjoint(given.items, given.table);
  check_targets(device, given);
  gather(device, lines_of(given));
}

}  // namespace scattering

void scatter_add(auto& device, Tensor input, Tensor index, Tensor src, int32_t dim, bool deterministic, Tensor out) {
  check_tensors({input.required("input"), index.required("index"), src.required("src")}, {out.required("out")});
  check_like(out, input);
  scattering::add(device, scattering::of_scatter_add(input, index, src, dim), out, deterministic);
}

void scatter_add_backward(auto& device, Tensor grad, Tensor index, int32_t dim, Tensor src_grad) {
  check_tensors({grad.required("grad"), index.required("index")}, {src_grad.required("src_grad")});
  check_shape(src_grad, index.sizes());
  scattering::pull_back(device, scattering::of_scatter_add(grad, index, src_grad, dim));
}

void index_add(auto& device, Tensor input, Tensor index, Tensor source, int32_t dim, double alpha, bool deterministic,
               Tensor out) {
  check_tensors({input.required("input"), index.required("index"), source.required("source")}, {out.required("out")});
  check_like(out, input);
  scattering::add(device, scattering::of_index_add(input, index, source, dim, alpha), out, deterministic);
}

void index_add_backward(auto& device, Tensor grad, Tensor index, int32_t dim, double alpha, Tensor source_grad) {
  check_tensors({grad.required("grad"), index.required("index")}, {source_grad.required("source_grad")});
  scattering::pull_back(device, scattering::of_index_add(grad, index, source_grad, dim, alpha));
}

}  // namespace rl
