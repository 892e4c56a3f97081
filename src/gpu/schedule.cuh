// Picks the kernel and its shape from a plan's sizes, strides and alignment.
#pragma once

#include <span>

#include "core/layout.h"
#include "gpu/device.cuh"

namespace rl::gpu {

// Whether Access::kAligned can move every operand.
bool is_aligned(const Layout& layout, std::span<const Operand> operands, int pack);

// If Access::kTiled can move every operand, makes each `pack` rows one, and returns true.
bool make_tiled(Layout& layout, std::span<Operand> operands, int pack);

// x adjacent rows, y lanes and z pieces of rows, for threads that hold `depth` packs of a row.
dim3 map_block(const Layout& layout, int pack, int depth, bool tiled);

struct RowsNeeds {
  int pack;
  bool single_pass;
  bool sums_columns;
};

struct RowsSchedule {
  int depth;  // packs of a thread
  bool streamed;
  int team;  // threads of a row
  dim3 block;
  int cluster;
};

// The depth and the team follow from the width alone, which keeps a row's bits the same in any batch.
RowsSchedule schedule_rows(const Layout& layout, RowsNeeds needs, const Properties& properties);

}  // namespace rl::gpu
