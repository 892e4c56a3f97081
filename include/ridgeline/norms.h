/* Normalisation. Weights, biases and their gradients may have any float dtype; other tensors have the input's.
 * A backward call recomputes the statistics from the input, so a forward call saves nothing. */
#ifndef RIDGELINE_NORMS_H
#define RIDGELINE_NORMS_H

#include "ridgeline/core.h"

/* output = input * rsqrt(mean(input^2) + eps) * (weight + weight_offset), over the last `normalized_rank` dimensions.
 * A null weight leaves out the last factor. `round_before_weight` rounds to the input's dtype before that factor. */
RL_API rl_status rl_rms_norm(const rl_context* context, const rl_tensor* input, const rl_tensor* weight,
                             int32_t normalized_rank, float eps, float weight_offset, bool round_before_weight,
                             const rl_tensor* output);

/* sum = input + residual, rounded to their dtype; output = rms_norm(sum) over the last dimension. */
RL_API rl_status rl_add_rms_norm(const rl_context* context, const rl_tensor* input, const rl_tensor* residual,
                                 const rl_tensor* weight, float eps, float weight_offset, bool round_before_weight,
                                 const rl_tensor* output, const rl_tensor* sum);

/* The backward pass of both. For add_rms_norm, `input` is the sum, `sum_grad` is added to `input_grad`, and that is
 * the gradient of both addends. `sum_grad`, `weight` and `weight_grad` may be null. */
RL_API rl_status rl_rms_norm_backward(const rl_context* context, const rl_tensor* output_grad,
                                      const rl_tensor* sum_grad, const rl_tensor* input, const rl_tensor* weight,
                                      int32_t normalized_rank, float eps, float weight_offset,
                                      const rl_tensor* input_grad, const rl_tensor* weight_grad);

/* output = (input - mean) * rsqrt(variance + eps) * weight + bias. `weight` and `bias` may be null. */
RL_API rl_status rl_layer_norm(const rl_context* context, const rl_tensor* input, const rl_tensor* weight,
                               const rl_tensor* bias, int32_t normalized_rank, float eps, const rl_tensor* output);

/* `weight`, `weight_grad` and `bias_grad` may be null. */
RL_API rl_status rl_layer_norm_backward(const rl_context* context, const rl_tensor* output_grad, const rl_tensor* input,
                                        const rl_tensor* weight, int32_t normalized_rank, float eps,
                                        const rl_tensor* input_grad, const rl_tensor* weight_grad,
                                        const rl_tensor* bias_grad);

#endif
