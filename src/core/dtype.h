// Element types, and the switch from a run-time dtype to a compile-time one.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "ridgeline/core.h"

namespace rl {

// Storage only: each back end converts with its own instructions.
struct f16 {
  uint16_t bits;
};
struct bf16 {
  uint16_t bits;
};

constexpr bool is_dtype(rl_dtype dtype) { return dtype >= RL_FLOAT32 && dtype <= RL_COMPLEX64; }
constexpr bool is_float(rl_dtype dtype) { return dtype == RL_FLOAT32 || dtype == RL_FLOAT16 || dtype == RL_BFLOAT16; }
constexpr bool is_index(rl_dtype dtype) { return dtype == RL_INT32 || dtype == RL_INT64; }

constexpr int size_of(rl_dtype dtype) {
  constexpr int kSizes[] = {4, 2, 2, 4, 8, 1, 8};
  return kSizes[dtype];
}

constexpr const char* name_of(rl_dtype dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "int32", "int64", "uint8", "complex64"};
  return kNames[dtype];
}

// Calls body<T>() with the storage type of a float dtype.
void with_float_type(rl_dtype dtype, auto&& body) {
  if (dtype == RL_BFLOAT16) return body.template operator()<bf16>();
  if (dtype == RL_FLOAT16) return body.template operator()<f16>();
  body.template operator()<float>();
}

RL_ANYWHERE int64_t load_index(const void* from, rl_dtype dtype) {
  return dtype == RL_INT64 ? *static_cast<const int64_t*>(from) : *static_cast<const int32_t*>(from);
}

}  // namespace rl
