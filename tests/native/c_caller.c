#include "c_caller.h"

static rl_tensor matrix(float* data, size_t rows, size_t width) {
  return (rl_tensor){data, RL_FLOAT32, {RL_CPU, 0}, 2, {rows, width}, {(ptrdiff_t)width, 1}};
}

rl_status c_rms_norm(float* input, size_t rows, size_t width, float eps, float* output) {
  const rl_tensor x = matrix(input, rows, width);
  const rl_tensor y = matrix(output, rows, width);
  return rl_rms_norm(NULL, &x, NULL, 1, eps, 0, false, &y);
}

rl_status c_reversed_softmax(float* input, size_t rows, size_t width, float* output) {
  rl_tensor x = matrix(input + rows * width - 1, rows, width);
  x.strides[0] *= -1;
  x.strides[1] *= -1;
  const rl_tensor y = matrix(output, rows, width);
  return rl_softmax(NULL, &x, -1, &y);
}

rl_status c_mean_cross_entropy(float* logits, int32_t* labels, size_t rows, size_t classes, float* loss, float* grad) {
  const rl_context context = {.threads = 1};
  const rl_tensor input = matrix(logits, rows, classes);
  const rl_tensor target = {.data = labels, .dtype = RL_INT32, .rank = 1, .shape = {rows}, .strides = {1}};
  const rl_tensor result = {.data = loss, .dtype = RL_FLOAT32};
  const rl_tensor input_grad = matrix(grad, rows, classes);
  return rl_cross_entropy(&context, &input, &target, NULL, -100, RL_REDUCE_MEAN, 0, 0, &result, &input_grad);
}
