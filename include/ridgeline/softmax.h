/* Softmax along one dimension; a negative `dim` counts from the end. The output has the input's dtype or float32. */
#ifndef RIDGELINE_SOFTMAX_H
#define RIDGELINE_SOFTMAX_H

#include "ridgeline/core.h"

RL_API rl_status rl_softmax(const rl_context* context, const rl_tensor* input, int32_t dim, const rl_tensor* output);

/* `output_grad` has the output's dtype and `input_grad` the input's. */
RL_API rl_status rl_softmax_backward(const rl_context* context, const rl_tensor* output_grad, const rl_tensor* output,
                                     int32_t dim, const rl_tensor* input_grad);

RL_API rl_status rl_log_softmax(const rl_context* context, const rl_tensor* input, int32_t dim,
                                const rl_tensor* output);

RL_API rl_status rl_log_softmax_backward(const rl_context* context, const rl_tensor* output_grad,
                                         const rl_tensor* output, int32_t dim, const rl_tensor* input_grad);

#endif
