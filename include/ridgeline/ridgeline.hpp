// The C++20 API of Ridgeline. Each rl_name(context, ...) of the C headers is ridgeline::name([context,] ...) here: it
// takes a Tensor or std::nullopt for each rl_tensor, and throws ridgeline::Error instead of returning a status.
#ifndef RIDGELINE_RIDGELINE_HPP
#define RIDGELINE_RIDGELINE_HPP

#include <complex>
#include <initializer_list>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "ridgeline/ridgeline.h"

namespace ridgeline {

using Context = rl_context;

class Error : public std::runtime_error {
 public:
  Error(rl_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  rl_status status() const noexcept { return status_; }

 private:
  rl_status status_;
};

// Throws if a call of the C API on this thread has just failed.
inline void check(rl_status status) {
  if (status != RL_OK) throw Error(status, rl_last_error());
}

inline constexpr rl_device kCpu{RL_CPU, 0};
constexpr rl_device cuda(int32_t index = 0) { return {RL_CUDA, index}; }

// Specialise it to make a Tensor from a pointer to another type, such as __nv_bfloat16.
template <class T>
struct DtypeOf;
template <>
struct DtypeOf<float> : std::integral_constant<rl_dtype, RL_FLOAT32> {};
template <>
struct DtypeOf<int32_t> : std::integral_constant<rl_dtype, RL_INT32> {};
template <>
struct DtypeOf<int64_t> : std::integral_constant<rl_dtype, RL_INT64> {};
template <>
struct DtypeOf<uint8_t> : std::integral_constant<rl_dtype, RL_UINT8> {};
template <>
struct DtypeOf<std::complex<float>> : std::integral_constant<rl_dtype, RL_COMPLEX64> {};

// A parameter that takes a braced list as well as an array or a vector.
template <class T>
struct List : std::span<const T> {
  using std::span<const T>::span;
  List(const std::initializer_list<T>& items) : std::span<const T>(items.begin(), items.size()) {}
};

// A view of the caller's memory. Strides count elements; without them the view is packed in row-major order.
struct Tensor : rl_tensor {
  Tensor(rl_dtype type, const void* first, List<size_t> sizes, List<ptrdiff_t> steps = {})
      : rl_tensor{const_cast<void*>(first), type, kCpu, static_cast<int32_t>(sizes.size()), {}, {}} {
    if (sizes.size() > RL_MAX_RANK) refuse(sizes.size(), "the limit is", RL_MAX_RANK);
    if (!steps.empty() && steps.size() != sizes.size()) refuse(sizes.size(), "the count of strides is", steps.size());
    size_t packed = 1;
    for (size_t dim = sizes.size(); dim-- > 0; packed *= sizes[dim]) {
      shape[dim] = sizes[dim];
      strides[dim] = steps.empty() ? static_cast<ptrdiff_t>(packed) : steps[dim];
    }
  }

  template <class T>
  Tensor(const T* first, List<size_t> sizes, List<ptrdiff_t> steps = {})
      : Tensor(DtypeOf<T>::value, first, sizes, steps) {}

  // The same view, of memory that is on another device than the CPU. Nothing is copied.
  [[nodiscard]] Tensor on(rl_device where) const {
    Tensor view = *this;
    view.device = where;
    return view;
  }

 private:
  [[noreturn]] static void refuse(size_t rank, const std::string& reason, size_t number) {
    throw Error(RL_ERROR_ARGUMENT,
                "Tensor: the rank is " + std::to_string(rank) + ", but " + reason + " " + std::to_string(number));
  }
};

namespace detail {

template <class T>
using Parameter = std::conditional_t<std::is_same_v<T, const rl_tensor*>, const std::optional<Tensor>&, T>;

inline const rl_tensor* to_c(const std::optional<Tensor>& tensor) { return tensor ? &*tensor : nullptr; }
template <class T>
T to_c(const T& attribute) {
  return attribute;
}

template <class... Parameters>
struct Operator {
  rl_status (*function)(const rl_context*, Parameters...);

  void operator()(const Context& context, Parameter<Parameters>... arguments) const {
    check(function(&context, to_c(arguments)...));
  }
  void operator()(Parameter<Parameters>... arguments) const { check(function(nullptr, to_c(arguments)...)); }
};

template <class... Parameters>
Operator(rl_status (*)(const rl_context*, Parameters...)) -> Operator<Parameters...>;

}  // namespace detail

#define RL_OPERATOR(name) inline constexpr detail::Operator name{rl_##name};
#include "ridgeline/operators.def"
#undef RL_OPERATOR

}  // namespace ridgeline

#endif
