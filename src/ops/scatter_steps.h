// Steps of a scatter that the back ends share.
#pragma once

#include "math/scatter.h"
#include "ops/copy.h"

namespace rl {

// Integers travel as the floats that have their bits.
void copy_bits(auto& device, Tensor from, Tensor to) {
  if (is_float(to.dtype)) return copy(device, from, to);
  const bool is_wide = to.dtype == RL_INT64;
  from.dtype = to.dtype = RL_FLOAT32;
  if (!is_wide) return copy(device, from, to);
  int dense = -1;
  for (int dim = 0; dim < to.rank; ++dim) {
    if (from.strides[dim] == 1 && to.strides[dim] == 1 && to.shape[dim] > 1) dense = dim;
    from.strides[dim] *= 2;
    to.strides[dim] *= 2;
  }
  if (dense >= 0) {
    from.shape[dense] = to.shape[dense] *= 2;
    from.strides[dense] = to.strides[dense] = 1;
  } else {
    copy(device, from, to);
    from.data = from.bytes() + sizeof(float);
    to.data = to.bytes() + sizeof(float);
  }
  copy(device, from, to);
}

void start_in_place(auto& device, Scatter& scatter) {
  if (scatter.base != scatter.out.bytes()) copy_bits(device, scatter.input, scatter.out);
  scatter.base = scatter.out.bytes();
}

// Here `width` lines with the same indices count as one line of whole rows.
struct RowLines {
  ScatterLines lines;
  int64_t width;
  Divisor by_entries;
};

template <class Index>
struct KeyByTarget {
  RowLines rows;
  Pairs<Index> pairs;

  RL_FN void operator()(int64_t i, auto guard) const {
    const ScatterLines& lines = rows.lines;
    const int64_t line = rows.by_entries.divide(i);
    const int64_t at = lines.locate(line * rows.width).index + (i - line * lines.entries()) * lines.index.strides[0];
    const int64_t target = load_index(lines.index.data + at, lines.index.dtype);
    pairs.keys[i] = line * lines.targets + (guard.admit(target, lines.targets, lines.checked) ? target : 0);
    pairs.places[i] = i;
  }
};

// The rows of several lines are not evenly spaced, so they are named by their offsets.
template <class Index>
struct FindOffsets {
  RowLines rows;
  Pairs<Index> sorted;
  Pairs<int64_t> offsets;
  int unit_bits;

  RL_FN void operator()(int64_t i, auto /*guard*/) const {
    const ScatterLines& lines = rows.lines;
    const int64_t place = sorted.places[i];
    const int64_t line = rows.by_entries.divide(place);
    const ScatterLines::Offsets at = lines.locate(line * rows.width);
    offsets.keys[i] = (at.table + (sorted.keys[i] - line * lines.targets) * lines.table.lookup_stride) >> unit_bits;
    offsets.places[i] = (at.items + (place - line * lines.entries()) * lines.items.strides[0]) >> unit_bits;
  }
};

// The sum of the first line of rows, but for which entries belong to which target.
inline Segments as_segments(const Scatter& scatter) {
  const ScatterLines& lines = scatter.lines;
  const int64_t width = lines.width();
  const auto column_stride = [&](const Operand& of) { return width > 1 ? of.strides[1] : size_of(of.dtype); };
  return {.entries = lines.count() / width * lines.entries(),
          .width = width,
          .dtype = lines.table.dtype,
          .pointers = {},
          .keys = {},
          .filled_rows = scatter.base == lines.table.data ? 0 : lines.targets,
          .columns = {},
          .dense_rows = 0,
          .weights = {},
          .scale = lines.alpha,
          .dense = {lines.items.data, lines.items.strides[0], column_stride(lines.items)},
          .base = scatter.base,
          .out = {lines.table.data, lines.table.lookup_stride, column_stride(lines.table)}};
}

// Sorts the entries by target and sums each target's in order, with no atomics and no buffer of sums. For floats.
void scatter_sorted(auto& device, Scatter& scatter) {
  const ScatterLines& lines = scatter.lines;
  const RowLines rows{lines, lines.width(), Divisor(lines.entries())};
  const int64_t count = lines.count() / rows.width;
  if (count > 1 || scatter.has_sparse_indices()) start_in_place(device, scatter);
  Segments sum = as_segments(scatter);
  device.log("sorted, ", sum.entries, " rows of ", sum.width);
  with_index_type(std::max(sum.entries, count * lines.targets), [&]<class Index>() {
    const Pairs<Index> pairs = allocate_pairs<Index>(device, sum.entries);
    for_each(device, sum.entries, KeyByTarget<Index>{rows, pairs});
    const Pairs<Index> sorted = sort_by_key(device, pairs, sum.entries, count * lines.targets);
    sum.keys = Vector::of_indices(sorted.keys);
    sum.columns = Vector::of_indices(sorted.places);
    if (count == 1) return;
    const Pairs<int64_t> offsets = allocate_pairs<int64_t>(device, sum.entries);
    // The largest unit shows the engine how well the rows are aligned.
    const int unit_bits = std::countr_zero<uint64_t>(lines.row_offset_bits() | 16);
    for_each(device, sum.entries, FindOffsets<Index>{rows, sorted, offsets, unit_bits});
    sum.keys = Vector::of_indices(offsets.keys);
    sum.columns = Vector::of_indices(offsets.places);
    sum.dense.row_stride = sum.out.row_stride = 1 << unit_bits;
  });
  sum_segments(device, sum);
}

}  // namespace rl
