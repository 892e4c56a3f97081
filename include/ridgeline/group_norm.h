/* GroupNorm of an input [N, C, ...]. Weights, biases and their gradients have shape [C] and any float dtype, and may be
 * null. Contiguous and channels-last tensors are used where they lie; other layouts may be copied to scratch memory. */
#ifndef RIDGELINE_GROUP_NORM_H
#define RIDGELINE_GROUP_NORM_H

#include "ridgeline/core.h"

/* output = activation((input - mean) * rsqrt(variance + eps) * weight + bias), where the mean and the variance are
 * those of a sample's C / num_groups adjacent channels. `activation` is RL_IDENTITY or RL_SILU.
 * `statistics` is null, or contiguous float32 [N, num_groups, 3]. Unless the input is empty, it receives for each group
 * (pivot, scale, shift), with which (input - pivot) * scale + shift is the standardised input. */
RL_API rl_status rl_group_norm(const rl_context* context, const rl_tensor* input, const rl_tensor* weight,
                               const rl_tensor* bias, int64_t num_groups, float eps, rl_activation activation,
                               const rl_tensor* output, const rl_tensor* statistics);

/* `statistics` is what the forward call wrote. `bias` matters only with an activation. */
RL_API rl_status rl_group_norm_backward(const rl_context* context, const rl_tensor* output_grad, const rl_tensor* input,
                                        const rl_tensor* weight, const rl_tensor* bias, const rl_tensor* statistics,
                                        int64_t num_groups, rl_activation activation, const rl_tensor* input_grad,
                                        const rl_tensor* weight_grad, const rl_tensor* bias_grad);

#endif
