// Tensors as TokenViews. Those whose strides do not allow that go through a packed copy in their own dtype.
#pragma once

#include <algorithm>

#include "core/checks.h"
#include "math/tokens.h"
#include "ops/copy.h"

namespace rl {

// The leading dimensions of one tensor, followed by some others.
class TokenShape {
 public:
  TokenShape(const Tensor& model, int dropped, std::initializer_list<int64_t> added) : rank_(model.rank - dropped) {
    std::copy_n(model.shape, rank_, sizes_);
    for (const int64_t size : added) sizes_[rank_++] = size;
  }
  operator Shape() const { return {sizes_, static_cast<size_t>(rank_)}; }

 private:
  size_t sizes_[RL_MAX_RANK];
  int rank_;
};

// The last dimension as [rows, columns].
inline Tensor split_last(const Tensor& tensor, int64_t rows, int64_t columns) {
  Tensor view = tensor.unsqueeze(-2);
  if (!view) return view;
  view.shape[view.rank - 2] = rows;
  view.strides[view.rank - 2] = columns * view.stride(-1);
  view.shape[view.rank - 1] = columns;
  return view;
}

enum class Access : uint8_t { kScalars, kLanes };

// The last `inner` dimensions, 1 or 2, belong to a token. Call finish() after writing to view().
class Staged {
 public:
  Staged(auto& device, const Tensor& tensor, int inner, Access access) : tensor_(tensor) {
    if (!tensor || tensor.empty()) return;
    const int64_t multiple = access == Access::kLanes ? column_multiple(device) : 1;
    if (merge(tensor, inner) && (access == Access::kScalars || is_aligned(multiple))) return;
    const int64_t width = tensor.size(-1);
    const Tensor padded = device.temporary(tensor.dtype, TokenShape(tensor, 1, {round_up(width, multiple)}));
    if (width % multiple != 0) clear(device, padded.data, padded.numel() * size_of(tensor.dtype));
    packed_ = padded.narrow(-1, 0, width);
    merge(packed_, inner);
  }

  const TokenView& view() const { return view_; }

  TokenView read(auto& device) const {
    if (packed_) copy(device, tensor_, packed_);
    return view_;
  }

  void finish(auto& device) const {
    if (packed_) copy(device, packed_, tensor_);
  }

 private:
  bool merge(const Tensor& tensor, int inner) {
    const auto step = [&](int dim) { return tensor.size(dim) == 1 ? 0 : tensor.stride(dim) * size_of(tensor.dtype); };
    view_ = {tensor.bytes(), 0, inner == 2 ? step(-2) : 0, step(-1)};
    int64_t tokens = 1;
    for (int dim = tensor.rank - inner - 1; dim >= 0; --dim) {
      if (tokens == 1) view_.token_step = step(dim);
      if (tensor.size(dim) != 1 && step(dim) != tokens * view_.token_step) return false;
      tokens *= tensor.size(dim);
    }
    return true;
  }

  bool is_aligned(int64_t multiple) const {
    const int64_t element = size_of(tensor_.dtype);
    const int64_t bits = reinterpret_cast<intptr_t>(view_.data) | view_.token_step | view_.row_step;
    return (tensor_.size(-1) == 1 || view_.column_step == element) && tensor_.size(-1) % multiple == 0 &&
           bits % std::min<int64_t>(multiple * element, 16) == 0;
  }

  Tensor tensor_;
  Tensor packed_;
  TokenView view_;
};

TokenView read_lanes(auto& device, const Tensor& tensor, int inner) {
  return Staged(device, tensor, inner, Access::kLanes).read(device);
}

TokenView read_scalars(auto& device, const Tensor& tensor, int inner = 1) {
  return Staged(device, tensor, inner, Access::kScalars).read(device);
}

}  // namespace rl
