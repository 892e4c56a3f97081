// The thread pool of callers that lend none.
#pragma once

#include "ridgeline/core.h"

namespace rl {

// The cores that this process may run on.
int default_thread_count();

// An rl_context::parallel_for that uses up to `count` threads. A caller that finds the pool busy works alone.
int default_parallel_for(void* user, int64_t count, rl_task task, void* state);

}  // namespace rl
