// Top-k and its gradient. A back end supplies count_parts, run_selection and run_placement.
#pragma once

#include "core/checks.h"
#include "math/ordered.h"
#include "ops/copy.h"
#include "ridgeline/topk.h"

namespace rl {

inline int64_t size_along(const Tensor& tensor, int dim) { return tensor.rank == 0 ? 1 : tensor.size(dim); }

// `chosen` has the shape of `whole`, with k along `dim`.
inline void check_chosen(const Tensor& chosen, const Tensor& whole, int dim, int64_t k) {
  const int64_t width = size_along(whole, dim);
  require(k >= 0 && k <= width, "k is ", k, ", but must be from 0 to ", width, ", the size of dimension ", dim, " of ",
          whole.name);
  check_shape(chosen, (whole.rank == 0 ? whole : whole.narrow(dim, 0, k)).sizes());
}

// Scratch memory for `width` elements of each of a layout's rows.
Operand packed_rows(auto& device, const Layout& layout, rl_dtype dtype, int64_t width) {
  Operand operand{};
  operand.dtype = dtype;
  operand.strides[0] = size_of(dtype);
  operand.strides[1] = size_of(dtype) * width;
  for (int dim = 2; dim < layout.rank; ++dim) operand.strides[dim] = operand.strides[dim - 1] * layout.sizes[dim - 1];
  operand.data = device.template allocate<std::byte>(layout.rows * operand.strides[1]);
  return operand;
}

// Rows too few to fill the device are cut into parts, whose winners then compete. Equal ones stay in the order of
// their indices, so ties fall as they would in the whole row.
void select_in_stages(auto& device, Selection selection) {
  for (int64_t parts; (parts = count_parts(device, selection)) > 1;) {
    const int64_t winners = parts * selection.k;
    Selection heats = selection;
    heats.parts = parts;
    if (selection.order == Order::kBestFirst) heats.order = Order::kEither;
    heats.values = packed_rows(device, selection.layout, selection.input.dtype, winners);
    heats.indices = packed_rows(device, selection.layout, RL_INT64, winners);
    run_selection(device, heats);
    selection.layout.sizes[0] = winners;
    selection.input = heats.values;
    selection.origins = reinterpret_cast<const int64_t*>(heats.indices.data);
  }
  run_selection(device, selection);
}

void topk(auto& device, Tensor input, int64_t k, int32_t dim, bool largest, bool sorted, Tensor values,
          Tensor indices) {
  check_tensors({input.required("input")}, {values.required("values"), indices.required("indices")});
  check_disjoint(values, input);
  check_disjoint(indices, input);
  check_orderable(input);
  check_same_dtype(values, input);
  check_dtype(indices, RL_INT64);
  dim = check_dim(dim, input);
  check_chosen(values, input, dim, k);
  check_shape(indices, values.sizes());
  if (values.empty()) return;

  // The last source gives the layout its width.
  const OperandSource sources[] = {{values, Role::kOut, 0}, {indices, Role::kOut, 0}, {input, Role::kIn, 0}};
  Operand operands[3];
  const Layout layout = plan_layout(dim, 1, sources, operands);
  const int64_t count = size_along(values, dim);  // as in PyTorch, a scalar is kept even if k is 0
  const Order order = sorted ? Order::kBestFirst : Order::kByIndex;
  select_in_stages(device, {layout, operands[2], operands[0], operands[1], nullptr, count, 1, largest, order});
}

void fill_with_zeros(auto& device, const Tensor& tensor) {
  const Extent extent = tensor.extent();
  const int64_t bytes = tensor.numel() * size_of(tensor.dtype);
  if (tensor.device.type != RL_CPU && extent.end - extent.first == bytes)  // on the CPU, a copy has more threads
    return clear(device, const_cast<std::byte*>(extent.first), bytes);
  Tensor zero = tensor;
  zero.data = device.template allocate<float>(1);
  std::fill_n(zero.strides, zero.rank, 0);
  clear(device, zero.data, sizeof(float));
  copy(device, zero, tensor);
}

void topk_backward(auto& device, Tensor values_grad, Tensor indices, int32_t dim, Tensor input_grad) {
  check_tensors({values_grad.required("values_grad"), indices.required("indices")},
                {input_grad.required("input_grad")});
  check_disjoint(input_grad, values_grad);
  check_float(values_grad);
  check_same_dtype(input_grad, values_grad);
  check_dtype(indices, RL_INT64);
  dim = check_dim(dim, values_grad);
  require(input_grad.rank == values_grad.rank, "input_grad has rank ", input_grad.rank, ", but values_grad has ",
          values_grad.rank);
  const int64_t k = size_along(values_grad, dim);
  const int64_t width = size_along(input_grad, dim);
  check_chosen(values_grad, input_grad, dim, k);
  check_shape(indices, values_grad.sizes());
  check_indices(indices, width);
  if (input_grad.empty()) return;

  fill_with_zeros(device, input_grad);
  if (k == 0) return;
  const OperandSource sources[] = {{values_grad, Role::kIn, 0}, {indices, Role::kIn, 0}, {input_grad, Role::kOut, 0}};
  Operand operands[3];
  const Layout layout = plan_layout(dim, 1, sources, operands);
  run_placement(device, Placement{layout, operands[0], operands[1], operands[2], k, width});
}

}  // namespace rl
