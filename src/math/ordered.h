// Rows whose order matters, of floats or integers: the work that scans and selections hand to a back end.
#pragma once

#include <algorithm>
#include <bit>
#include <type_traits>

#include "core/error.h"
#include "core/layout.h"

namespace rl {

inline void check_orderable(const Tensor& tensor) {
  require(is_float(tensor.dtype) || is_index(tensor.dtype), tensor.name, " has dtype ", name_of(tensor.dtype),
          ", but must be float32, float16, bfloat16, int32 or int64");
}

// Calls body<T>() with the storage type of a float dtype, int32 or int64.
void with_orderable_type(rl_dtype dtype, auto&& body) {
  if (dtype == RL_INT32) return body.template operator()<int32_t>();
  if (dtype == RL_INT64) return body.template operator()<int64_t>();
  with_float_type(dtype, body);
}

RL_ANYWHERE std::byte* row_start(const Layout& layout, const Operand& operand, int64_t row) {
  std::byte* start = operand.data;
  layout.locate(row, [&](int dim, int64_t index) { start += index * operand.strides[dim]; });
  return start;
}

constexpr int floor_log2(int64_t n) { return static_cast<int>(std::bit_width(static_cast<uint64_t>(n))) - 1; }
constexpr int ceil_log2(int64_t n) { return floor_log2(n - 1) + 1; }

// A reversed scan is a forward one with negative strides.
struct Scan {
  Layout layout;
  Operand input;
  Operand output;
  bool exclusive;
};

// Short stretches are summed in Sum, which is float or uint64_t. This carries their totals along a row.
template <class Sum>
using Carry = std::conditional_t<std::is_same_v<Sum, float>, double, Sum>;

// Of a selection's results. In each, equal values come in the order of their indices.
enum class Order : uint8_t { kByIndex, kBestFirst, kEither };

// Each row is cut into `parts`, and each part's best k go to the outputs, one part after another.
struct Selection {
  Layout layout;
  Operand input;
  Operand values;
  Operand indices;
  const int64_t* origins;  // if not null, the index to report for each element of each row
  int64_t k;
  int64_t parts;
  bool largest;
  Order order;

  RL_ANYWHERE int64_t origin(int64_t row, int64_t column) const {
    return origins == nullptr ? column : origins[row * layout.width() + column];
  }
};

// What orders elements of type T.
template <class T>
using UnsignedKey = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// The best k elements lie in the k groups whose own best are best. So a selection ranks groups of adjacent elements,
// splits the k that win, and repeats until groups are single elements. The data's values do not change that work.
// Sizes of groups are given as powers of two.
struct Descent {
  int first = 0;     // of the first round
  int step = 0;      // from one round to the next
  int smallest = 0;  // of a group of several elements

  // No round has more than `room` groups, which must be at least k << smallest.
  static Descent plan(int64_t length, int64_t k, int64_t room, int smallest) {
    const int most = floor_log2(room / k);
    const int balanced = std::clamp(ceil_log2(length / k) / 2, smallest, most);
    const int first = std::max(balanced, ceil_log2(ceil_div(length, room)));
    return {first, std::min(first, most), smallest};
  }

  RL_ANYWHERE int after(int size) const { return size <= step ? 0 : size - step < smallest ? smallest : size - step; }
  int64_t most_groups(int64_t length, int64_t k) const {
    return std::max(ceil_div(length, int64_t{1} << first), k << step);
  }
};

// The gradient of a selection: `k` elements of each row go to the columns that `indices` names.
struct Placement {
  Layout layout;
  Operand from;
  Operand indices;
  Operand to;
  int64_t k;
  int64_t width;
};

}  // namespace rl
