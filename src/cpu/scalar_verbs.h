// The verbs of math/program.h that touch single numbers of a row.
#pragma once

#include "cpu/lanes.h"

namespace rl::cpu {

struct ScalarVerbs {
  static bool leads() { return true; }
  static Lanes broadcast(float x) { return x; }
  static int64_t index(Ref<PerRow> indices) { return load_index(indices.data, indices.operand.dtype); }

  // check_indices has seen them all.
  static bool admit(int64_t /*index*/, int64_t /*limit*/, const char* /*label*/) { return true; }

  static float get(Ref<PerRow> number, float fallback) { return at(number, 0, fallback); }

  static void set(Ref<PerRow> number, float x) {
    if (number.operand.present()) write_any(x, number.data, number.operand.dtype, 0, 1);
  }

  template <class U>
  static float at(Ref<U> input, int64_t column, float fallback) {
    const Operand& operand = input.operand;
    if (!operand.present()) return fallback;
    const int64_t step = is_streamed(U::kRole) ? size_of(operand.dtype) : operand.strides[0];
    return number_at(input.data + column * step, operand.dtype);
  }

  static float number_at(const std::byte* from, rl_dtype dtype) {
    if (dtype == RL_FLOAT32) return *reinterpret_cast<const float*>(from);
    return first_lane(read_any(from, dtype, 0, 1));
  }
};

}  // namespace rl::cpu
