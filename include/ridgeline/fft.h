/* Discrete Fourier transforms of any length, computed in float32.
 *
 * An input that is shorter than the transform is padded with zeros, and a longer one is trimmed. Dimensions that are
 * not transformed have the same size in the input and the output. A negative `dim` counts from the end. Spectra are
 * RL_COMPLEX64, which is also how to pass interleaved pairs of floats. A real tensor may have any float dtype. */
#ifndef RIDGELINE_FFT_H
#define RIDGELINE_FFT_H

#include "ridgeline/core.h"

/* The direction that is divided by the length. RL_FFT_ORTHO divides both by its square root. */
typedef int32_t rl_fft_norm;
enum { RL_FFT_BACKWARD = 0, RL_FFT_FORWARD = 1, RL_FFT_ORTHO = 2 };

/* A complex or real input. The length is the output's size along `dim`. */
RL_API rl_status rl_fft(const rl_context* context, const rl_tensor* input, int32_t dim, rl_fft_norm norm,
                        const rl_tensor* output);

RL_API rl_status rl_ifft(const rl_context* context, const rl_tensor* input, int32_t dim, rl_fft_norm norm,
                         const rl_tensor* output);

/* The first n / 2 + 1 frequencies of a real input. */
RL_API rl_status rl_rfft(const rl_context* context, const rl_tensor* input, int32_t dim, int64_t n, rl_fft_norm norm,
                         const rl_tensor* output);

/* The inverse of rl_rfft. The length is the output's size along `dim`. The imaginary parts of the frequencies 0 and
 * n / 2, which a real signal does not have, are ignored. */
RL_API rl_status rl_irfft(const rl_context* context, const rl_tensor* input, int32_t dim, rl_fft_norm norm,
                          const rl_tensor* output);

/* Along several dimensions: bit d of `dims` stands for dimension d. */
RL_API rl_status rl_fftn(const rl_context* context, const rl_tensor* input, uint32_t dims, rl_fft_norm norm,
                         const rl_tensor* output);

RL_API rl_status rl_ifftn(const rl_context* context, const rl_tensor* input, uint32_t dims, rl_fft_norm norm,
                          const rl_tensor* output);

/* The real transform along `dim`, and complex ones along the others of `dims`. */
RL_API rl_status rl_rfftn(const rl_context* context, const rl_tensor* input, uint32_t dims, int32_t dim, int64_t n,
                          rl_fft_norm norm, const rl_tensor* output);

RL_API rl_status rl_irfftn(const rl_context* context, const rl_tensor* input, uint32_t dims, int32_t dim,
                           rl_fft_norm norm, const rl_tensor* output);

/* Gradients, also of the forms with one dimension. They take the forward call's attributes, `output_grad` is like its
 * output and `input_grad` like its input. A complex gradient is d/d(real part) + i d/d(imaginary part). */
RL_API rl_status rl_fftn_backward(const rl_context* context, const rl_tensor* output_grad, uint32_t dims,
                                  rl_fft_norm norm, const rl_tensor* input_grad);

RL_API rl_status rl_ifftn_backward(const rl_context* context, const rl_tensor* output_grad, uint32_t dims,
                                   rl_fft_norm norm, const rl_tensor* input_grad);

RL_API rl_status rl_rfftn_backward(const rl_context* context, const rl_tensor* output_grad, uint32_t dims, int32_t dim,
                                   int64_t n, rl_fft_norm norm, const rl_tensor* input_grad);

RL_API rl_status rl_irfftn_backward(const rl_context* context, const rl_tensor* output_grad, uint32_t dims, int32_t dim,
                                    rl_fft_norm norm, const rl_tensor* input_grad);

#endif
