// Argument checks. Each passes a tensor that was left out, and names the argument and its value when it fails.
#pragma once

#include <initializer_list>
#include <optional>

#include "core/error.h"
#include "core/tensor.h"

namespace rl {

using Tensors = std::initializer_list<const Tensor*>;

// Comes first in every operator. All are on one device, and an output shares memory only by being an input exactly.
void check_tensors(Tensors inputs, Tensors outputs);

// For outputs that may not even be an input exactly.
void check_disjoint(const Tensor& output, const Tensor& other);

void check_float(const Tensor& tensor);
void check_index_dtype(const Tensor& tensor);
void check_dtype(const Tensor& tensor, rl_dtype dtype);
void check_same_dtype(const Tensor& tensor, const Tensor& model);
void check_shape(const Tensor& tensor, Shape shape);

// The shape and the dtype of `model`.
void check_like(const Tensor& tensor, const Tensor& model);

// A weight, a bias or a gradient of one: any float dtype, and this shape.
void check_parameter(const Tensor& tensor, Shape shape);

// `result` has the shape that `a` and `b` broadcast to.
void check_broadcast(const Tensor& a, const Tensor& b, const Tensor& result);

// Returns the dimension counted from the front. As in PyTorch, a tensor of rank 0 has the dimensions 0 and -1.
int check_dim(int dim, const Tensor& tensor, const char* argument = "dim");

// Reads the indices if they are on the CPU. On a GPU, the kernel that uses them checks them.
void check_indices(const Tensor& indices, int64_t limit, std::optional<int64_t> ignored = std::nullopt);

}  // namespace rl
