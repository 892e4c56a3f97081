// A tensor argument, and the views that can be made of it without touching its memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <optional>
#include <span>

#include "core/dtype.h"

namespace rl {

struct Shape : std::span<const size_t> {
  using span::span;
  explicit Shape(std::span<const size_t> sizes) : span(sizes) {}
  Shape last(int count) const { return Shape(span::last(count)); }
  bool operator==(const Shape& other) const;
};

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

// The bytes from a tensor's lowest address to its highest.
struct Extent {
  const std::byte* first;
  const std::byte* end;
};

// An optional argument that was left out is false, and so is every view of it.
struct Tensor : rl_tensor {
  const char* name = "";
  bool present = false;

  Tensor() : rl_tensor{} {}
  explicit Tensor(const rl_tensor* view) : rl_tensor(view != nullptr ? *view : rl_tensor{}), present(view != nullptr) {}
  static Tensor packed(void* data, rl_dtype dtype, rl_device device, Shape shape);

  explicit operator bool() const { return present; }

  // These two give the argument its name in messages, and check that the view is well formed.
  const Tensor* required(const char* argument);
  const Tensor* optional(const char* argument);

  // Here and below, a negative `dim` counts from the end.
  int64_t size(int dim) const { return static_cast<int64_t>(shape[wrap(dim)]); }
  int64_t stride(int dim) const { return strides[wrap(dim)]; }
  Shape sizes() const { return {shape, static_cast<size_t>(rank)}; }
  int64_t numel() const;
  bool empty() const { return numel() == 0; }
  std::byte* bytes() const { return static_cast<std::byte*>(data); }
  Extent extent() const;

  Tensor narrow(int dim, int64_t start, int64_t length) const;
  Tensor select(int dim, int64_t index) const;
  Tensor transpose(int dim, int other) const;
  // Adds a dimension of size 1, which becomes dimension `dim`.
  Tensor unsqueeze(int dim) const;
  // Of a vector: the view that broadcasts along dimension `dim` of a tensor of rank `full_rank`.
  Tensor placed_at(int dim, int full_rank) const;
  // Merges the last `count` dimensions into one, if the strides allow it.
  std::optional<Tensor> flatten_last(int count) const;

 private:
  int wrap(int dim) const { return dim < 0 ? dim + rank : dim; }
};

}  // namespace rl
