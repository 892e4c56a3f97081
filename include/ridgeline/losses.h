/* Losses. */
#ifndef RIDGELINE_LOSSES_H
#define RIDGELINE_LOSSES_H

#include "ridgeline/core.h"

typedef int32_t rl_reduction;
enum { RL_REDUCE_NONE = 0, RL_REDUCE_MEAN = 1, RL_REDUCE_SUM = 2 };

/* The cross-entropy of logits [C] or [N, C, ...] against int64 or int32 class indices [] or [N, ...].
 * `weight` is [C] or null. A `softcap` above zero first turns a logit x into softcap * tanh(x / softcap).
 * `loss` has any float dtype, and the target's shape for RL_REDUCE_NONE, else rank 0.
 * If `input_grad` is not null, the same pass over the logits fills it with the gradient for a `loss_grad` of 1. */
RL_API rl_status rl_cross_entropy(const rl_context* context, const rl_tensor* input, const rl_tensor* target,
                                  const rl_tensor* weight, int64_t ignore_index, rl_reduction reduction,
                                  float label_smoothing, float softcap, const rl_tensor* loss,
                                  const rl_tensor* input_grad);

/* `loss_grad` has the loss's shape. `prefilled` says that `input_grad` holds what rl_cross_entropy put there: if
 * the loss is reduced and `loss_grad` is 1, it is then left alone, which is decided on the device. */
RL_API rl_status rl_cross_entropy_backward(const rl_context* context, const rl_tensor* loss_grad,
                                           const rl_tensor* input, const rl_tensor* target, const rl_tensor* weight,
                                           int64_t ignore_index, rl_reduction reduction, float label_smoothing,
                                           float softcap, bool prefilled, const rl_tensor* input_grad);

#endif
