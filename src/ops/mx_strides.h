// Where the floats of an MX call lie. All distances are in elements.
#pragma once

#include <cstdlib>

#include "ops/mx_blocks.h"

namespace rl::mx {

// Adjacent dimensions of a tensor, counted as one in row-major order. They are merged, and the last comes first.
struct Dims {
  int rank = 1;
  int64_t strides[RL_MAX_RANK] = {1};
  int64_t sizes[RL_MAX_RANK] = {1};
  Divisor divisors[RL_MAX_RANK - 2];

  Dims() = default;
  Dims(const Tensor& tensor, int begin, int end) {
    for (int dim = end - 1; dim >= begin; --dim) {
      if (tensor.size(dim) == 1) continue;
      if (sizes[0] == 1) strides[0] = tensor.stride(dim);
      if (tensor.stride(dim) != strides[rank - 1] * sizes[rank - 1]) {
        divisors[rank - 1] = Divisor(sizes[rank - 1]);
        strides[rank] = tensor.stride(dim);
        sizes[rank++] = 1;
      }
      sizes[rank - 1] *= tensor.size(dim);
    }
  }

  RL_ANYWHERE int64_t offset(int64_t index) const {
    if (rank == 1) return index * strides[0];
    int64_t offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int dim = 0; dim + 1 < rank; ++dim) {
      const int64_t rest = divisors[dim].divide(index);
      offset += (index - rest * sizes[dim]) * strides[dim];
      index = rest;
    }
    return offset + index * strides[rank - 1];
  }
};

// A tensor that is not empty, as the [outer, length, inner] of its Blocks.
template <class T>
struct Strided {
  T* data;
  int64_t step;  // along `length`
  bool dense;    // each [length, inner] is packed
  bool packed;   // and so is the whole
  Dims outer;
  Dims inner;

  // Also makes one run of all slabs, where that moves nothing on either side.
  Strided(const Tensor& tensor, int axis, Blocks& blocks)
      : data(static_cast<T*>(tensor.data)),
        step(blocks.length > 1 ? tensor.stride(axis) : blocks.inner),
        outer(tensor, 0, axis),
        inner(tensor, axis + 1, tensor.rank) {
    const bool continuous = blocks.outer == 1 || (outer.rank == 1 && outer.strides[0] == blocks.length * step);
    dense = step == blocks.inner && inner.rank == 1 && inner.strides[0] == 1;
    packed = dense && continuous;
    if (continuous) blocks.join_outer();
    if (blocks.outer == 1) outer = {};
  }

  RL_ANYWHERE T* start(int64_t p) const { return data + outer.offset(p); }

  // Whether adjacent outer indices are closer in memory than the elements of a block of the last axis.
  bool outer_is_closest() const {
    return inner.sizes[0] == 1 && outer.sizes[0] > 1 && std::abs(outer.strides[0]) < std::abs(step);
  }
};

}  // namespace rl::mx
