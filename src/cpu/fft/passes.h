// The forward transform of a tile that has a line in each lane.
#pragma once

#include "cpu/fft/points.h"

namespace rl::cpu {

const fourier::Style& fourier_style();

// Memory that will be needed soon. The passes prefetch a little with each butterfly, so that it arrives while they run.
struct Ahead {
  Extent input{};
  Extent output{};
};

// From the plan's point_slots to its frequency_slots.
void transform_tile(const fourier::TilePlan& plan, PointLanes* tile, Ahead ahead = {});

}  // namespace rl::cpu
