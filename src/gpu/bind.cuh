// Finds a row in each operand of a plan, and calls a program on it.
#pragma once

#include <utility>

#include "math/program.h"

namespace rl::gpu {

template <class... Uses>
class BoundRow {
 public:
  template <class Index>
  RL_FN BoundRow(const Plan<Uses...>& plan, Index row) : plan_(plan) {
    RL_UNROLL
    for (int i = 0; i < plan.kOperands; ++i) data_[i] = plan.operands[i].data;
    plan.layout.locate(row, [&](int dim, Index index) {
      RL_UNROLL
      for (int i = 0; i < Plan<Uses...>::kOperands; ++i) data_[i] += index * plan.operands[i].strides[dim];
    });
  }

  RL_FN void run(const auto& program, auto& row) const { run(program, row, std::index_sequence_for<Uses...>{}); }

 private:
  template <size_t... kIndex>
  RL_FN void run(const auto& program, auto& row, std::index_sequence<kIndex...>) const {
    program(row, Ref<Uses>{data_[kIndex], plan_.operands[kIndex]}...);
  }

  const Plan<Uses...>& plan_;
  std::byte* data_[sizeof...(Uses)];
};

}  // namespace rl::gpu
