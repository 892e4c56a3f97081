// A CSR matrix times a dense one, and the gradients of both.
#pragma once

#include "core/checks.h"
#include "math/segments.h"
#include "ops/copy.h"
#include "ridgeline/sparse.h"

namespace rl {
namespace csr {

// Checks the operands, `result` being the product or its gradient, and describes the product.
Segments product(auto& device, const Tensor& pointers, const Tensor& columns, const Tensor& values, const Tensor& dense,
                 const Tensor& result) {
  check_index_dtype(pointers);
  check_index_dtype(columns);
  check_float(values);
  check_float(dense);
  check_same_dtype(result, dense);
  require(pointers.rank == 1 && !pointers.empty(), "crow_indices has shape ", pointers.sizes(),
          ", but must be [M + 1]");
  require(columns.rank == 1, "col_indices has shape ", columns.sizes(), ", but must be a vector");
  check_shape(values, columns.sizes());
  require(dense.rank == 1 || dense.rank == 2, "dense has shape ", dense.sizes(), ", but must be [K, N] or [K]");
  const int64_t rows = pointers.size(0) - 1;
  const int64_t entries = columns.size(0);
  check_shape(result, dense.narrow(0, 0, rows).sizes());
  if (entries > 0 && (rows == 0 || dense.size(0) == 0))
    fail(RL_ERROR_INDEX, "col_indices has ", entries, " entries, but the matrix is ", rows, " by ", dense.size(0));
  const RowPointers row_pointers{Vector::of(pointers), rows};
  check_pointers_ahead(device, row_pointers, entries);
  check_indices_ahead(device, columns, dense.size(0));
  return {.entries = entries,
          .width = dense.rank == 2 ? dense.size(1) : 1,
          .dtype = dense.dtype,
          .pointers = row_pointers,
          .keys = {},
          .filled_rows = rows,
          .columns = Vector::of(columns),
          .dense_rows = dense.size(0),
          .weights = Vector::of(values),
          .scale = 1,
          .dense = DenseMatrix::of(dense),
          .base = nullptr,
          .out = DenseMatrix::of(result)};
}

// Gathering from a column-major matrix wastes most of each cache line. It is packed first if that takes little room.
DenseMatrix for_gathering(auto& device, const Tensor& dense, int64_t entries) {
  constexpr int64_t kBytesPerEntry = 64;
  const bool is_spread = dense.rank == 2 && dense.size(1) > 1 && std::abs(dense.stride(1)) > 1 && !dense.empty();
  const bool repays = dense.size(0) < entries && dense.numel() * size_of(dense.dtype) / kBytesPerEntry <= entries;
  return DenseMatrix::of(Staged(device, dense, !(is_spread && repays)).read(device));
}

// Runs over the entries or the rows, whichever are more. `pairs` may be null.
template <class Index>
struct ListEntries {
  Segments matrix;
  Index* rows;
  Pairs<Index> pairs;

  RL_FN void operator()(int64_t i, auto guard) const {
    if (i < matrix.pointers.rows) matrix.pointers.check(i, matrix.entries, guard);
    if (i >= matrix.entries) return;
    rows[i] = matrix.pointers.row_of(i);
    if (pairs.keys == nullptr) return;
    const int64_t column = matrix.columns[i];
    pairs.keys[i] = guard.admit(column, matrix.dense_rows, Checked::kColumn) ? column : 0;
    pairs.places[i] = i;
  }
};

// Replaces each place with the row of that entry, and fetches its value.
template <class Index>
struct FollowPlaces {
  Index* places;
  const Index* rows;
  Vector values;
  Vector sorted_values;

  RL_FN void operator()(int64_t i, auto /*guard*/) const {
    const int64_t place = places[i];
    places[i] = rows[place];
    if (values.dtype == RL_FLOAT32) {
      *reinterpret_cast<uint32_t*>(sorted_values.at(i)) = *reinterpret_cast<const uint32_t*>(values.at(place));
    } else {
      *reinterpret_cast<uint16_t*>(sorted_values.at(i)) = *reinterpret_cast<const uint16_t*>(values.at(place));
    }
  }
};

// The transpose is the entries in the order of their columns.
template <class Index>
void multiply_transposed(auto& device, const Segments& matrix, const Index* rows, Pairs<Index> by_column,
                         const Tensor& result) {
  const Pairs<Index> sorted = sort_by_key(device, by_column, matrix.entries, matrix.dense_rows);
  const size_t entries = matrix.entries;
  Segments transposed = matrix;
  transposed.pointers = {};
  transposed.keys = Vector::of_indices(sorted.keys);
  transposed.filled_rows = matrix.dense_rows;
  transposed.columns = Vector::of_indices(sorted.places);
  transposed.dense_rows = matrix.pointers.rows;
  transposed.weights = Vector::of(device.temporary(matrix.weights.dtype, {&entries, 1}));
  transposed.dense = matrix.out;
  transposed.out = DenseMatrix::of(result);
  for_each(device, matrix.entries, FollowPlaces<Index>{sorted.places, rows, matrix.weights, transposed.weights});
  sum_segments(device, transposed);
}

}  // namespace csr

void spmm(auto& device, Tensor pointers, Tensor columns, Tensor values, Tensor dense, Tensor out) {
  check_tensors({pointers.required("crow_indices"), columns.required("col_indices"), values.required("values"),
                 dense.required("dense")},
                {out.required("out")});
  for (const Tensor* input : {&values, &dense}) check_disjoint(out, *input);
  Segments product = csr::product(device, pointers, columns, values, dense, out);
  product.dense = csr::for_gathering(device, dense, product.entries);
  sum_segments(device, product);
}

void spmm_backward(auto& device, Tensor grad, Tensor pointers, Tensor columns, Tensor values, Tensor dense,
                   Tensor values_grad, Tensor dense_grad) {
  check_tensors({grad.required("grad"), pointers.required("crow_indices"), columns.required("col_indices"),
                 values.required("values"), dense.required("dense")},
                {values_grad.optional("values_grad"), dense_grad.optional("dense_grad")});
  for (const Tensor* output : {&values_grad, &dense_grad})
    for (const Tensor* input : {&grad, &values, &dense}) check_disjoint(*output, *input);
  check_like(values_grad, values);
  check_like(dense_grad, dense);
  Segments matrix = csr::product(device, pointers, columns, values, dense, grad);
  matrix.out = csr::for_gathering(device, grad, matrix.entries);
  if (values_grad) matrix.dense = csr::for_gathering(device, dense, matrix.entries);
  const int64_t places = std::max(matrix.entries, matrix.pointers.rows);
  with_index_type(std::max(places, matrix.dense_rows), [&]<class Index>() {
    Index* rows = device.template allocate<Index>(matrix.entries);
    const Pairs<Index> by_column = allocate_pairs<Index>(device, dense_grad ? matrix.entries : 0);
    for_each(device, places, csr::ListEntries<Index>{matrix, rows, by_column});
    if (values_grad)
      sample_products(device, {matrix.entries, matrix.width, matrix.dtype, Vector::of_indices(rows), matrix.columns,
                               matrix.dense_rows, matrix.out, matrix.dense, Vector::of(values_grad)});
    if (dense_grad) csr::multiply_transposed(device, matrix, rows, by_column, dense_grad);
  });
}

}  // namespace rl
