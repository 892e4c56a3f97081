/* Activations, plain and gated. The tensors of a call share one float dtype, except a bias and its gradient.
 * `tanh_form` picks GELU's tanh approximation instead of the erf form. */
#ifndef RIDGELINE_ACTIVATIONS_H
#define RIDGELINE_ACTIVATIONS_H

#include "ridgeline/core.h"

/* output = input * sigmoid(input) */
RL_API rl_status rl_silu(const rl_context* context, const rl_tensor* input, const rl_tensor* output);

RL_API rl_status rl_silu_backward(const rl_context* context, const rl_tensor* output_grad, const rl_tensor* input,
                                  const rl_tensor* input_grad);

RL_API rl_status rl_gelu(const rl_context* context, const rl_tensor* input, bool tanh_form, const rl_tensor* output);

RL_API rl_status rl_gelu_backward(const rl_context* context, const rl_tensor* output_grad, const rl_tensor* input,
                                  bool tanh_form, const rl_tensor* input_grad);

/* output = silu(gate) * up. The output has the shape that `gate` and `up` broadcast to. */
RL_API rl_status rl_swiglu(const rl_context* context, const rl_tensor* gate, const rl_tensor* up,
                           const rl_tensor* output);

/* Both gradients have the output's shape: the caller sums that of a broadcast operand. */
RL_API rl_status rl_swiglu_backward(const rl_context* context, const rl_tensor* output_grad, const rl_tensor* gate,
                                    const rl_tensor* up, const rl_tensor* gate_grad, const rl_tensor* up_grad);

/* output = gelu(gate) * up, with the shapes of rl_swiglu. */
RL_API rl_status rl_geglu(const rl_context* context, const rl_tensor* gate, const rl_tensor* up, bool tanh_form,
                          const rl_tensor* output);

RL_API rl_status rl_geglu_backward(const rl_context* context, const rl_tensor* output_grad, const rl_tensor* gate,
                                   const rl_tensor* up, bool tanh_form, const rl_tensor* gate_grad,
                                   const rl_tensor* up_grad);

/* output = activation(input + bias), where `bias` has one entry for each index of dimension `dim`. */
RL_API rl_status rl_bias_add(const rl_context* context, const rl_tensor* input, const rl_tensor* bias, int32_t dim,
                             rl_activation activation, const rl_tensor* output);

/* `bias_grad` may be null, and so may `bias` if `input` includes it. With RL_IDENTITY the input's gradient is
 * `output_grad` itself, and `input`, `bias` and `input_grad` must be null. */
RL_API rl_status rl_bias_add_backward(const rl_context* context, const rl_tensor* output_grad, const rl_tensor* input,
                                      const rl_tensor* bias, int32_t dim, rl_activation activation,
                                      const rl_tensor* input_grad, const rl_tensor* bias_grad);

#endif
