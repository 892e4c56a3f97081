// Groups the entries of a scatter by target, several times faster than a sort. The order within a group changes from
// run to run.
#pragma once

#include "gpu/sparse/engines.cuh"

namespace rl::gpu {

// For for_each. Unlike a memset, a kernel lets the next one start early.
template <class T>
struct Clear {
  T* data;
  RL_FN void operator()(int64_t i, Guard /*guard*/) const { data[i] = 0; }
};

// One line of rows, with no more targets than a counter for each can be afforded for.
bool can_group(const Scatter& plan);

// Sets the keys and the columns.
void group_by_target(Device& device, const ScatterLines& lines, Segments& sum);

}  // namespace rl::gpu
