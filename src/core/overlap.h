// Whether views share memory.
#pragma once

#include "core/tensor.h"

namespace rl {

bool same_view(const Tensor& a, const Tensor& b);

// Exact for views that interleave, such as two halves of the same rows. True if that would take long to decide.
bool overlap(const Tensor& a, const Tensor& b);

// False if the dimensions nest: each one steps over all that the finer ones cover.
bool overlaps_itself(const Tensor& tensor);

}  // namespace rl
