// The CPU's schedule for map and rows: cuts a plan into blocks of dense rows, and shares them among threads.
#pragma once

#include <span>

#include "core/layout.h"
#include "cpu/device.h"
#include "math/program.h"

namespace rl::cpu {

constexpr int kMaxOperands = 10;  // and the first Scratch slot that is free for a Row

// In and Out operands are dense here, staged if they were not. A ColumnSum is a row of floats.
struct Block {
  const Operand* operands;
  std::byte* data[kMaxOperands];
  int64_t row_steps[kMaxOperands];
  int64_t rows;
  int64_t width;
  Scratch& scratch;

  template <class U>
  Ref<U> at(size_t operand, int64_t row) const {
    return {data[operand] + row * row_steps[operand], operands[operand]};
  }
};

struct Kernel {
  using Run = bool (*)(const void* program, const Block& block);  // false if the program stopped

  const void* program;
  bool whole_rows;
  Run run = nullptr;
  Run run_abreast = nullptr;  // for a block in which all rows are adjacent, and nothing is staged
};

void run_blocks(Device& device, const Layout& layout, std::span<const Operand> operands, Kernel kernel);

}  // namespace rl::cpu
