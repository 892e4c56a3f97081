// The products of a tile of attention. Each result has the pitch of `b`, and is made across that whole pitch,
// which is a number of vectors.
#pragma once

#include "cpu/tiles.h"

namespace rl::cpu::attention {

inline Factors transposed(Factors a) { return {a.data, a.inner_step, a.row_step}; }

// to = scale * a . b
void write_product(Factors a, int rows, int inner, Panel<float> b, float scale, float* to);

// to = to * (a factor for each column, or 1) + a . b
void add_product(Factors a, int rows, int inner, Panel<float> b, float* to, const float* factors = nullptr);

}  // namespace rl::cpu::attention
