/* Calls made from C, so that the headers and the calling convention are tested as a C program sees them. */
#pragma once

#include <ridgeline/ridgeline.h>

#ifdef __cplusplus
extern "C" {
#endif

rl_status c_rms_norm(float* input, size_t rows, size_t width, float eps, float* output);

/* Reads the input from its last element to its first. */
rl_status c_reversed_softmax(float* input, size_t rows, size_t width, float* output);

rl_status c_mean_cross_entropy(float* logits, int32_t* labels, size_t rows, size_t classes, float* loss, float* grad);

#ifdef __cplusplus
}
#endif
