// Tensors as TokenViews. Those whose strides do not allow that go through a packed copy in their own dtype.
#pragma once

#include <algorithm>
#include <optional>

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

// The view in which the last `inner` dimensions, 1 or 2, belong to a token, if the others merge.
inline std::optional<TokenView> token_view(const Tensor& tensor, int inner) {
  if (!tensor || tensor.empty()) return TokenView{};
  const auto step = [&](int dim) { return tensor.size(dim) == 1 ? 0 : tensor.stride(dim) * size_of(tensor.dtype); };
  TokenView view{tensor.bytes(), 0, inner == 2 ? step(-2) : 0, step(-1)};
  int64_t tokens = 1;
  for (int dim = tensor.rank - inner - 1; dim >= 0; --dim) {
    if (tokens == 1) view.token_step = step(dim);
    if (tensor.size(dim) != 1 && step(dim) != tokens * view.token_step) return std::nullopt;
    tokens *= tensor.size(dim);
  }
  return view;
}

class StagedTokens : public Staged {
 public:
  StagedTokens(const Staged& staged, int inner) : Staged(staged), inner_(inner) {}

  TokenView view() const { return token_view(tensor(), inner_).value_or(TokenView{}); }
  TokenView read(auto& device) const {
    Staged::read(device);
    return view();
  }

 private:
  int inner_;
};

// For access by single elements.
StagedTokens stage_scalars(auto& device, const Tensor& tensor, int inner = 1) {
  return {Staged(device, tensor, token_view(tensor, inner).has_value()), inner};
}

// For access by lanes, which needs dense rows that are aligned and padded.
StagedTokens stage_lanes(auto& device, const Tensor& tensor, int inner) {
  const int64_t multiple = column_multiple(device);
  const auto suits = [&](const TokenView& view) {
    const int64_t element = size_of(tensor.dtype);
    const int64_t bits = reinterpret_cast<intptr_t>(view.data) | view.token_step | view.row_step;
    return (tensor.size(-1) == 1 || view.column_step == element) && tensor.size(-1) % multiple == 0 &&
           bits % std::min<int64_t>(multiple * element, 16) == 0;
  };
  const std::optional<TokenView> view = token_view(tensor, inner);
  if (!tensor || tensor.empty() || (view && suits(*view))) return {Staged(device, tensor, true), inner};
  const int64_t width = tensor.size(-1);
  const Tensor padded = device.temporary(tensor.dtype, TokenShape(tensor, 1, {round_up(width, multiple)}));
  if (width % multiple != 0) clear(device, padded.data, padded.numel() * size_of(tensor.dtype));
  return {Staged(tensor, padded.narrow(-1, 0, width)), inner};
}

TokenView read_lanes(auto& device, const Tensor& tensor, int inner) {
  return stage_lanes(device, tensor, inner).read(device);
}

TokenView read_scalars(auto& device, const Tensor& tensor, int inner = 1) {
  return stage_scalars(device, tensor, inner).read(device);
}

}  // namespace rl
