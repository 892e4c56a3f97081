/* Manifold-constrained hyper-connections (mHC).
 *
 * `residual` is [..., n, H] with n from 1 to 8, and x is its last two dimensions as one, of width K. `fn` is [N, K]
 * with N from 1 to 80. `weight` is [K], has any float dtype and may be null. `layer_output` and its gradient
 * share any float dtype too. The other tensors that end in H have the residual's dtype, and the rest are float32.
 *
 * `saved` is [..., N + 1]: a forward call writes it unless it is null, and the backward call reads it. The gradients of
 * `fn`, `weight`, `scale` and `base` may be null. Only rl_mhc_post accepts an output that is one of its inputs. */
#ifndef RIDGELINE_HYPER_CONNECTIONS_H
#define RIDGELINE_HYPER_CONNECTIONS_H

#include "ridgeline/core.h"

/* output [..., N] = (x . (fn * weight)^T) * rsqrt(mean(x^2) + eps). */
RL_API rl_status rl_norm_fn(const rl_context* context, const rl_tensor* residual, const rl_tensor* fn,
                            const rl_tensor* weight, float eps, const rl_tensor* output, const rl_tensor* saved);

RL_API rl_status rl_norm_fn_backward(const rl_context* context, const rl_tensor* output_grad, const rl_tensor* residual,
                                     const rl_tensor* fn, const rl_tensor* weight, const rl_tensor* saved,
                                     const rl_tensor* residual_grad, const rl_tensor* fn_grad,
                                     const rl_tensor* weight_grad);

/* With N = n(n + 2) and z = norm_fn * scale + base, where the 3 values of `scale` serve n, n and n^2 outputs:
 *   layer_input [..., H] = sum over i of (sigmoid(z[i]) + mix_eps) * residual[i]
 *   post [..., n]        = post_mult * sigmoid(z[n : 2n])
 *   comb [..., n, n]     = the softmax of each row of z[2n :], plus mix_eps, divided by its column sums, and then
 *                          sinkhorn_iters - 1 times by its row sums and its column sums; each divisor plus mix_eps. */
RL_API rl_status rl_mhc_pre(const rl_context* context, const rl_tensor* residual, const rl_tensor* fn,
                            const rl_tensor* scale, const rl_tensor* base, const rl_tensor* weight, float eps,
                            float mix_eps, float post_mult, int32_t sinkhorn_iters, const rl_tensor* layer_input,
                            const rl_tensor* post, const rl_tensor* comb, const rl_tensor* saved);

/* A null gradient of one of the three results stands for zeros. */
RL_API rl_status rl_mhc_pre_backward(const rl_context* context, const rl_tensor* layer_input_grad,
                                     const rl_tensor* post_grad, const rl_tensor* comb_grad, const rl_tensor* residual,
                                     const rl_tensor* fn, const rl_tensor* scale, const rl_tensor* base,
                                     const rl_tensor* weight, const rl_tensor* saved, float mix_eps, float post_mult,
                                     int32_t sinkhorn_iters, const rl_tensor* residual_grad, const rl_tensor* fn_grad,
                                     const rl_tensor* scale_grad, const rl_tensor* base_grad,
                                     const rl_tensor* weight_grad);

/* output[j] = post[j] * layer_output + sum over i of comb[i, j] * residual[i]. */
RL_API rl_status rl_mhc_post(const rl_context* context, const rl_tensor* layer_output, const rl_tensor* residual,
                             const rl_tensor* post, const rl_tensor* comb, const rl_tensor* output);

RL_API rl_status rl_mhc_post_backward(const rl_context* context, const rl_tensor* output_grad,
                                      const rl_tensor* layer_output, const rl_tensor* residual, const rl_tensor* post,
                                      const rl_tensor* comb, const rl_tensor* layer_output_grad,
                                      const rl_tensor* residual_grad, const rl_tensor* post_grad,
                                      const rl_tensor* comb_grad);

/* The `layer_input` of rl_mhc_pre alone: N = n, and `scale` is [1] or []. */
RL_API rl_status rl_mhc_head(const rl_context* context, const rl_tensor* residual, const rl_tensor* fn,
                             const rl_tensor* scale, const rl_tensor* base, const rl_tensor* weight, float eps,
                             float mix_eps, const rl_tensor* output, const rl_tensor* saved);

RL_API rl_status rl_mhc_head_backward(const rl_context* context, const rl_tensor* output_grad,
                                      const rl_tensor* residual, const rl_tensor* fn, const rl_tensor* scale,
                                      const rl_tensor* base, const rl_tensor* weight, const rl_tensor* saved,
                                      float mix_eps, const rl_tensor* residual_grad, const rl_tensor* fn_grad,
                                      const rl_tensor* scale_grad, const rl_tensor* base_grad,
                                      const rl_tensor* weight_grad);

#endif
