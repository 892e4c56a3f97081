/* Prefix sums along one dimension; a negative `dim` counts from the end. */
#ifndef RIDGELINE_SCAN_H
#define RIDGELINE_SCAN_H

#include "ridgeline/core.h"

/* output[i] is the sum of input[0] to input[i]; if `reverse`, of input[i] to the last. `exclusive` leaves input[i] out.
 * Both tensors have float dtypes, or both have integer ones (int32, int64), whose sums wrap; the two may differ.
 * The input's gradient is the same call on the output's gradient, with `reverse` negated. */
RL_API rl_status rl_cumsum(const rl_context* context, const rl_tensor* input, int32_t dim, bool exclusive, bool reverse,
                           const rl_tensor* output);

#endif
