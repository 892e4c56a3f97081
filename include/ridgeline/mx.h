/* Microscaling (MX) quantization: each block of `block_size` elements along `axis` shares one scale.
 * docs/mx.md defines every byte. `data` and `scales` are a stored format: they are uint8, and packed in row-major
 * order.
 *
 * `data` has the shape of the float tensor, with the last axis halved for 4-bit formats. With that tensor seen as
 * [P, N, Q] around `axis`, and C = ceil(N / block_size), `scales` has the shape that its layout names below.
 * `block_size` is a multiple of 32 up to 1024, or 16 for RL_MX_NVFP4. `tensor_scale` is one float32 for RL_MX_NVFP4,
 * and otherwise null. */
#ifndef RIDGELINE_MX_H
#define RIDGELINE_MX_H

#include "ridgeline/core.h"

typedef int32_t rl_mx_format;
enum {
  RL_MX_FP8_E4M3 = 0,
  RL_MX_FP8_E5M2 = 1,
  RL_MX_FP6_E3M2 = 2,
  RL_MX_FP6_E2M3 = 3,
  RL_MX_FP4_E2M1 = 4,
  RL_MX_FP4_E1M2 = 5,
  RL_MX_INT8 = 6,
  RL_MX_NVFP4 = 7
};

typedef int32_t rl_mx_scale_rule;
enum { RL_MX_FLOOR = 0, RL_MX_RCEIL = 1, RL_MX_CEIL = 2, RL_MX_EVEN = 3 };

typedef int32_t rl_mx_rounding;
enum { RL_MX_NEAREST_EVEN = 0, RL_MX_NEAREST_AWAY = 1, RL_MX_DOWN = 2 };

typedef int32_t rl_mx_scale_layout;
enum {
  RL_MX_PLAIN = 0,   /* the float tensor's shape, with C for N */
  RL_MX_PAIRED = 1,  /* the same with ceil(C / 2) for N, and a further last axis of 2 */
  RL_MX_SWIZZLED = 2 /* one axis of ceil(P * Q / 128) * ceil(C / 4) * 512 */
};

/* `target_max` and `min_amax` belong to RL_MX_RCEIL and are otherwise 0. A `target_max` of 0 is the format's largest
 * value. RL_MX_NVFP4 has a scale rule of its own, and takes RL_MX_FLOOR here. */
RL_API rl_status rl_mx_quantize(const rl_context* context, const rl_tensor* input, const rl_tensor* tensor_scale,
                                int32_t axis, rl_mx_format format, int32_t block_size, rl_mx_scale_layout scale_layout,
                                rl_mx_scale_rule scale_rule, rl_mx_rounding rounding, float target_max, float min_amax,
                                const rl_tensor* data, const rl_tensor* scales);

RL_API rl_status rl_mx_dequantize(const rl_context* context, const rl_tensor* data, const rl_tensor* scales,
                                  const rl_tensor* tensor_scale, int32_t axis, rl_mx_format format, int32_t block_size,
                                  rl_mx_scale_layout scale_layout, const rl_tensor* output);

/* The tensor scale that RL_MX_NVFP4 uses by default: the largest magnitude over 2688. */
RL_API rl_status rl_mx_tensor_scale(const rl_context* context, const rl_tensor* input, const rl_tensor* tensor_scale);

/* The fused forms give the bytes of two separate calls. They quantize the last axis, in blocks of 32, 64 or 128, or of
 * 16 for RL_MX_NVFP4. Their `data` is 8-byte aligned. */

/* rl_rms_norm over the last axis, or, if `residual` and `sum` are not null, rl_add_rms_norm. */
RL_API rl_status rl_rms_norm_mx(const rl_context* context, const rl_tensor* input, const rl_tensor* residual,
                                const rl_tensor* weight, const rl_tensor* tensor_scale, float eps, float weight_offset,
                                bool round_before_weight, rl_mx_format format, int32_t block_size,
                                rl_mx_scale_layout scale_layout, rl_mx_scale_rule scale_rule, rl_mx_rounding rounding,
                                float target_max, float min_amax, const rl_tensor* data, const rl_tensor* scales,
                                const rl_tensor* sum);

/* rl_swiglu, of operands that have one shape. */
RL_API rl_status rl_swiglu_mx(const rl_context* context, const rl_tensor* gate, const rl_tensor* up,
                              const rl_tensor* tensor_scale, rl_mx_format format, int32_t block_size,
                              rl_mx_scale_layout scale_layout, rl_mx_scale_rule scale_rule, rl_mx_rounding rounding,
                              float target_max, float min_amax, const rl_tensor* data, const rl_tensor* scales);

#endif
