// Copies, and the view of several trailing dimensions as one row that may need them.
#pragma once

#include "core/tensor.h"
#include "math/program.h"

namespace rl {

struct Copy {
  RL_FN void operator()(auto& row, auto from, auto to) const { row.store(to, Same{}, row.load(from)); }
};

// Between tensors of one float dtype. Each back end instantiates it once, in ops/copy.
template <class Device>
void copy(Device& device, const Tensor& from, const Tensor& to) {
  with_float_type(to.dtype, [&]<class T>() { run_map(device, Copy{}, elementwise(In<T>{from}, Out<T>{to})); });
}

// An input with its last `count` dimensions as one. It is a packed copy only if the strides do not merge.
Tensor read_as_rows(auto& device, const Tensor& input, int count) {
  if (const auto merged = input.flatten_last(count)) return *merged;
  const Tensor packed = device.temporary(input.dtype, input.sizes());
  copy(device, input, packed);
  return read_as_rows(device, packed, count);
}

// The same for an output: write to rows(), then call finish().
class WrittenAsRows {
 public:
  WrittenAsRows(auto& device, const Tensor& output, int count) : output_(output), count_(count) {
    if (!output.flatten_last(count)) packed_ = device.temporary(output.dtype, output.sizes());
  }

  Tensor rows() const { return (packed_ ? packed_ : output_).flatten_last(count_).value_or(Tensor()); }

  void finish(auto& device) const {
    if (packed_) copy(device, packed_, output_);
  }

 private:
  const Tensor& output_;
  int count_;
  Tensor packed_;
};

}  // namespace rl
