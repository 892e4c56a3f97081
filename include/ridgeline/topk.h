/* The k largest or smallest elements along one dimension; a negative `dim` counts from the end. */
#ifndef RIDGELINE_TOPK_H
#define RIDGELINE_TOPK_H

#include "ridgeline/core.h"

/* `input` has a float dtype, int32 or int64. `values` (of that dtype) and `indices` (int64) have its shape with k along
 * `dim`, and may not overlap it. NaN is the largest value, and of equal values the lower index wins. The results are
 * best first if `sorted`, and else in the order of their indices. */
RL_API rl_status rl_topk(const rl_context* context, const rl_tensor* input, int64_t k, int32_t dim, bool largest,
                         bool sorted, const rl_tensor* values, const rl_tensor* indices);

/* `input_grad` becomes `values_grad` at `indices`, which are distinct along `dim`, and zero elsewhere. */
RL_API rl_status rl_topk_backward(const rl_context* context, const rl_tensor* values_grad, const rl_tensor* indices,
                                  int32_t dim, const rl_tensor* input_grad);

#endif
