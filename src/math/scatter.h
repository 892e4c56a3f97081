// A scatter or a gather as the engines of every back end see it.
//
//   scatter(device, Scatter, deterministic)  table[index] = base[index] + the sum of alpha * items
//   gather(device, ScatterLines)             items = alpha * table[index]
#pragma once

#include "core/layout.h"
#include "math/segments.h"

namespace rl {

// Independent lines, which are the rows of `layout`. Each has as many items as indices, and a table of `targets`.
struct ScatterLines {
  struct Offsets {
    int64_t items;
    int64_t index;
    int64_t table;
  };

  Layout layout;
  Operand items;
  Operand index;
  Operand table;  // its targets are lookup_stride apart
  int64_t targets;
  float alpha;
  int64_t integer_alpha;
  Checked checked;

  RL_ANYWHERE int64_t count() const { return layout.rows; }
  RL_ANYWHERE int64_t entries() const { return layout.width(); }

  // How many successive lines have the same indices, and so are the columns of whole rows.
  int64_t width() const { return index.strides[1] == 0 ? layout.sizes[1] : 1; }
  bool has_dense_rows() const {
    return width() > 1 && items.strides[1] == size_of(items.dtype) && table.strides[1] == size_of(table.dtype);
  }
  // Has a bit set wherever the offset of such a row may have one.
  int64_t row_offset_bits() const {
    int64_t bits = items.strides[0] | table.lookup_stride;
    for (int dim = width() > 1 ? 2 : 1; dim < layout.rank; ++dim) bits |= items.strides[dim] | table.strides[dim];
    return bits;
  }
  // Whether successive lines are closer in memory than successive entries.
  bool across() const { return layout.across || entries() == 1; }

  RL_ANYWHERE Offsets locate(int64_t line) const {
    Offsets at{};
    layout.locate(line, [&](int dim, int64_t i) {
      at = {at.items + i * items.strides[dim], at.index + i * index.strides[dim], at.table + i * table.strides[dim]};
    });
    return at;
  }

  template <class Sum>
  RL_FN Sum scaled(Sum item) const {
    if constexpr (std::is_integral_v<Sum>)
      return static_cast<Sum>(integer_alpha) * item;
    else
      return item * alpha;
  }
};

struct Scatter {
  ScatterLines lines;
  const Tensor& input;
  const Tensor& out;
  // Where the table's values are before the call, with its strides. Only an engine that writes every target may read
  // them from here; any other first calls start_in_place().
  const std::byte* base;

  // A buffer or a pass with an element for each target would not be linear in the indices.
  bool has_sparse_indices() const {
    constexpr int kTargetsPerEntry = 4;
    return lines.targets > kTargetsPerEntry * lines.entries();
  }
};

// Halves add up in floats. Integers wrap around.
template <class T>
using SumOf =
    typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>, std::type_identity<float>>::type;

void with_summed_type(rl_dtype dtype, auto&& body) {
  if (dtype == RL_INT32) return body.template operator()<int32_t>();
  if (dtype == RL_INT64) return body.template operator()<long long>();
  with_float_type(dtype, body);
}

}  // namespace rl
