// The CPU's schedules for MX. quantize.cpp instantiates them for the three float types.
#pragma once

#include "cpu/row.h"
#include "math/program.h"
#include "ops/mx_strides.h"

namespace rl::cpu {

template <class T>
void quantize_blocks(Device& device, const mx::Codec& codec, const mx::Blocks& blocks,
                     const mx::Strided<const T>& input);

template <class T>
void dequantize_blocks(Device& device, const mx::Codec& codec, const mx::Blocks& blocks, const mx::Strided<T>& output);

template <class T>
void find_tensor_scale(Device& device, const Plan<In<T>>& plan, float* tensor_scale);

inline void clear_bytes(Device& /*device*/, uint8_t* bytes, int64_t count) { std::fill_n(bytes, count, 0); }

// Part of one row of a sink, from the start of a block.
template <class T>
void quantize_piece(const mx::Sink& sink, int64_t counter, std::span<const T> piece);

template <class T>
void store_mx(auto& row, const mx::Sink& sink, Ref<Counter> counter, auto f, auto... values) {
  quantize_piece(sink, reinterpret_cast<intptr_t>(counter.data), row.template stage<T>(f, values...));
}

void run_rows_into_sink(Device& device, const auto& program, const auto& plan) { run_rows(device, program, plan); }

// The map engine would cut the rows of a transposed operand inside a block.
void run_map_into_sink(Device& device, const auto& program, const auto& plan) {
  run_plan(device, program, plan, plan.layout.across);
}

}  // namespace rl::cpu
